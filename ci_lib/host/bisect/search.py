"""Carries out a bisection: runs trials, judges them, and keeps them so that it can resume."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ci_lib.host.bisect import rules
from ci_lib.host.bisect.rules import FAILED, PASSED, SET_ASIDE, Answer, Trial
from ci_lib.model.codec import Codec
from ci_lib.model.errors import UsageError
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results.comparisons import comparison_of
from ci_lib.model.results.records import FailureKind, Outcome, Verdict
from ci_lib.reports.nightly.signatures import signature

TRIALS: Codec[Trial] = Codec(Trial)
_HANGS = (FailureKind.TIMED_OUT, FailureKind.DEADLOCK)
_LINE = re.compile(r"\.py:\d+")


class NotRunnable(Exception):
    """The commit cannot be checked out."""


def read_trials(path: Path) -> list[Trial]:
    trials = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # a line that a kill has torn
            trials.append(TRIALS.decode(line))
    return trials


def _has_parted(verdict: Verdict) -> bool:
    comparison = comparison_of(verdict)
    return comparison is not None and comparison.step is not None


def _is_same_failure(verdict: Verdict, wanted: Trial) -> bool:
    """Any commit may move a line, so its number does not count. Nor does the tensor in which training differs."""
    if wanted.has_parted:
        return _has_parted(verdict)
    found = signature(verdict.test, _LINE.sub(".py", verdict.cause))
    return found == signature(wanted.test or verdict.test, _LINE.sub(".py", wanted.cause))


def judge(index: int, job: JobRecord, wanted: Trial | None) -> Trial:
    """Turn a job's results into a trial. `wanted` is the bad end's failure, once that is known."""
    verdicts = [attempt for attempts in job.attempts.values() for attempt in attempts] or job.verdicts()
    bad = [
        verdict
        for verdict in (*verdicts, *job.verdicts())
        if verdict.outcome.is_bad or verdict.is_quarantined_failure
    ]
    for verdict in bad:
        if verdict.infrastructure or verdict.kind is FailureKind.NO_RESULT:
            continue
        if verdict.kind in _HANGS or not wanted or _is_same_failure(verdict, wanted):
            return Trial(index, FAILED, verdict.cause, verdict.test, _has_parted(verdict))
    if bad:
        return Trial(index, SET_ASIDE, bad[0].message)
    if any(verdict.outcome is Outcome.PASSED for verdict in verdicts):
        return Trial(index, PASSED)
    return Trial(index, SET_ASIDE, verdicts[0].message if verdicts else "it has no such test")


class Search:
    def __init__(
        self, names: Sequence[str], run: Callable[[int], JobRecord], path: Path, report: Callable[[str], None]
    ) -> None:
        """`names` are the commits or versions, from the good end to the bad one."""
        self._names, self._run, self._path, self._report = names, run, path, report
        self.trials = read_trials(path)

    def find(self) -> Answer:
        if self.trials:
            self._report(f"resuming after trial {len(self.trials)}")
        try:
            self._check_ends()
            while not isinstance(step := rules.next_step(len(self._names), self.trials), Answer):
                self._try(step)
            if step.suspects[0] == 0:
                raise UsageError(
                    f"The test fails at the good end too, {self._names[0]}. Name an earlier --good."
                )
        except UsageError:
            self._path.unlink(missing_ok=True)
            raise
        self._path.unlink()
        return step

    def _check_ends(self) -> None:
        last = len(self._names) - 1
        while not self._failure():
            if len(self.trials) >= rules.MOST_AT_BAD_END:
                raise UsageError(
                    f"The test passed {len(self.trials)} times at the bad end, {self._names[last]}."
                )
            self._try_end(last, "bad")
        if not any(trial.index == 0 for trial in self.trials):
            self._try_end(0, "good")

    def _try_end(self, index: int, end: str) -> None:
        if (trial := self._try(index)).outcome == SET_ASIDE:
            raise UsageError(f"The {end} end, {self._names[index]}, cannot be judged: {trial.cause}")

    def _failure(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.outcome == FAILED), None)

    def _try(self, index: int) -> Trial:
        try:
            trial = judge(index, self._run(index), self._failure())
        except NotRunnable as error:
            trial = Trial(index, SET_ASIDE, str(error))
        self.trials.append(trial)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            file.write(b"\n" + TRIALS.encode(trial))
        cause = f": {trial.cause}" if trial.cause else ""
        self._report(f"trial {len(self.trials)}: {self._names[index]} {trial.outcome}{cause}")
        return trial
