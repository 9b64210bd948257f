"""Work out what a job's earlier runs say about its tests. Every statement is a count."""

from __future__ import annotations

import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ci_lib.reports.nightly import memory
from ci_lib.reports.nightly.memory import Growth
from ci_lib.reports.nightly.onsets import WINDOW, Onset, describe_onsets
from ci_lib.reports.nightly.results import ERROR, FAILED, FLAKY, PASSED, QUARANTINED, Result

_FAILURES = FAILED + ERROR + QUARANTINED
_LEAST_COUNT, _SLOWER, _LEAST_SECONDS = 3, 1.5, 1.0
_FLAKY_RUN = re.compile(f"{FLAKY}|(?<=[{PASSED}])[{_FAILURES}](?=[{PASSED}])")

Place = tuple[str, Sequence[int]]  # a host, and its chips


@dataclass(frozen=True)
class Night:
    """A night is one run of one job, as the history keeps it."""

    run: str
    started: float
    commit: str
    hosts: tuple[str, ...]
    tests: Mapping[str, int]  # each test's index in `marks` and `seconds`
    marks: str
    seconds: Sequence[float]
    failed_on: Mapping[str, Place]
    timings: Mapping[str, float]  # by `timing_key`
    memory: Mapping[str, str] = field(default_factory=dict)  # by test, as `memory.encode` gives it


@dataclass(frozen=True)
class Past:
    """This is the history of one test in one job. report.json stores its fields."""

    marks: str  # of the runs that gave it a verdict of its own, oldest first
    since: float = 0.0  # when the present failures began
    first_bad: str = ""  # the commits around that
    last_good: str = ""
    has_passed: bool = False
    place: str = ""  # what its failures have in common
    slower: str = ""
    first_bad_run: str = ""

    @property
    def flaky(self) -> int:
        """Count the passes on a retry, and the single failures between passes."""
        return len(_FLAKY_RUN.findall(self.marks[-WINDOW:]))

    @property
    def onset(self) -> Onset | None:
        runs = len(self.marks) - len(self.marks.rstrip(_FAILURES))
        return Onset(self.first_bad_run, self.since, self.first_bad, runs, self.has_passed) if runs else None

    def __str__(self) -> str:
        flaky = f"flaky in {self.flaky} of its last {len(self.marks[-WINDOW:])} runs" if self.flaky else ""
        return "; ".join(
            filter(None, (describe_onsets("failing", [self.onset]), flaky, self.place, self.slower))
        )


@dataclass(frozen=True)
class Sample:
    """A timing took this long in one run."""

    run: str
    started: float
    commit: str
    seconds: float


@dataclass(frozen=True)
class JobHistory:
    tests: dict[str, Past] = field(default_factory=dict)  # only those about which there is something to say
    timings: dict[str, list[Sample]] = field(default_factory=dict)  # by `timing_key`, oldest first
    growth: dict[str, list[Growth]] = field(default_factory=dict)  # by test


def timing_key(test: str, name: str) -> str:
    return f"{test}\n{name}"


def summarise(job: Result, nights: Sequence[Night]) -> JobHistory:
    """`nights` end with the job's own."""
    slower = dict(_slower(job, nights[-WINDOW:-1]))
    failed = {test for night in nights[-WINDOW:] for test in night.failed_on}
    tests = (test for test in job.marks if test in failed or test in slower or test in job.quarantined)
    keys = (timing_key(timing.test, timing.name) for timing in job.timings)
    return JobHistory(
        {test: _past(test, nights, slower.get(test, "")) for test in tests},
        {key: _samples(key, nights) for key in keys},
        {test: growth for test in job.memory if (growth := _growth(test, nights))},
    )


def should_be_quarantined(past: Past) -> bool:
    return past.flaky >= _LEAST_COUNT


def may_be_released(past: Past) -> bool:
    return past.marks.endswith(PASSED * WINDOW)


def _samples(key: str, nights: Sequence[Night]) -> list[Sample]:
    return [
        Sample(night.run, night.started, night.commit, night.timings[key])
        for night in nights
        if key in night.timings
    ]


def _growth(test: str, nights: Sequence[Night]) -> list[Growth]:
    if not memory.may_have_grown(memory.decode(nights[-1].memory.get(test, ""))):
        return []
    measured = [night for night in nights if test in night.memory][-2 * WINDOW :]
    runs = [memory.Run(n.run, n.started, n.commit, memory.decode(n.memory[test])) for n in measured]
    return list(memory.growth_of(runs))


def _past(test: str, nights: Sequence[Night], slower: str) -> Past:
    marked = ((night, night.marks[night.tests[test]]) for night in nights if test in night.tests)
    judged = [(night, mark) for night, mark in marked if mark in _FAILURES + PASSED + FLAKY]
    marks = "".join(mark for _, mark in judged)
    place, good = _place(test, judged), len(marks.rstrip(_FAILURES))
    if good == len(marks):
        return Past(marks, place=place, slower=slower)
    first, before = judged[good][0], judged[good - 1][0].commit if good else ""
    return Past(marks, first.started, first.commit, before, bool(good), place, slower, first.run)


def _place(test: str, judged: Sequence[tuple[Night, str]]) -> str:
    places = [night.failed_on[test] for night, _ in judged if test in night.failed_on]
    hosts, passes = {host for host, _ in places}, [night for night, mark in judged if mark == PASSED]
    if len(places) < _LEAST_COUNT or len(hosts) > 1 or not all(hosts) or not passes:
        return ""
    [host], groups = hosts, {tuple(chips) for _, chips in places}
    chips = set.intersection(*map(set, groups))
    elsewhere = sum(bool(night.hosts) and host not in night.hosts for night in passes)
    if not elsewhere and not (chips and len(groups) > 1):  # it may never have run anywhere else
        return ""
    on = f"chip {' and '.join(map(str, sorted(chips)))} of {host}" if chips else host
    return f"all {len(places)} failures were on {on}, and {elsewhere} of {len(passes)} passes on other hosts"


def _slower(job: Result, earlier: Sequence[Night]) -> Iterator[tuple[str, str]]:
    for test, seconds in job.durations.items():
        if seconds >= _LEAST_SECONDS and job.marks[test] == PASSED:
            places = ((night, night.tests.get(test)) for night in earlier)
            before = [
                night.seconds[at] for night, at in places if at is not None and night.marks[at] == PASSED
            ]
            if len(before) >= _LEAST_COUNT and seconds > _SLOWER * max(before):
                yield test, f"took {seconds:.3g} s, against a median of {statistics.median(before):.3g} s"
