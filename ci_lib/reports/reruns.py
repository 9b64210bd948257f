"""What several journals of one job add up to. Only a pass replaces a failure.

A journal takes the place of the earlier ones if it has run all of their tests that still exist. Otherwise it
amends them. Within one run the code is the same, so there even a replaced journal's failures need a pass.
In a new run of the same commit, a test that has not run at all keeps its failure.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ci_lib.model.batches import containers
from ci_lib.model.events import JobStarted
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.suite import Shard
from ci_lib.reports import journals
from ci_lib.reports.failure_text import selector
from ci_lib.reports.job_scope import JobScope, from_root


@dataclass(frozen=True)
class Reruns:
    """The other journals of one that stands by itself. Both lists have the oldest first."""

    header: JobStarted
    earlier: list[Path] = field(default_factory=list)  # of its run or commit, and since replaced
    later: list[Path] = field(default_factory=list)  # that amend it


def find(paths: Iterable[Path]) -> dict[Path, Reruns]:
    """Find every journal that stands by itself. For each job, the one that was written or amended last comes last."""
    headers = {path: journals.read_header(path) for path in paths}
    jobs: dict[tuple[str, str], list[Path]] = {}
    for path in sorted(headers, key=lambda path: headers[path].started):
        if headers[path].rank is None:  # the journals of an outside launcher's ranks are one job
            jobs.setdefault((headers[path].suite, headers[path].cell), []).append(path)
    return {path: reruns for same in jobs.values() for path, reruns in _of_one_job(same, headers).items()}


def _of_one_job(paths: Sequence[Path], headers: dict[Path, JobStarted]) -> dict[Path, Reruns]:
    if len(paths) == 1:
        return {paths[0]: Reruns(headers[paths[0]])}
    found: dict[Path, Reruns] = {}
    standing: list[Path] = []  # one for each shard
    known: set[str] = set()
    replaced: set[Path] = set()
    for path in paths:
        job = journals.read_collection(path)
        scope, header = JobScope(job), job.header
        if list(job.attempts) == [header.suite]:  # it was refused as a whole
            found[path] = Reruns(header)
            continue
        uncovered = {test for test in known if not scope.covers(test)}
        is_narrower = bool(uncovered if scope.has_collected else header.paths)
        known = uncovered | scope.tests
        if standing and (job.is_partial or is_narrower):
            for amended in standing:
                found[amended] = found.pop(amended)
                found[amended].later.append(path)
            continue
        for old in [other for other in standing if not are_siblings(header.shard, headers[other].shard)]:
            standing.remove(old)
            replaced.update((old, *found[old].later))
        standing.append(path)
        found[path] = Reruns(header)
    for path in standing:
        before = (other for other in paths[: paths.index(path)] if other in replaced)
        found[path].earlier.extend(other for other in before if _is_same_code(headers[other], headers[path]))
    return found


def _is_same_code(earlier: JobStarted, later: JobStarted) -> bool:
    return earlier.run == later.run or (bool(later.commit) and earlier.commit == later.commit)


def are_siblings(first: Shard | None, other: Shard | None) -> bool:
    return bool(first and other and first.count == other.count and first.index != other.index)


def apply(job: JobRecord, folder: Path, reruns: Reruns) -> JobRecord:
    """Add the other journals to `job`, which has been read from `folder`."""
    earlier, later = ([_read(path, folder) for path in paths] for paths in (reruns.earlier, reruns.later))
    if len({other.base for other in (job, *earlier, *later) if other.attempts}) > 1:
        job, earlier, later = _rebased(job), list(map(_rebased, earlier)), list(map(_rebased, later))
    job = _with_earlier_failures(job, [other for other in earlier if other.header.run == job.header.run])
    job = _with_skipped_failures(job, [other for other in earlier if other.header.run != job.header.run])
    for number, part in enumerate(later):
        is_repeated = any(_repeats(again, part) for again in later[number + 1 :])
        job = _amended(job, part, is_repeated)
    return job


def _with_earlier_failures(job: JobRecord, earlier: Sequence[JobRecord]) -> JobRecord:
    history: dict[str, list[Verdict]] = {}
    for other in earlier:
        for test, attempts in other.attempts.items():
            history[test] = _joined(history.get(test, []), attempts, is_same_run=True)
    attempts_now, elsewhere = dict(job.attempts), set(job.elsewhere)
    for test, old in history.items():
        is_lost = (
            "::" in test and selector(test) == test and test not in elsewhere and test not in job.attempts
        )
        if job.attempts.get(test) or (is_lost and old and old[-1].is_own_failure):
            attempts_now[test] = _joined(old, job.attempts.get(test, []), is_same_run=True)
    return replace(job, attempts=attempts_now)


def _with_skipped_failures(job: JobRecord, earlier: Sequence[JobRecord]) -> JobRecord:
    """A skip says nothing about a failure, whether it is of the test or of its whole file."""
    failures: dict[str, Verdict] = {}
    for other in (*earlier, job):
        for test, attempts in other.attempts.items():
            if attempts and attempts[-1].is_own_failure and other is not job:
                failures[test] = attempts[-1]
            elif attempts and attempts[-1].outcome in (Outcome.PASSED, Outcome.XFAILED):
                failures.pop(test, None)
                failures.pop(test.partition("::")[0], None)  # so its file imports
    standing = {}
    for test, failure in failures.items():
        last = next((job.attempts[name][-1] for name in containers(test) if job.attempts.get(name)), None)
        if last and last.outcome is Outcome.SKIPPED and not last.passed_in:
            standing[test] = [verdicts.after(failure, last)]
    return replace(job, attempts=job.attempts | standing)


def _amended(job: JobRecord, part: JobRecord, is_repeated: bool) -> JobRecord:
    """Add a partial run. If `is_repeated`, a later one has run the same, and answers for faults outside the tests."""
    last = {verdict.test: verdict for verdict in part.verdicts() if selector(verdict.test) or not is_repeated}
    news = {test: part.attempts.get(test) or [verdict] for test, verdict in last.items()}
    scope, is_same_run = JobScope(part), part.header.run == job.header.run
    not_passed = {test for test, verdict in last.items() if verdict.outcome is not Outcome.PASSED}

    def is_gone(test: str) -> bool:
        name = selector(test)
        if test in news or not name or not not_passed.isdisjoint(containers(name)):
            return False
        is_test = "::" in test and name == test  # and not a file's failed import, or a crash at exit
        is_there = from_root(test, part.base) in scope.tests or (is_test and is_same_run)
        return not is_there and scope.covers(from_root(test, part.base))

    attempts = {
        test: _joined(old, news.get(test, []), is_same_run)
        for test, old in job.attempts.items()
        if not is_gone(test)
    }
    if not job.header.shard or job.header.shard.index == 1:  # some shard must take the new tests
        known = {*attempts, *job.elsewhere}
        attempts |= {test: added for test, added in news.items() if test not in known}
    return replace(
        job,
        attempts=attempts,
        elsewhere=[test for test in job.elsewhere if not is_gone(test)],
        left_out=job.left_out and job.left_out - (news.keys() - (part.left_out or set())),
    )


def _joined(old: Sequence[Verdict], new: Sequence[Verdict], is_same_run: bool) -> list[Verdict]:
    """Join a test's attempts. Within one run, a failure that a pass follows makes the test flaky."""
    if not old or not new:
        return [*old, *new]
    if old[-1].is_own_failure and new[-1].outcome.is_bad and not new[-1].is_own_failure:  # it did not run
        return list(old)
    last = verdicts.after(old[-1], new[-1])
    is_flaky = is_same_run and last.outcome is Outcome.PASSED
    return [*(verdict for verdict in old if verdict.is_own_failure and is_flaky), *new[:-1], last]


