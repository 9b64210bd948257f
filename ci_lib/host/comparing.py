"""Compares the training that two jobs have recorded."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ci_lib.model.job_record import JobRecord
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.training import KEPT
from ci_lib.training import judging
from ci_lib.training.rules.runs import Result


def obstacle(job: JobRecord) -> Verdict | None:
    """Return a verdict that keeps the job from being a side of a comparison."""
    others = [verdict for verdict in job.verdicts() if verdict.outcome is not Outcome.PASSED]
    return max(others, key=lambda verdict: verdict.outcome.is_bad, default=None)


def ranks_of(job: JobRecord) -> int:
    return judging.setting_of(str(Path(job.folder, KEPT, judging.PLAIN))).ranks


def compare(job: JobRecord, reference: JobRecord, name: str) -> Result:
    return judging.against_reference(
        str(Path(job.folder, KEPT, judging.PLAIN)), str(Path(reference.folder, KEPT)), name
    )


def judged(job: JobRecord, reference: JobRecord, name: str) -> JobRecord:
    """Return the job as it would be if its test were marked to train like the reference."""
    if obstacle(job) or not job.attempts:
        return job
    result = compare(job, reference, name)
    attempts = {test: [*own[:-1], judging.applied(result, own[-1])] for test, own in job.attempts.items()}
    return replace(job, attempts=attempts)
