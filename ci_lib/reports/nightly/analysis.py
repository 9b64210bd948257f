"""What a night's results say: what broke and where, what changed, and what never ran."""

from __future__ import annotations

import shlex
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ci_lib.model import workflows
from ci_lib.model.results.job_record import JOB_CASE
from ci_lib.model.suite import Cell
from ci_lib.model.text import counted
from ci_lib.model.workflows import JobStatus
from ci_lib.reports.nightly.blame import Blame, blame
from ci_lib.reports.nightly.history import WINDOW, JobHistory, Past, may_be_released, should_be_quarantined
from ci_lib.reports.nightly.results import (
    ABSENT,
    BAD,
    ERROR,
    FAILED,
    FLAKY,
    GOOD,
    LOST,
    PASSED,
    QUARANTINED,
    SKIPPED,
    Result,
)

Suites = Mapping[str, Sequence[Result]]


@dataclass(frozen=True)
class Finding:
    """Something that holds for a test in some cells."""

    suite: str
    test: str
    cells: tuple[str, ...]
    note: str = ""


@dataclass(frozen=True)
class Cause:
    signature: str
    message: str  # of one of its failures
    blame: Blame
    tests: tuple[Finding, ...]
    is_new: bool  # in every cell
    new_tests: int = 0  # that are new in some cell. They come first.
    is_lost: bool = False  # the job or the machine failed, and no test

    @property
    def failures(self) -> int:
        return sum(len(finding.cells) for finding in self.tests)


@dataclass(frozen=True)
class Report:
    suites: Suites
    workflow: str = ""
    runs: tuple[str, ...] = ()  # oldest first
    causes: tuple[Cause, ...] = ()
    has_previous: bool = False
    new: tuple[Finding, ...] = ()
    fixed: tuple[Finding, ...] = ()
    flaky: tuple[Finding, ...] = ()
    nowhere: tuple[Finding, ...] = ()  # the tests that ran in no cell
    notices: tuple[str, ...] = ()
    allow_empty: bool = False
    histories: Mapping[tuple[str, str], JobHistory] = field(default_factory=dict)  # by suite and cell
    bisect: Mapping[tuple[str, str, str], str] = field(default_factory=dict)  # commands, also by test
    quarantined: tuple[Finding, ...] = ()  # that have failed
    to_quarantine: tuple[Finding, ...] = ()
    to_release: tuple[Finding, ...] = ()
    slower: tuple[Finding, ...] = ()

    def history_of(self, job: Result) -> JobHistory:
        return self.histories.get((job.suite, job.cell.id), JobHistory())

    def onset(self, finding: Finding) -> str:
        """In its first cell."""
        history = self.histories.get((finding.suite, finding.cells[0] if finding.cells else ""), JobHistory())
        return history.tests[finding.test].onset if finding.test in history.tests else ""

    @cached_property
    def jobs(self) -> list[Result]:
        return [job for jobs in self.suites.values() for job in jobs]

    @property
    def counts(self) -> Counter[str]:
        return sum((job.counts for job in self.jobs), Counter())

    @property
    def exit_code(self) -> int:
        endings = [JobStatus(job.exit_code, job.may_fail, job.is_step) for job in self.jobs]
        return workflows.exit_code(endings, self.allow_empty)

    @property
    def started(self) -> float:
        return min((job.started for job in self.jobs if job.run in self.runs[-1:]), default=0.0)

    @property
    def verdict(self) -> str:
        code = replace(self, allow_empty=False).exit_code
        return {0: "Passed", 5: "Nothing ran"}.get(code, "Failed")

    @property
    def summary(self) -> str:
        states = Counter(job.state for job in self.jobs)
        parts = [f"{states[one]} {one}" for one in ("failed", "missing", "passed", "not run") if states[one]]
        allowed = sum(job.may_fail and job.state in ("failed", "missing") for job in self.jobs)
        note = f" ({allowed} allowed to fail)" if allowed else ""
        return f"{counted(len(self.jobs), 'job')}: {', '.join(parts)}{note}"


