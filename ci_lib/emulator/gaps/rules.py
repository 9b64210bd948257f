"""What gaps do to a verdict."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ci_lib.model.results import verdicts
from ci_lib.model.results.records import FailureKind, Fate, RankResult, Verdict

_FAILED = (Fate.FAILED, Fate.ERROR, Fate.DIED, Fate.TIMED_OUT)


@dataclass(frozen=True)
class Gap:
    at: float  # on the clock that the ranks share
    name: str


class Gaps(tuple[Gap, ...]):
    """Those that a gang has met during one piece of work. On real devices there are none, and nothing changes."""

    def between(self, start: float, end: float = math.inf) -> Gaps:
        return Gaps(gap for gap in self if start <= gap.at <= end)

    def revised(self, verdict: Verdict) -> Verdict:
        """Whatever follows a gap says nothing about the test, so only a failure from before it stands."""
        if not self or (verdict.infrastructure and verdict.kind is FailureKind.NO_RESULT):
            return verdict
        in_order = sorted(self, key=lambda gap: gap.at)
        if any(map(self.follow, _blamed(verdict, in_order[0]))):
            return verdict
        return verdicts.not_emulated(verdict, tuple(dict.fromkeys(gap.name for gap in in_order)))

    def follow(self, result: RankResult) -> bool:
        """Say whether this is a failure that is known to have come before all of them."""
        return result.fate in _FAILED and all(0 < result.at < gap.at for gap in self)


def _blamed(verdict: Verdict, first: Gap) -> list[RankResult]:
    """Return the cause of a failure, and the child whose failure that only passes on."""
    if not verdict.outcome.is_bad or not verdict.ranks:
        return []
    cause, *others = verdict.ranks
    if cause.message.endswith(verdicts.NOT_EMULATED + first.name):  # so it passes nothing on
        return [cause]
    return [cause, *(other for other in others if verdict.message.startswith(f"{other.who}: "))]
