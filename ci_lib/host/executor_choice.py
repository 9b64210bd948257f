"""Where a job runs: in a container, or in an interpreter of this machine."""

from __future__ import annotations

import functools
import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ci_lib.containers import engine
from ci_lib.execution import Executor, local
from ci_lib.model.errors import CiLibError
from ci_lib.model.pipeline import HostedSuite, Image, Pipeline
from ci_lib.model.plan import PlannedJob
from ci_lib.model.slugs import digest
from ci_lib.model.suite import Suite

# In the CPU environment that ci-lib has made, once it is complete. That one is ours to install into.
CPU_MARK = "made-by-ci-lib"


def environment_name(python: str, packages: Iterable[str]) -> str:
    """Name the CPU environment of this Python. Jobs that want the same packages share it, as torch takes a gigabyte."""
    version = sys.version if python == sys.executable else os.path.realpath(python)
    return f"cpu-{digest(repr((version, sorted(packages))))}"


def from_files(packages: Iterable[str]) -> list[str]:
    """Return the packages that are paths or lists. They may have changed, so each run installs them again."""
    return [package for package in packages if package.startswith((".", "/", "-", "file:"))]


def is_ours(python: str | None) -> bool:
    return python is not None and (Path(python).parent.parent / CPU_MARK).exists()


def for_job(
    pipeline: Pipeline,
    job: PlannedJob,
    backend: str | None,
    python: str | None,
    here: bool,
    file: Sequence[str],
) -> tuple[PlannedJob, Executor]:
    """Return the job, with the default cell if that applies, and its executor.

    `backend` is the one that it will really use, and `file` the flag that names the pipeline.
    """
    named = None if is_ours(python) else python
    note = ""
    if not here and not named and not job.cell and (default := with_default_cell(pipeline, job, backend)):
        answers, why_not = engine.status()
        job, note = (default, "") if answers else (job, f"using this machine's torch_npu, since {why_not}")
    if job.image and not here:
        from ci_lib.containers import container_setup, executor, images

        cell = ("--matrix", job.matrix, "--cell", job.cell_id) if job.matrix else ()
        shell = shlex.join(["ci-lib", "shell", job.suite, *file, *cell])
        contained = container_setup.ContainerJob(
            job.image, job.hosted, images.registry_of(pipeline), named or "python3"
        )
        return job, functools.partial(executor.run_contained, contained, shell)
    hosted = job.hosted if here or is_ours(python) else replace(job.hosted, setup=())
    return job, functools.partial(local.set_up_and_run, local.choose_python(python), python, hosted, note)


def for_tests(
    suite: Suite, image: str | None, python: str | None, run: local.RunHere | None = None
) -> Executor:
    """Return the executor for tests that have no pipeline."""
    if not image:
        return functools.partial(
            local.set_up_and_run, local.choose_python(python), python, HostedSuite(suite), "", run=run
        )
    from ci_lib.containers import container_setup, executor

    contained = container_setup.ContainerJob(
        Image("", ready=image),
        HostedSuite(suite),
        python=python or "python3",
        takes_devices=not suite.emulate,
    )
    return functools.partial(executor.run_contained, contained, "")


def with_default_cell(pipeline: Pipeline, job: PlannedJob, backend: str | None) -> PlannedJob | None:
    """Return the job in its suite's `default`, if it has one, and this machine has NPUs that it can use."""
    from ci_lib.devices import families
    from ci_lib.pipeline import default_job

    if job.hosted.default is None:
        return None
    fitting = (family for family in families.serving(backend) if family.uses_default_cell)
    try:
        devices = [device for family in fitting for device in family.devices()]
    except CiLibError:  # the supervisor will meet the same error, and make it the job's
        return None
    found = default_job(pipeline, job.suite, devices[0].name) if devices else None
    return found if found and found.runs else None