def analyse(
    jobs: Sequence[Result],
    previous: Sequence[Result] | None = None,
    workflow: str = "",
    notices: Sequence[str] = (),
    histories: Mapping[tuple[str, str], JobHistory] | None = None,
) -> Report:
    def pasts(job: Result) -> dict[str, Past]:
        return (histories or {}).get((job.suite, job.cell.id), JobHistory()).tests

    suites: dict[str, list[Result]] = {}
    for job in jobs:
        suites.setdefault(job.suite, []).append(job)
    before = {(job.suite, job.cell.id): job for job in previous or () if job.marks}
    new = _findings(suites, lambda job: _new(job, before.get((job.suite, job.cell.id))))
    runs = tuple(dict.fromkeys(job.run for job in sorted(jobs, key=lambda job: job.started) if job.run))
    return Report(
        suites,
        workflow,
        runs,
        _causes(suites, new),
        previous is not None,
        new,
        fixed=_findings(suites, lambda job: _fixed(job, before.get((job.suite, job.cell.id)))),
        flaky=_findings(suites, lambda job: (test for test in job.failures if job.marks[test] == FLAKY)),
        nowhere=tuple(finding for its in suites.values() for finding in _nowhere(its)),
        notices=tuple(notices),
        histories=histories or {},
        bisect={
            (job.suite, job.cell.id, test): command
            for job in jobs
            for test in job.failures
            if (command := _bisect(job, test, pasts(job).get(test), before.get((job.suite, job.cell.id))))
        },
        quarantined=_noted(
            suites, lambda job: {t: why for t, why in job.quarantined.items() if job.marks[t] == QUARANTINED}
        ),
        to_quarantine=_noted(
            suites,
            lambda job: {
                test: str(past)
                for test, past in pasts(job).items()
                if should_be_quarantined(past) and test not in job.quarantined
            },
        ),
        to_release=tuple(finding for its in suites.values() for finding in _to_release(its, pasts)),
        slower=_noted(
            suites, lambda job: {test: past.slower for test, past in pasts(job).items() if past.slower}
        ),
    )


def durations(report: Report) -> dict[str, dict[str, float]]:
    """One figure must serve every cell, and the median ignores the cell in which a test hung."""
    seen: dict[str, dict[str, list[float]]] = {}
    for job in report.jobs:
        for test, seconds in job.durations.items():
            seen.setdefault(job.suite, {}).setdefault(test, []).append(seconds)
    return {
        suite: {t: statistics.median_low(its) for t, its in tests.items()} for suite, tests in seen.items()
    }


def _findings(suites: Suites, tests_of: Callable[[Result], Iterator[str]]) -> tuple[Finding, ...]:
    cells: dict[tuple[str, str], list[str]] = {}
    for jobs in suites.values():
        for job in jobs:
            for test in tests_of(job):
                cells.setdefault((job.suite, test), []).append(job.cell.id)
    return tuple(Finding(suite, test, tuple(its)) for (suite, test), its in cells.items())


def _noted(suites: Suites, notes_of: Callable[[Result], Mapping[str, str]]) -> tuple[Finding, ...]:
    """Each has the note of its first cell."""
    notes = {(job.suite, job.cell.id): notes_of(job) for jobs in suites.values() for job in jobs}
    found = _findings(suites, lambda job: iter(notes[job.suite, job.cell.id]))
    return tuple(replace(one, note=notes[one.suite, one.cells[0]][one.test]) for one in found)


def _to_release(jobs: Sequence[Result], pasts: Callable[[Result], Mapping[str, Past]]) -> Iterator[Finding]:
    for test in dict.fromkeys(test for job in jobs for test in job.quarantined):
        running = [job for job in jobs if job.mark(test) not in (SKIPPED, ABSENT)]
        if running and all(may_be_released(pasts(job).get(test, Past(""))) for job in running):
            note = f"passed its last {WINDOW} runs in every cell"
            yield Finding(jobs[0].suite, test, tuple(job.cell.id for job in running), note)


def _bisect(job: Result, test: str, past: Past | None, before: Result | None) -> str:
    """With no commit between a pass and the failure, there is nothing to search."""
    ends = (past.last_good, past.first_bad) if past else ("", "")
    if not all(ends) and before and before.mark(test) in GOOD:
        ends = ("".join(before.commits[:1]), "".join(job.commits[:1]))
    if (
        job.marks[test] not in (FAILED, ERROR)
        or not all(ends)
        or ends[0] == ends[1]
        or not job.failures[test].bisect
    ):
        return ""
    return (
        f"{shlex.join(['ci-lib', 'bisect', '--good', ends[0], '--bad', ends[1]])} {job.failures[test].bisect}"
    )


