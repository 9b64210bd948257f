"""A job that ran only some of its tests amends the job's last whole result. It never takes its place."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ci_lib.model.events import JobStarted
from ci_lib.model.results.job_record import JobRecord
from ci_lib.model.results.records import Verdict
from ci_lib.model.scheduling.batches import is_within
from ci_lib.model.workflows import why_not_run
from ci_lib.reports import journals
from ci_lib.reports.failure_text import selector


def find(headers: Mapping[Path, JobStarted]) -> dict[Path, list[Path]]:
    """Every journal that stands by itself, with the later ones that amend it, oldest first."""
    found: dict[Path, list[Path]] = {}
    standing: dict[tuple[str, str], dict[object, Path]] = {}  # by job and shard
    for path, header in sorted(headers.items(), key=lambda pair: pair[1].started):
        shards = standing.setdefault((header.suite, header.cell), {})
        if header.only is not None and shards:
            for earlier in shards.values():
                found[earlier].append(path)
        else:
            shards[header.shard], found[path] = path, []
    return found


def apply(job: JobRecord, folder: Path, later: Sequence[Path]) -> JobRecord:
    for path in later:
        part = journals.read(path)
        if not why_not_run(part):
            job = _amended(job, part, os.path.relpath(path.parent, folder))
    return job


def _amended(job: JobRecord, part: JobRecord, way_to_part: str) -> JobRecord:
    last = {verdict.test: [verdict] for verdict in part.verdicts()}
    news = {test: [_moved(v, way_to_part) for v in part.attempts.get(test) or last[test]] for test in last}
    if why_not_run(job):
        return replace(part, attempts=news)
    # A file that ran whole also answers for its failed import, and for the tests that it has lost.
    whole = [name for name in part.header.only or () if any(is_within(test, name) for test in news)]

    def is_gone(test: str) -> bool:
        return test not in news and any(is_within(selector(test), name) for name in whole)

    attempts = {test: news.get(test, old) for test, old in job.attempts.items() if not is_gone(test)}
    if not job.header.shard or job.header.shard.index == 1:  # some shard must take the new tests
        known = {*attempts, *job.elsewhere}
        attempts |= {test: verdicts for test, verdicts in news.items() if test not in known}
    return replace(job, attempts=attempts, elsewhere=[test for test in job.elsewhere if not is_gone(test)])


def _moved(verdict: Verdict, way: str) -> Verdict:
    ranks = tuple(replace(rank, log=rank.log and os.path.join(way, rank.log)) for rank in verdict.ranks)
    return replace(verdict, ranks=ranks)
