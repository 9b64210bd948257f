"""Adds up the rounds of `--repeat` and `--until-failure`. A test must pass in all of them."""

from __future__ import annotations

from collections.abc import Iterator

from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Outcome, Verdict


class RoundTotals:
    def __init__(self) -> None:
        self.round = 0
        self._shown: dict[str, Verdict] = {}  # the first failure, or else the first round's verdict
        self._first_rounds: dict[str, int] = {}
        self._ran: dict[str, set[int]] = {}  # the rounds in which each test was not skipped
        self._failed: dict[str, set[int]] = {}

    @property
    def failures(self) -> int:
        return sum(map(len, self._failed.values()))

    def begin_round(self) -> None:
        self.round += 1

    def add(self, verdict: Verdict) -> None:
        """Take in an attempt of this round. A retry hides no failure."""
        test = verdict.test
        has_failed = verdict.outcome.is_bad or verdict.is_quarantined_failure
        is_first_round = self._first_rounds.setdefault(test, self.round) == self.round
        if test not in self._failed and (has_failed or is_first_round):
            self._shown[test] = verdict
        if has_failed:
            self._failed.setdefault(test, set()).add(self.round)
        if verdict.outcome is not Outcome.SKIPPED:
            self._ran.setdefault(test, set()).add(self.round)

    def verdicts(self) -> Iterator[Verdict]:
        for test, verdict in self._shown.items():
            yield verdicts.repeated(verdict, len(self._ran.get(test, ())), len(self._failed.get(test, ())))