def _new(job: Result, before: Result | None) -> Iterator[str]:
    """Where the machine or the whole file failed last time, nobody knows how the test would have fared."""
    for test in job.failures:
        if before and job.marks[test] in (FAILED, ERROR):
            mark = before.mark(test)
            wholes = (test.partition("::")[0], JOB_CASE, "(collection)")
            was_hidden = mark == ABSENT and any(before.mark(whole) in BAD for whole in wholes)
            if mark not in BAD and not was_hidden:
                yield test


def _fixed(job: Result, before: Result | None) -> Iterator[str]:
    """A test that is skipped now, or gone, or needs a retry, has not been fixed."""
    for test, mark in before.marks.items() if before else ():
        if mark in (FAILED, ERROR) and job.mark(test) == PASSED:
            yield test


def _nowhere(jobs: Sequence[Result]) -> Iterator[Finding]:
    if not any(job.marks for job in jobs):
        reasons = dict.fromkeys(job.not_run for job in jobs if job.not_run)
        if not jobs[0].is_step:
            yield Finding(jobs[0].suite, "(every test)", (), "; ".join(list(reasons)[:3]))
        return
    for test in dict.fromkeys(test for job in jobs for test in job.skips):
        if all(job.mark(test) in (SKIPPED, ABSENT, LOST) for job in jobs):
            skipping = [job for job in jobs if test in job.skips]
            reasons = dict.fromkeys(job.skips[test] for job in skipping)
            cells = tuple(job.cell.id for job in skipping)
            yield Finding(jobs[0].suite, test, cells, "; ".join(list(reasons)[:3]))


def _causes(suites: Suites, new: Sequence[Finding]) -> tuple[Cause, ...]:
    """New ones first, then the widest."""
    groups: dict[str, dict[tuple[str, str], list[Result]]] = {}
    for jobs in suites.values():
        for job in jobs:
            for test, failure in job.failures.items():
                if job.marks[test] in BAD:
                    groups.setdefault(failure.signature, {}).setdefault((job.suite, test), []).append(job)
    new_in = {(finding.suite, finding.test): set(finding.cells) for finding in new}
    causes = []
    for signature, tests in groups.items():
        findings = tuple(Finding(*key, tuple(job.cell.id for job in jobs)) for key, jobs in tests.items())
        (_, test), (job, *_) = next(iter(tests.items()))
        is_new = all(new_in.get((one.suite, one.test), set()).issuperset(one.cells) for one in findings)
        message = job.failures[test].cause
        is_lost = all(job.marks[test] == LOST for (_, test), jobs in tests.items() for job in jobs)
        blamed = Blame() if is_lost else _blame(findings, suites)
        ordered = [_new_first(one, new_in.get((one.suite, one.test), set())) for one in findings]
        ordered.sort(key=lambda pair: not pair[0])
        tests_in_order, new_tests = tuple(one for _, one in ordered), sum(has_new for has_new, _ in ordered)
        causes.append(Cause(signature, message, blamed, tests_in_order, is_new, new_tests, is_lost))
    return tuple(sorted(causes, key=lambda cause: (not cause.is_new, not cause.new_tests, -cause.failures)))


def _new_first(finding: Finding, new: set[str]) -> tuple[bool, Finding]:
    cells = tuple(sorted(finding.cells, key=lambda cell: cell not in new))
    return cells[0] in new, replace(finding, cells=cells)


def _blame(findings: Sequence[Finding], suites: Suites) -> Blame:
    """A cell counts as passing only if all of these tests passed there."""
    failing = {cell for finding in findings for cell in finding.cells}
    cells: dict[str, Cell] = {}
    silent = set()
    for finding in findings:
        for job in suites[finding.suite]:
            cells[job.cell.id] = job.cell
            if job.mark(finding.test) not in GOOD:
                silent.add(job.cell.id)
    return blame(
        [cell for name, cell in cells.items() if name in failing],
        [cell for name, cell in cells.items() if name not in silent],
        [cell for name, cell in cells.items() if name in silent and name not in failing],
    )
