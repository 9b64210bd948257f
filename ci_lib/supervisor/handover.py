"""Under plain pytest, a job may collect before pytest does. It then waits to hear which tests it is to run."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ci_lib.model.events import Event
from ci_lib.supervisor.job import Job

_POLL_SECONDS = 0.01


async def with_choice(job: Job, emit: Callable[[Event], None]) -> Job:
    """If pytest has no use for the job, it ends the supervisor instead."""
    assert job.spec.handover
    collection, file = job.collection, Path(job.spec.handover.choice_file)
    emit(replace(collection.offered, has_problems=bool(job.uncollected), warnings=collection.warnings))
    while not file.exists():
        await asyncio.sleep(_POLL_SECONDS)
    return replace(job, spec=replace(job.spec, only=tuple(json.loads(file.read_bytes()))))
