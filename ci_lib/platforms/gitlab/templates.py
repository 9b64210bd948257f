"""The hidden jobs that generated jobs extend."""

from __future__ import annotations

from ci_lib.model.errors import Exit
from ci_lib.model.pipeline import Pipeline
from ci_lib.platforms.scripts import DEADLINE, INSTALL, KEEP_ATTEMPT, RESULTS, USE_CANN
from ci_lib.platforms.writing import Inline

BASE = ".ci-lib"
BUILD = ".ci-lib/build"
DIND = ".ci-lib/dind"
TEST = ".ci-lib/test"
FIRST_STAGE = "ci-lib/prepare"
LAST_STAGE = "ci-lib/report"

# The service starts beside the job, and may be ready later than the script.
_AWAIT_DOCKER = """\
for _ in $(seq 60); do
  "$ci_lib_home/bin/python" -I -c 'import docker; docker.from_env(timeout=5).ping()' 2>/dev/null && break
  sleep 2
done
"""
_LATER_FAULTS = ("runner_system_failure", "runner_external_dependency_failure", "runner_interrupted")


def templates(pipeline: Pipeline, builds: bool, uses_cann: bool) -> dict[str, object]:
    # Older servers refuse the names that 19.1 gave to a failed pull and a runner's restart.
    faults = _LATER_FAULTS if pipeline.gitlab.version >= (19, 1) else _LATER_FAULTS[0]
    retry = Inline(max=2, when=faults, exit_codes=int(Exit.INFRASTRUCTURE))
    testing: dict[str, object] = {
        BASE: {
            # A project's own CI/CD variables outrank these.
            "variables": {
                "CI_LIB_SOURCE": pipeline.gitlab.install or None,
                "CI_LIB_REGISTRY": pipeline.registry or "$CI_REGISTRY_IMAGE",
            },
            "before_script": [INSTALL, DEADLINE, KEEP_ATTEMPT, *([USE_CANN] if uses_cann else [])],
        },
        TEST: {
            "extends": BASE,
            "retry": retry,
            "artifacts": {
                "when": "always",
                "paths": (RESULTS,),
                "reports": Inline(junit=f"{RESULTS}/*/*/junit.xml"),
            },
        },
    }
    building: dict[str, object] = {
        BUILD: {
            "extends": BASE,
            "stage": FIRST_STAGE,
            "needs": (),
            "image": pipeline.gitlab.image,
            "retry": retry,
        },
        DIND: {
            "extends": BUILD,
            "services": ("docker:dind",),
            "before_script": [INSTALL, _AWAIT_DOCKER],
            "variables": {
                "DOCKER_HOST": "tcp://docker:2376",
                "DOCKER_TLS_CERTDIR": "/certs",
                "DOCKER_TLS_VERIFY": "1",
                "DOCKER_CERT_PATH": "/certs/client",
            },
        },
    }
    return testing | building if builds else testing
