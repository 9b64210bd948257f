"""Tells the user when this Python, torch or pytest lacks something that we patch or rely on."""

from __future__ import annotations

import contextlib
import json

from ci_lib.imports import patch_table
from ci_lib.model.errors import UsageError
from ci_lib.model.ipc.gang_files import complaints_file
from ci_lib.supervisor.job import Job


def of_python(job: Job) -> None:
    _report(
        job, patch_table.check([dependency for dependency in patch_table.TABLE if dependency.is_standard])
    )


def of_workers(job: Job) -> None:
    """Report what the workers have found. They check torch and pytest, which this process never imports."""
    with contextlib.suppress(FileNotFoundError), open(complaints_file(str(job.scratch))) as file:
        _report(job, [json.loads(line) for line in file if line.endswith("\n")])


def _report(job: Job, complaints: list[tuple[str, bool]]) -> None:
    for text, is_vital in complaints:
        if is_vital:
            remedy = "Upgrade ci-lib, or use an older version of that package."
            raise UsageError(f"{text}. No verdict can be trusted. {remedy}")
        job.warn(text)
