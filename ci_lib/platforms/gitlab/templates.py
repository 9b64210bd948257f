"""The hidden jobs that generated jobs extend, and the shell functions that they define."""

from __future__ import annotations

from ci_lib.model.errors import Exit
from ci_lib.model.pipeline import Pipeline
from ci_lib.platforms.gitlab.writing import Inline

BASE = ".ci-lib"
BUILD = ".ci-lib/build"
DIND = ".ci-lib/dind"
TEST = ".ci-lib/test"
FIRST_STAGE = "ci-lib/prepare"
LAST_STAGE = "ci-lib/report"
RESULTS = "ci-results"

# A job that GitLab times out uploads nothing, so our deadline leaves this long to stop and to upload.
UPLOAD_SECONDS = 300

# -I keeps the tests' PYTHONPATH, and any ci_lib folder in the checkout, out of our own process.
_INSTALL = f"""\
: "${{CI_LIB_SOURCE:?set it to the path or git URL of ci-lib}}"
ci_lib_home=$(mktemp -d)
"${{CI_LIB_PYTHON:-python3}}" -I -m venv "$ci_lib_home"
"$ci_lib_home/bin/python" -I -m pip install --quiet "$CI_LIB_SOURCE" || exit {Exit.INFRASTRUCTURE:d}
ci_lib() {{ "$ci_lib_home/bin/python" -I -m ci_lib "$@"; }}
"""

# Kubernetes skips the entry point that would do this.
_USE_CANN = """\
use_cann() {
  for script in /usr/local/Ascend/ascend-toolkit/set_env.sh /usr/local/Ascend/cann/set_env.sh; do
    if [ -f "$script" ]; then . "$script" || true; break; fi
  done
}
"""

# GitLab's clock also ran while the image was pulled, and a runner may cap the timeout that we ask for.
_DEADLINE = f"""\
deadline() {{
  started=$(date -d "${{CI_JOB_STARTED_AT:-now}}" +%s 2>/dev/null || date +%s)
  left=$((${{CI_JOB_TIMEOUT:-$1 + {2 * UPLOAD_SECONDS}}} - {UPLOAD_SECONDS} - $(date +%s) + started))
  echo $((left > $1 ? $1 : left > 1 ? left : 1))
}}
"""

_LOG_IN = """\
log_in() {
  export DOCKER_CONFIG="$ci_lib_home"
  "$ci_lib_home/bin/python" -I - > "$DOCKER_CONFIG/config.json" <<'END'
import base64, json, os
config = json.loads(os.getenv("DOCKER_AUTH_CONFIG") or "{}")
if os.getenv("CI_REGISTRY_PASSWORD"):
    login = "{CI_REGISTRY_USER}:{CI_REGISTRY_PASSWORD}".format_map(os.environ)
    auth = base64.b64encode(login.encode()).decode()
    config.setdefault("auths", {}).setdefault(os.environ["CI_REGISTRY"], {"auth": auth})
print(json.dumps(config))
END
}
"""


def templates(pipeline: Pipeline, builds: bool) -> dict[str, object]:
    retry = Inline(max=2, when="runner_system_failure", exit_codes=int(Exit.INFRASTRUCTURE))
    testing: dict[str, object] = {
        BASE: {
            # A project's own CI/CD variables outrank these.
            "variables": {
                "CI_LIB_SOURCE": pipeline.gitlab.install or None,
                "CI_LIB_REGISTRY": pipeline.registry or "$CI_REGISTRY_IMAGE",
            },
            "before_script": [_INSTALL, _USE_CANN, _DEADLINE, *[_LOG_IN] * builds],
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
            "timeout": "2h",
        },
        DIND: {
            "extends": BUILD,
            "services": ("docker:dind",),
            "variables": {
                "DOCKER_HOST": "tcp://docker:2376",
                "DOCKER_TLS_CERTDIR": "/certs",
                "DOCKER_TLS_VERIFY": "1",
                "DOCKER_CERT_PATH": "/certs/client",
            },
        },
    }
    return testing | building if builds else testing
