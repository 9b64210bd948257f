"""Group a night's failures by cause, and say for each where it fails, since when, and how to find the commit."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ci_lib.model.suite import Cell
from ci_lib.reports.nightly.blame import Blame, blame
from ci_lib.reports.nightly.history import Past
from ci_lib.reports.nightly.onsets import Onset, describe_onsets
from ci_lib.reports.nightly.results import GOOD, LOST, Result

Suites = Mapping[str, Sequence[Result]]


@dataclass(frozen=True)
class Finding:
    """A finding holds for one test in some cells. report.json stores its fields."""

    suite: str
    test: str
    cells: tuple[str, ...]
    note: str = ""
    since: str = ""


@dataclass(frozen=True)
class FailedCase:
    """One test has failed in one job."""

    job: Result
    test: str
    is_new: bool
    past: Past | None
    previous: Result | None  # the same job, in the previous report

    @property
    def signature(self) -> str:
        return self.job.failures[self.test].signature

    @property
    def onset(self) -> Onset | None:
        return self.past.onset if self.past else None

    @property
    def started(self) -> float:
        return self.onset.started if self.onset else self.job.started

    @property
    def has_just_begun(self) -> bool:
        """The history can show this even where there is no previous report."""
        return self.is_new or bool(self.onset and self.onset.is_exact and self.onset.runs == 1)

    @property
    def commits(self) -> tuple[str, str] | None:
        """Return the commits of the last pass and of the failure after it, or None if no pass is known."""
        if self.past and self.past.has_passed:
            return self.past.last_good, self.past.first_bad
        if self.previous and self.previous.mark(self.test) in GOOD:
            return "".join(self.previous.commits[:1]), "".join(self.job.commits[:1])
        return None


@dataclass(frozen=True)
class Bisection:
    """This command finds the commit that broke a test in a cell. report.json stores its fields."""

    suite: str
    cell: str
    test: str
    command: str


@dataclass(frozen=True)
class Cause:
    signature: str
    message: str  # of one of its failures
    blame: Blame
    tests: tuple[Finding, ...]  # those with a new failure come first, and so do those cells
    new_failures: int
    is_lost: bool  # the job or the machine failed, and no test
    bisection: Bisection | None
    why_no_bisection: str

    @property
    def failures(self) -> int:
        return sum(len(finding.cells) for finding in self.tests)

    @property
    def is_new(self) -> bool:
        return self.new_failures == self.failures


def by_test(cases: Sequence[FailedCase]) -> tuple[Finding, ...]:
    tests: dict[tuple[str, str], list[FailedCase]] = {}
    for case in cases:
        tests.setdefault((case.job.suite, case.test), []).append(case)
    return tuple(
        Finding(
            suite,
            test,
            tuple(case.job.cell.id for case in in_cells),
            since=describe_onsets("failing", [case.onset for case in in_cells]),
        )
        for (suite, test), in_cells in tests.items()
    )


def by_cause(cases: Sequence[FailedCase], suites: Suites) -> tuple[Cause, ...]:
    """Return the causes that have just begun first, then those that have spread, and then the widest."""
    groups: dict[str, list[FailedCase]] = {}
    for case in sorted(cases, key=lambda case: not case.has_just_begun):
        groups.setdefault(case.signature, []).append(case)

    def order(group: Sequence[FailedCase]) -> tuple[bool, bool, int]:
        has_begun = [case.has_just_begun for case in group]
        return not all(has_begun), not any(has_begun), -len(group)

    return tuple(_cause(group, suites) for group in sorted(groups.values(), key=order))


def _cause(cases: Sequence[FailedCase], suites: Suites) -> Cause:
    first, tests = cases[0], by_test(cases)
    of_tests = [case for case in cases if case.job.marks[case.test] != LOST]
    bisection = _bisection(of_tests)
    return Cause(
        first.signature,
        first.job.failures[first.test].cause,
        _blame(tests, suites) if of_tests else Blame(),
        tests,
        new_failures=sum(case.is_new for case in cases),
        is_lost=not of_tests,
        bisection=bisection,
        why_no_bisection="" if bisection else _why_no_bisection(of_tests),
    )


def _bisection(cases: Sequence[FailedCase]) -> Bisection | None:
    """Search where the cause began first. Its later failures may only be the same fault spreading."""
    for case in sorted(cases, key=lambda case: case.started):
        good, bad = case.commits or ("", "")
        arguments = case.job.failures[case.test].bisect
        if good and bad and good != bad and arguments:
            command = shlex.join(["ci-lib", "bisect", "--good", good, "--bad", bad])
            return Bisection(case.job.suite, case.job.cell.id, case.test, f"{command} {arguments}")
    return None


def _why_no_bisection(cases: Sequence[FailedCase]) -> str:
    if not cases:
        return "the job or the machine failed, and no test did"
    ranges = [case.commits for case in cases if case.commits]
    if not ranges:
        return "no earlier pass is known in the failing cells"
    if same := next((good for good, bad in ranges if good and good == bad), ""):
        return f"it passed and then failed on the same commit, {same[:12]}"
    if not any(good and bad for good, bad in ranges):
        return "the runs did not record their commits"
    return "it spans nodes or is no single test, so a search cannot run it"


def _blame(findings: Sequence[Finding], suites: Suites) -> Blame:
    """A cell counts as passing only if all of these tests passed there."""
    failing = {cell for finding in findings for cell in finding.cells}
    cells: dict[str, Cell] = {}
    not_passing = set()
    for finding in findings:
        for job in suites[finding.suite]:
            cells[job.cell.id] = job.cell
            if job.mark(finding.test) not in GOOD:
                not_passing.add(job.cell.id)
    return blame(
        [cell for name, cell in cells.items() if name in failing],
        [cell for name, cell in cells.items() if name not in not_passing],
        [cell for name, cell in cells.items() if name in not_passing and name not in failing],
    )
