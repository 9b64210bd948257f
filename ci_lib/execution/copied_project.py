"""The caller's side of a job that runs in a copy of the project: in a container, or on a cluster's nodes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ci_lib.linux import baselines, project_copy
from ci_lib.model.errors import UsageError
from ci_lib.model.events import Note
from ci_lib.model.ipc.gang_files import RECORD_VARIABLE
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.text import counted


def baseline_variables(spec: JobSpec) -> dict[str, str]:
    """Return the caller's settings for baselines, with a path in the project made to fit any copy of it."""
    env = {
        name: os.environ[name] for name in (RECORD_VARIABLE, baselines.FILE_VARIABLE) if name in os.environ
    }
    named = Path(env.get(baselines.FILE_VARIABLE, ""))
    if named.is_absolute() and named.resolve().is_relative_to(root := Path(spec.root).resolve()):
        env[baselines.FILE_VARIABLE] = os.path.relpath(named.resolve(), root / spec.suite.cwd)
    return env


def record_baselines(spec: JobSpec) -> set[Path]:
    """Record in the project what the job has recorded in its copy. Return the files that lie outside that."""
    try:
        return baselines.replay(Path(spec.results, baselines.LOG), Path(spec.root))
    except baselines.BaselineError as error:
        raise UsageError(str(error)) from None


def notes_on_written(spec: JobSpec) -> Iterator[Note]:
    folder = Path(spec.results, project_copy.WRITTEN)
    if count := sum(path.is_file() for path in folder.rglob("*")):
        yield Note(
            f"the tests wrote {counted(count, 'file')} in their copy of the project: {os.path.relpath(folder)}"
        )
