"""Finds or makes the interpreter for a job on emulated chips. Such a job has no image."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import os
import shlex
import shutil
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from ci_lib.execution import Executor, local, setup_commands
from ci_lib.execution.cancellation import Cancellation, Cancelled
from ci_lib.host import diagnosis
from ci_lib.host.executor_choice import CPU_MARK, environment_name, from_files
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.events import Event, Note
from ci_lib.model.hardware.emulation import INDEX_ADVICE
from ci_lib.model.hardware.versions import agrees
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.pipeline import HostedSuite, Pipeline
from ci_lib.model.plan import PlannedJob
from ci_lib.pipeline import find_root
from ci_lib.pipeline.emulation import packages

_ENVIRONMENTS = ".nox/.cache"  # shared with nox sessions
_POLL_SECONDS = 0.5
_NEEDED = ("torch", "torch_npu", "pytest")

python_versions = functools.cache(diagnosis.python_versions)


def needs_own_environment(job: PlannedJob, python: str) -> bool:
    """Say whether the interpreter lacks the job's packages, or has other versions than its cell."""
    found = python_versions(python)
    has_versions = all(
        agrees(axis, job.axes[axis], found.get(axis, "")) for axis in ("python", *_NEEDED) if axis in job.axes
    )
    return bool(packages(job)) and not (has_versions and all(name in found for name in _NEEDED))


def base_python(job: PlannedJob) -> str:
    """Return a Python of the cell's version, or nothing."""
    if not (wanted := job.axes.get("python")):
        return sys.executable
    for python in filter(None, (sys.executable, shutil.which("python" + ".".join(wanted.split(".")[:2])))):
        try:
            if agrees("python", wanted, python_versions(python)["python"]):
                return python
        except InfrastructureError:  # a version manager's stub for a version that is not active
            continue
    return ""


def why_no_environment(job: PlannedJob) -> str:
    return "" if base_python(job) else f"needs Python {job.axes['python']}, and there is none on PATH"


def in_own_environment(pipeline: Pipeline, job: PlannedJob) -> tuple[str, Executor]:
    """Return the interpreter of an environment with the job's packages, and an executor that makes it if need be."""
    base, wanted = base_python(job), packages(job)
    root = find_root(pipeline.source)  # and not a checkout of `bisect`, which is thrown away
    folder = root / _ENVIRONMENTS / environment_name(base, wanted)
    python = str(folder / "bin" / "python")

    def run(spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
        if not base:
            raise InfrastructureError(f"cell {job.cell_id} {why_no_environment(job)}.")
        yield from _install(folder, base, wanted, spec, stop)
        yield from local.set_up_and_run(python, python, job.hosted, "", spec, stop)

    return python, run


def _install(
    folder: Path, base: str, wanted: Sequence[str], spec: JobSpec, stop: Cancellation
) -> Generator[Note, None, None]:
    """Make the environment, or bring it up to date. Other suites share it, so it gets none of this one's `env`."""
    start = functools.partial(setup_commands.start_here, spec.root, os.environ)
    plain = replace(spec, suite=replace(spec.suite, env={}), cell=None)
    folder.parent.mkdir(parents=True, exist_ok=True)
    (folder.parent / ".gitignore").write_text("*\n")
    with open(f"{folder}.lock", "w") as lock:
        yield from _wait_for(lock, stop)
        commands = []
        if (folder / CPU_MARK).exists():
            wanted = from_files(wanted)
        else:
            commands.append([base, "-m", "venv", "--clear", str(folder)])
        if wanted:
            commands.append([str(folder / "bin" / "python"), "-m", "pip", "install", "--quiet", *wanted])
        hosted = HostedSuite(plain.suite, setup=tuple(map(shlex.join, commands)))
        try:
            yield from setup_commands.set_up(hosted, base, start, plain, stop)
        except setup_commands.SetupError as error:
            if any("+cpu" in package for package in wanted):
                raise InfrastructureError(f"{error}\n{INDEX_ADVICE}") from None
            raise
        (folder / CPU_MARK).touch()


def _wait_for(lock: IO[str], stop: Cancellation) -> Iterator[Note]:
    for turn in itertools.count():
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        if stop.fault:
            raise Cancelled
        if not turn:
            yield Note("waiting for another run, which is installing the same packages")
        time.sleep(_POLL_SECONDS)
