"""What gaps do to a verdict."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ci_lib.model.results import verdicts
from ci_lib.model.results.records import FailureKind, Fate, RankResult, Verdict

_FAILED = (Fate.FAILED, Fate.ERROR, Fate.DIED, Fate.TIMED_OUT)


@dataclass(frozen=True)
class Gap:
    at: float  # on the clock that the ranks share
    name: str


def revised(verdict: Verdict, gaps: Sequence[Gap]) -> Verdict:
    """Whatever follows a gap says nothing about the test, so only a failure from before it stands."""
    if not gaps or (verdict.infrastructure and verdict.kind is FailureKind.NO_RESULT):
        return verdict
    in_order = sorted(gaps, key=lambda gap: gap.at)
    if any(precedes(result, gaps) for result in _blamed(verdict, in_order[0])):
        return verdict
    return verdicts.not_emulated(verdict, tuple(dict.fromkeys(gap.name for gap in in_order)))


def precedes(result: RankResult, gaps: Sequence[Gap]) -> bool:
    """Say whether this is a failure that is known to have come before all the gaps."""
    return result.fate in _FAILED and all(0 < result.at < gap.at for gap in gaps)


def _blamed(verdict: Verdict, first: Gap) -> list[RankResult]:
    """Return the cause of a failure, and the child whose failure that only passes on."""
    if not verdict.outcome.is_bad or not verdict.ranks:
        return []
    cause, *others = verdict.ranks
    if cause.message.endswith(verdicts.NOT_EMULATED + first.name):  # so it passes nothing on
        return [cause]
    return [cause, *(other for other in others if verdict.message.startswith(f"{other.who}: "))]
