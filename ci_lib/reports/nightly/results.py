"""Cut a job down to what the report needs, so that a night's journals are never in memory together."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from ci_lib.model.errors import Exit
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results.comparisons import Comparison, comparison_of
from ci_lib.model.results.memory import PeakMemory
from ci_lib.model.results.records import Outcome, RankResult, Verdict
from ci_lib.model.results.timings import Timing, timings_of
from ci_lib.model.suite import Cell, Shard
from ci_lib.model.text import clip, counted
from ci_lib.model.workflows import is_step, why_not_run
from ci_lib.reports.failure_text import bisect_arguments, headline, rerun_command
from ci_lib.reports.nightly.signatures import signature

# What became of a test in a job. These marks are stored in report.json.
ABSENT, SKIPPED, UNCHANGED, XFAILED, PASSED, FLAKY, QUARANTINED, LOST, FAILED, ERROR = tuple("-s=x.~q?FE")
BEST_TO_WORST = (ABSENT, SKIPPED, UNCHANGED, XFAILED, PASSED, FLAKY, QUARANTINED, LOST, FAILED, ERROR)
BAD = (LOST, FAILED, ERROR)  # LOST is an error that the machine is to blame for
GOOD = (PASSED, FLAKY)
WORDS = {
    FAILED: "failed",
    ERROR: "error",
    LOST: "error",
    PASSED: "passed",
    FLAKY: "flaky",
    QUARANTINED: "quarantined",
    XFAILED: "xfailed",
    SKIPPED: "skipped",
    UNCHANGED: "unchanged",
}

_MARKS = {
    Outcome.PASSED: PASSED,
    Outcome.SKIPPED: SKIPPED,
    Outcome.XFAILED: XFAILED,
    Outcome.FAILED: FAILED,
    Outcome.ERROR: ERROR,
}
_MOST_PER_TEXT = 20_000


@dataclass(frozen=True)
class Failure:
    message: str
    cause: str  # the message without its rank
    signature: str
    hints: tuple[str, ...] = ()
    ranks: tuple[RankResult, ...] = ()
    rerun: str = ""
    folder: str = ""  # the job's, where the logs are
    is_cut: bool = False  # the page has no space for the rest
    calls: str = ""
    host: str = ""
    chips: tuple[int, ...] = ()
    bisect: str = ""  # the arguments of `ci-lib bisect`, but for the commits


@dataclass(frozen=True)
class Result:
    """A result stands for one journal at first, and for a whole job once its shards are joined."""

    suite: str
    cell: Cell
    exit_code: int = Exit.NOTHING_RAN
    not_run: str = ""  # the reason, if the job rightly ran nothing
    problems: tuple[str, ...] = ()  # what is wrong beyond its tests
    may_fail: bool = False
    is_step: bool = False
    run: str = ""
    folder: str = ""
    started: float = 0.0
    seconds: float = 0.0
    platform: str = ""
    hosts: tuple[str, ...] = ()
    commits: tuple[str, ...] = ()
    stands_in: bool = False
    is_emulated: bool = False
    is_partial: bool = False
    left_out: int = 0  # tests that exist and have no result
    shard: Shard | None = None
    elsewhere: tuple[str, ...] = ()
    marks: dict[str, str] = field(default_factory=dict)  # these four are by test
    failures: dict[str, Failure] = field(default_factory=dict)  # a flaky test's last one included
    skips: dict[str, str] = field(default_factory=dict)
    durations: dict[str, float] = field(default_factory=dict)
    timings: tuple[Timing, ...] = ()
    quarantined: dict[str, str] = field(default_factory=dict)  # until when, and why
    gaps: dict[str, tuple[str, ...]] = field(default_factory=dict)  # what a skipped test found not emulated
    memory: dict[str, tuple[PeakMemory, ...]] = field(default_factory=dict)  # of the tests that have passed
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # of their training with its reference

    @property
    def name(self) -> str:
        return f"{self.suite} [{self.cell.id}]" if self.cell.id else self.suite

    @property
    def state(self) -> str:
        if self.exit_code == Exit.NOTHING_RAN:
            return "not run"
        if self.exit_code == Exit.PASSED:
            return "passed"
        return "failed" if self.marks else "missing"

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(map(WORDS.__getitem__, self.marks.values()))

    @property
    def lost(self) -> int:
        """Count the cases that have no verdict of their own, because the machine or the job failed."""
        return sum(mark == LOST for mark in self.marks.values())

    @property
    def is_incomplete(self) -> bool:
        """Say whether it has some results, and lacks others."""
        return bool(self.marks and (self.lost or self.problems))

    def mark(self, test: str) -> str:
        """A file has a case only where it would not import. Where it gave tests, it passed."""
        return self.marks.get(test) or (PASSED if test in self._files else ABSENT)

    @cached_property
    def _files(self) -> frozenset[str]:
        return frozenset(test.partition("::")[0] for test in self.marks)


def tally(counts: Mapping[str, int]) -> str:
    words = [word for word in dict.fromkeys(WORDS.values()) if counts.get(word)]
    return ", ".join(
        counted(counts[word], word) if word == "error" else f"{counts[word]} {word}" for word in words
    )


def as_shown(cell: Cell, is_emulated: bool) -> Cell:
    """Emulated chips are a device of their own, in the grid and as evidence for or against an axis."""
    if not is_emulated or "device" not in cell.axes:
        return cell
    return replace(cell, axes={**cell.axes, "device": f"emulated {cell.axes['device']}"})


def summarise(job: JobRecord, folder: str, budget: int) -> Result:
    """Keep at most about `budget` characters of tracebacks and output."""
    header, code = job.header, job.exit_code()
    result = Result(
        header.suite,
        as_shown(Cell(header.cell, header.axes), bool(header.emulated)),
        Exit.FAILED if code > 128 else code,  # the signal was for the job, not for us
        is_step=is_step(header),
        run=header.run,
        folder=folder,
        started=header.started,
        seconds=job.seconds or 0.0,
        platform=job.platform,
        hosts=tuple(filter(None, [header.host])),
        commits=tuple(filter(None, [header.commit])),
        stands_in=bool(job.machine and job.stands_in),
        is_emulated=bool(header.emulated),
        is_partial=job.is_partial,
        left_out=sum("::" in name and name not in job.attempts for name in job.left_out or ()),
        shard=header.shard,
    )
    if reason := why_not_run(job):
        return replace(result, not_run=reason)
    verdicts = {sys.intern(verdict.test): verdict for verdict in job.verdicts()}
    marks = {test: _mark(verdict, job) for test, verdict in verdicts.items()}
    failed = [verdicts[test] for test, mark in marks.items() if mark in (*BAD, QUARANTINED)]
    failed += [job.attempts[test][-2] for test, mark in marks.items() if mark == FLAKY]
    timed = {} if header.emulated else verdicts  # figures of emulated chips are never kept or compared
    return replace(
        result,
        elsewhere=tuple(map(sys.intern, job.elsewhere)),
        marks=marks,
        failures=_failures(failed, job, folder, budget),
        skips={
            test: sys.intern(verdict.message)
            for test, verdict in verdicts.items()
            if marks[test] in (SKIPPED, UNCHANGED)
        },
        durations={
            test: verdict.seconds
            for test, verdict in timed.items()
            if verdict.seconds and marks[test] != LOST
        },
        timings=tuple(timing for verdict in timed.values() for timing in timings_of(verdict)),
        memory={
            test: verdict.memory for test, verdict in timed.items() if verdict.memory and marks[test] in GOOD
        },
        comparisons={
            test: comparison
            for test, verdict in verdicts.items()
            # A test that has failed has not shown that the runs agree.
            if (comparison := comparison_of(verdict)) and (comparison.step is not None or marks[test] in GOOD)
        },
        gaps={test: verdict.gaps for test, verdict in verdicts.items() if verdict.gaps},
        quarantined={test: verdict.quarantine for test, verdict in verdicts.items() if verdict.quarantine},
    )


def _mark(verdict: Verdict, job: JobRecord) -> str:
    if verdict.outcome.is_bad and verdict.infrastructure:
        return LOST
    if verdict.passed_in:
        return UNCHANGED
    if verdict.is_quarantined_failure:
        return QUARANTINED
    is_flaky = verdict.outcome is Outcome.PASSED and job.is_flaky(verdict.test)
    return FLAKY if is_flaky else _MARKS[verdict.outcome]


def _failures(verdicts: Sequence[Verdict], job: JobRecord, folder: str, budget: int) -> dict[str, Failure]:
    """The budget goes to the first failure of every cause, then to the second, and so on."""
    seen: Counter[str] = Counter()
    turns = []
    for verdict in verdicts:
        cause = sys.intern(signature(verdict.test, verdict.cause))
        seen[cause] += 1
        turns.append((seen[cause], cause, verdict))
    failures = {}
    for _, cause, verdict in sorted(turns, key=lambda turn: turn[0]):
        failure = Failure(
            headline(verdict),
            verdict.cause,
            cause,
            folder=folder,
            is_cut=True,
            host=verdict.host or job.header.host,
            chips=() if job.header.emulated else verdict.chips,
            bisect=bisect_arguments(verdict, job),
        )
        if budget > 0:
            limit = max(1000, min(_MOST_PER_TEXT, budget // (2 * len(verdict.ranks) or 1)))
            ranks = tuple(
                replace(rank, detail=clip(rank.detail, limit), output=clip(rank.output, limit))
                for rank in verdict.ranks
            )
            rerun = rerun_command(verdict, job)
            failure = replace(
                failure, hints=verdict.hints, ranks=ranks, rerun=rerun, is_cut=False, calls=verdict.calls
            )
            budget -= len(rerun) + len(verdict.calls)
            budget -= sum(100 + len(rank.message) + len(rank.detail) + len(rank.output) for rank in ranks)
        failures[verdict.test] = failure
    return failures