def _repeats(job: JobRecord, earlier: JobRecord) -> bool:
    scope = JobScope(job)
    has_paths = all(map(scope.has_searched, earlier.header.paths))
    return scope.has_collected and has_paths and all(map(scope.covers, JobScope(earlier).tests))


def _read(path: Path, folder: Path) -> JobRecord:
    """Read a journal, with the paths of its logs starting from `folder`."""
    job, way = journals.read(path), os.path.relpath(path.parent, folder)

    def moved(verdict: Verdict) -> Verdict:
        ranks = tuple(replace(rank, log=rank.log and os.path.join(way, rank.log)) for rank in verdict.ranks)
        return replace(verdict, ranks=ranks) if ranks else verdict

    return replace(job, attempts={test: list(map(moved, given)) for test, given in job.attempts.items()})


def _rebased(job: JobRecord) -> JobRecord:
    """Two folders with a pytest configuration each may give two tests one id."""

    def rebased(verdict: Verdict) -> Verdict:
        earlier = tuple(from_root(test, job.base) for test in verdict.earlier_tests)
        return replace(verdict, test=from_root(verdict.test, job.base), earlier_tests=earlier)

    attempts = {from_root(test, job.base): list(map(rebased, given)) for test, given in job.attempts.items()}
    elsewhere = [from_root(test, job.base) for test in job.elsewhere]
    left_out = job.left_out and {from_root(name, job.base) for name in job.left_out}
    return replace(job, base="", attempts=attempts, elsewhere=elsewhere, left_out=left_out)
