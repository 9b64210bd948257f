"""Journals on disk."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.errors import Exit, UsageError
from ci_lib.model.events import EVENTS, FORMAT, JOURNAL, Collected, Fault, JobStarted
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results import memory
from ci_lib.model.results.records import Fate, RankResult, Verdict
from ci_lib.model.results.verdicts import joint_properties

TRIALS_FOLDER = "bisect"  # its jobs ran on other commits, so they say nothing about this one
_MAX_LINE_BYTES, _MOST_TORN = 128 << 20, 100
_BY_A_PLUGIN = "a plugin ran it again"


def find(folders: Iterable[Path]) -> list[Path]:
    journals = []
    for folder in folders:
        if not folder.exists():
            raise UsageError(f"{folder} does not exist. Name a folder of results, such as ci-results.")
        if folder.is_file():
            journals.append(folder)
        for parent, children, files in os.walk(folder):
            if JOURNAL in files:
                journals.append(Path(parent, JOURNAL))
                children.clear()  # the files that tests left are not ours to read
            elif TRIALS_FOLDER in children and not Path(parent, TRIALS_FOLDER, JOURNAL).exists():
                children.remove(TRIALS_FOLDER)
    return sorted(set(journals))


def read(path: Path) -> JobRecord:
    """A torn line costs only what it said. Since that might have been a failure, it is a fault."""
    with path.open("rb") as file:
        lines, torn = _lines(file), 0
        job = JobRecord(_header(path, next(lines, b"")))
        for number, line in enumerate(lines, 2):
            try:
                job.record(EVENTS.decode(line))
            except (ValueError, MemoryError):
                job.record(Fault(f"{path}:{number}: this line of the journal is torn", Exit.INFRASTRUCTURE))
                if (torn := torn + 1) == _MOST_TORN:
                    break
    return job


def read_header(path: Path) -> JobStarted:
    with path.open("rb") as file:
        return _header(path, next(_lines(file), b""))


def read_collection(path: Path) -> JobRecord:
    """Read only which tests the job had, which is much quicker than reading all of it."""
    with path.open("rb") as file:
        lines = _lines(file)
        job = JobRecord(_header(path, next(lines, b"")))
        for line in (line for line in lines if b'"Collected"' in line[:24]):
            with contextlib.suppress(ValueError, MemoryError):  # `read` reports it
                job.record(EVENTS.decode(line))
    return job


def _lines(file: BinaryIO) -> Iterator[bytes]:
    """Give the lines, up to the first one that is too long, of which only the start is given."""
    while line := file.readline(_MAX_LINE_BYTES):
        yield line
        if len(line) == _MAX_LINE_BYTES:
            return


def read_jobs(paths: Iterable[Path]) -> Iterator[tuple[Path, JobRecord]]:
    """Read each job with its folder. The ranks of an outside launcher, which write a journal each, are one job."""
    launched: dict[Path, list[JobRecord]] = {}
    for path in paths:
        job = read(path)
        if job.header.rank is None:
            yield path.parent, job
        else:
            sibling = next((f for f, jobs in launched.items() if jobs[0].header.run == job.header.run), None)
            launched.setdefault(sibling or path.parent.parent, []).append(job)
    for folder, ranks in launched.items():
        yield folder, _merge(ranks)


def _header(path: Path, line: bytes) -> JobStarted:
    try:
        header = EVENTS.decode(line)
    except (ValueError, MemoryError):
        header = None
    if not isinstance(header, JobStarted):  # the job died before its first line was out
        return JobStarted(FORMAT, path.parent.parent.name, path.parent.name, path.stat().st_mtime)
    if header.format > FORMAT:
        raise UsageError(
            f"{path}:1: a newer ci-lib wrote this journal (format {header.format}). Upgrade ci-lib."
        )
    return header


def _merge(journals: Sequence[JobRecord]) -> JobRecord:
    first = journals[0]
    by_rank = {journal.header.rank: journal for journal in journals}
    merged = JobRecord(replace(first.header, rank=None), first.machine)
    tests = tuple(dict.fromkeys(test for journal in journals for test in journal.attempts))
    merged.record(Collected(tests))
    for test in tests:
        verdicts = [journal.attempts[test][-1] for journal in journals if journal.attempts.get(test)]
        if verdicts or any(test in journal.running for journal in journals):
            results = [_part(test, rank, by_rank.get(rank)) for rank in range(first.header.world_size)]
            seconds = max((verdict.seconds for verdict in verdicts), default=0.0)
            reruns = [attempt for journal in journals for attempt in journal.attempts.get(test, [])[:-1]]
            last = replace(joint_verdict(test, results, left=range(len(results))), seconds=seconds)
            last = _with_ranks_records(last, verdicts)
            for number, attempt in enumerate((*reruns, last), 1):
                merged.record(replace(attempt, attempt=number, reason=_BY_A_PLUGIN if number > 1 else ""))
    merged.faults = [fault for journal in journals for fault in journal.faults]
    ends = [journal.seconds for journal in journals if journal.seconds is not None]
    merged.seconds = max(ends) if len(ends) == first.header.world_size else None
    return merged


def _with_ranks_records(joint: Verdict, of_ranks: Sequence[Verdict]) -> Verdict:
    peaks = memory.by_rank(peak for verdict in of_ranks for peak in verdict.memory)
    properties = {verdict.ranks[0].rank or 0: verdict.properties for verdict in of_ranks}
    return replace(joint, memory=peaks, properties=joint_properties(properties))


def _part(test: str, rank: int, journal: JobRecord | None) -> RankResult:
    if journal and journal.attempts.get(test):
        return journal.attempts[test][-1].ranks[0]
    why = (
        "left no journal" if not journal else "ended" if test in journal.attempts else "collected other tests"
    )
    # Last: a rank that the launcher stopped must not hide one that said what went wrong.
    return RankResult(rank, Fate.DIED, f"{why} and gave no result", at=float("inf"))
