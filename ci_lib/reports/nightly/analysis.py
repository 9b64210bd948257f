"""Work out what a night's results say: what broke and where, what changed, and what never ran."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ci_lib.model import workflows
from ci_lib.model.job_record import JOB_CASE
from ci_lib.model.text import counted
from ci_lib.model.workflows import JobStatus
from ci_lib.reports.nightly import training
from ci_lib.reports.nightly.causes import Cause, FailedCase, Finding, Suites, by_cause, by_test
from ci_lib.reports.nightly.history import (
    JobHistory,
    Past,
    may_be_released,
    should_be_quarantined,
    timing_key,
)
from ci_lib.reports.nightly.memory import Growth
from ci_lib.reports.nightly.onsets import WINDOW, describe_onsets
from ci_lib.reports.nightly.results import (
    ABSENT,
    BAD,
    ERROR,
    FAILED,
    FLAKY,
    LOST,
    PASSED,
    QUARANTINED,
    SKIPPED,
    Result,
)
from ci_lib.reports.nightly.timings import Measurement, Trend, trend_of
from ci_lib.reports.nightly.training import ComparedTest

_MOST_REASONS = 3


@dataclass(frozen=True)
class Report:
    suites: Suites
    workflow: str = ""
    runs: tuple[str, ...] = ()  # oldest first
    notices: tuple[str, ...] = ()
    allow_empty: bool = False
    has_previous: bool = False
    histories: Mapping[tuple[str, str], JobHistory] = field(default_factory=dict)  # by suite and cell
    causes: tuple[Cause, ...] = ()
    new: tuple[Finding, ...] = ()
    fixed: tuple[Finding, ...] = ()
    flaky: tuple[Finding, ...] = ()
    nowhere: tuple[Finding, ...] = ()  # the tests that ran in no cell
    quarantined: tuple[Finding, ...] = ()  # that have failed
    to_quarantine: tuple[Finding, ...] = ()
    to_release: tuple[Finding, ...] = ()
    measurements: tuple[Measurement, ...] = ()  # of all suites, the worst first
    slower: tuple[Finding, ...] = ()  # timings, and then whole tests
    faster: tuple[Finding, ...] = ()
    more_memory: tuple[Finding, ...] = ()  # the largest growth first
    compared: tuple[ComparedTest, ...] = ()

    def history_of(self, job: Result) -> JobHistory:
        return self.histories.get((job.suite, job.cell.id), JobHistory())

    @cached_property
    def jobs(self) -> list[Result]:
        return [job for jobs in self.suites.values() for job in jobs]

    @property
    def counts(self) -> Counter[str]:
        return sum((job.counts for job in self.jobs), Counter())

    @property
    def exit_code(self) -> int:
        statuses = [JobStatus(job.exit_code, job.may_fail, job.is_step) for job in self.jobs]
        return workflows.exit_code(statuses, self.allow_empty)

    @property
    def started(self) -> float:
        return min((job.started for job in self.jobs if job.run in self.runs[-1:]), default=0.0)

    @property
    def verdict(self) -> str:
        code = replace(self, allow_empty=False).exit_code
        return {0: "Passed", 5: "Nothing ran"}.get(code, "Failed")

    @property
    def summary(self) -> str:
        counts = Counter(job.state for job in self.jobs)
        states = [state for state in ("failed", "missing", "passed", "not run") if counts[state]]
        allowed = sum(job.may_fail and job.state in ("failed", "missing") for job in self.jobs)
        note = f" ({allowed} allowed to fail)" if allowed else ""
        return f"{counted(len(self.jobs), 'job')}: {', '.join(f'{counts[state]} {state}' for state in states)}{note}"

    @property
    def unchanged_timings(self) -> str:
        """Count the timings that have no clear change, apart from those that cannot be compared."""
        unchanged = [measurement for measurement in self.measurements if measurement.state == "unchanged"]
        comparable = sum(
            any(trend.is_comparable for trend in measurement.trends) for measurement in unchanged
        )
        counts = {
            "with no clear change": comparable,
            "with no baseline and too few runs to compare": len(unchanged) - comparable,
        }
        return "; ".join(f"{counted(count, 'timing')} {words}" for words, count in counts.items() if count)


def analyse(
    jobs: Sequence[Result],
    previous: Sequence[Result] | None = None,
    workflow: str = "",
    notices: Sequence[str] = (),
    histories: Mapping[tuple[str, str], JobHistory] | None = None,
) -> Report:
    suites: dict[str, list[Result]] = {}
    for job in jobs:
        suites.setdefault(job.suite, []).append(job)
    runs = tuple(dict.fromkeys(job.run for job in sorted(jobs, key=lambda job: job.started) if job.run))
    report = Report(
        suites, workflow, runs, tuple(notices), has_previous=previous is not None, histories=histories or {}
    )
    before = {(job.suite, job.cell.id): job for job in previous or () if job.marks}

    def pasts(job: Result) -> dict[str, Past]:
        return report.history_of(job).tests

    def previous_of(job: Result) -> Result | None:
        return before.get((job.suite, job.cell.id))

    failed = [
        FailedCase(job, test, _is_new(job, test, previous_of(job)), pasts(job).get(test), previous_of(job))
        for job in report.jobs
        for test in job.failures
        if job.marks[test] in BAD
    ]
    measurements = _measurements(report)
    slower_tests = _findings(
        report, lambda job: {test: past.slower for test, past in pasts(job).items() if past.slower}
    )
    return replace(
        report,
        causes=by_cause(failed, suites),
        new=by_test([case for case in failed if case.is_new]),
        fixed=_findings(report, lambda job: dict.fromkeys(_fixed(job, previous_of(job)), "")),
        flaky=_findings(report, lambda job: {test: "" for test in job.failures if job.marks[test] == FLAKY}),
        nowhere=tuple(finding for of_suite in suites.values() for finding in _nowhere(of_suite)),
        quarantined=_findings(
            report,
            lambda job: {
                test: why for test, why in job.quarantined.items() if job.marks[test] == QUARANTINED
            },
        ),
        to_quarantine=_findings(report, lambda job: _to_quarantine(job, pasts(job))),
        to_release=tuple(finding for of_suite in suites.values() for finding in _to_release(of_suite, pasts)),
        measurements=measurements,
        slower=(*_changed(measurements, "slower"), *slower_tests),
        faster=tuple(_changed(measurements, "faster")),
        more_memory=_more_memory(report),
        compared=training.by_test(report.jobs),
    )


def durations(report: Report) -> dict[str, dict[str, float]]:
    """One figure must serve every cell, and the median ignores the cell in which a test hung."""
    seen: dict[str, dict[str, list[float]]] = {}
    for job in report.jobs:
        for test, seconds in job.durations.items():
            seen.setdefault(job.suite, {}).setdefault(test, []).append(seconds)
    return {
        suite: {test: statistics.median_low(times) for test, times in tests.items()}
        for suite, tests in seen.items()
    }


def _findings(report: Report, notes_of: Callable[[Result], Mapping[str, str]]) -> tuple[Finding, ...]:
    """`notes_of` gives a job's tests, each with a note. Where the cells' notes differ, the first is shown."""
    notes: dict[tuple[str, str], dict[str, str]] = {}
    for job in report.jobs:
        for test, note in notes_of(job).items():
            notes.setdefault((job.suite, test), {})[job.cell.id] = note
    findings = []
    for (suite, test), by_cell in notes.items():
        cell, note = next(iter(by_cell.items()))
        if len(set(by_cell.values())) > 1:
            note += f" (in {cell})"
        findings.append(Finding(suite, test, tuple(by_cell), note))
    return tuple(findings)


def _measurements(report: Report) -> tuple[Measurement, ...]:
    trends: dict[tuple[str, str, str], list[Trend]] = {}
    for job in report.jobs:
        for timing in job.timings:
            samples = report.history_of(job).timings.get(timing_key(timing.test, timing.name), [])
            key = (job.suite, timing.test, timing.name)
            trends.setdefault(key, []).append(trend_of(job.cell.id, timing, samples))
    measurements = (Measurement(*key, tuple(in_cells)) for key, in_cells in trends.items())
    return tuple(sorted(measurements, key=lambda measurement: measurement.order))


def _changed(measurements: Sequence[Measurement], state: str) -> Iterator[Finding]:
    for measurement in measurements:
        if measurement.state == state:
            largest, *others = measurement.changes
            note = f"{largest} (in {largest.cell})" if others else str(largest)
            cells = tuple(trend.cell for trend in (largest, *others))
            yield Finding(measurement.suite, measurement.test, cells, note, measurement.since)


def _more_memory(report: Report) -> tuple[Finding, ...]:
    grown: dict[tuple[str, str, str], dict[str, Growth]] = {}  # by suite, test and place, and then by cell
    for job in report.jobs:
        for test, of_test in report.history_of(job).growth.items():
            for growth in of_test:
                grown.setdefault((job.suite, test, growth.place), {})[job.cell.id] = growth
    findings = []
    for (suite, test, _), by_cell in grown.items():
        largest, *others = cells = sorted(by_cell, key=lambda cell: -by_cell[cell].increase)
        note = f"{by_cell[largest]} (in {largest})" if others else str(by_cell[largest])
        since = describe_onsets("higher", [growth.onset for growth in by_cell.values()])
        findings.append((by_cell[largest].increase, Finding(suite, test, tuple(cells), note, since)))
    return tuple(finding for _, finding in sorted(findings, key=lambda pair: -pair[0]))


def _to_quarantine(job: Result, pasts: Mapping[str, Past]) -> dict[str, str]:
    return {
        test: str(past)
        for test, past in pasts.items()
        if should_be_quarantined(past) and test not in job.quarantined
    }


def _to_release(jobs: Sequence[Result], pasts: Callable[[Result], Mapping[str, Past]]) -> Iterator[Finding]:
    for test in dict.fromkeys(test for job in jobs for test in job.quarantined):
        running = [job for job in jobs if job.mark(test) not in (SKIPPED, ABSENT)]
        if running and all(may_be_released(pasts(job).get(test, Past(""))) for job in running):
            note = f"passed its last {WINDOW} runs in every cell"
            yield Finding(jobs[0].suite, test, tuple(job.cell.id for job in running), note)


def _is_new(job: Result, test: str, before: Result | None) -> bool:
    """Where the machine or the whole file failed last time, nobody knows how the test would have fared."""
    if not before or job.marks[test] not in (FAILED, ERROR):
        return False
    enclosing = (test.partition("::")[0], JOB_CASE, "(collection)")
    was_hidden = before.mark(test) == ABSENT and any(before.mark(case) in BAD for case in enclosing)
    return before.mark(test) not in BAD and not was_hidden


def _fixed(job: Result, before: Result | None) -> Iterator[str]:
    """A test that is skipped now, or gone, or needs a retry, has not been fixed."""
    for test, mark in before.marks.items() if before else ():
        if mark in (FAILED, ERROR) and job.mark(test) == PASSED:
            yield test


def _nowhere(jobs: Sequence[Result]) -> Iterator[Finding]:
    if not any(job.marks for job in jobs):
        reasons = dict.fromkeys(job.not_run for job in jobs if job.not_run)
        if not jobs[0].is_step:
            yield Finding(jobs[0].suite, "(every test)", (), "; ".join(list(reasons)[:_MOST_REASONS]))
        return
    for test in dict.fromkeys(test for job in jobs for test in job.skips):
        if all(job.mark(test) in (SKIPPED, ABSENT, LOST) for job in jobs):
            skipping = [job for job in jobs if test in job.skips]
            reasons = dict.fromkeys(job.skips[test] for job in skipping)
            cells = tuple(job.cell.id for job in skipping)
            yield Finding(jobs[0].suite, test, cells, "; ".join(list(reasons)[:_MOST_REASONS]))
