"""The reasons for which a failed attempt says nothing about its test, so that the test runs again.

A reason looks at one failure at a time. `find` holds it against every failure of the attempt, so a reason that
fits one rank never hides what another rank has done.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from ci_lib.devices.family import Family
from ci_lib.judging.joint_verdict import lost_its_peer
from ci_lib.model.results.records import Fate, RankResult, Verdict


@dataclass(frozen=True)
class Facts:
    """What was recorded about an attempt, besides its verdict."""

    family: Family
    follows_a_kill: bool  # of a process on one of the gang's devices


@dataclass(frozen=True)
class Reason:
    explain: Callable[[RankResult, Facts], str]  # why this failure is not the test's, or nothing if it is
    most_attempts: int  # that it may set aside, of one test


def _device_is_still_taken(failure: RankResult, facts: Facts) -> str:
    explanation = facts.family.explain(failure.raised) if facts.follows_a_kill else None
    if not explanation or not explanation.is_still_taken:
        return ""
    return f"a killed process had not left its device yet ({explanation.line.partition(':')[0]})"


DEVICE_TAKEN = Reason(_device_is_still_taken, most_attempts=8)
REASONS = (DEVICE_TAKEN,)


def find(verdict: Verdict, facts: Facts) -> tuple[Reason | None, str]:
    """Return the first reason that explains the whole attempt, with its words."""
    if not verdict.outcome.is_bad or not verdict.ranks or verdict.is_fault_of_calls:
        return None, ""
    first, *others = verdict.ranks
    failures = [*map(_as_it_began, (first, *filter(_is_independent, others)))]
    for reason in REASONS:
        if all(words := [reason.explain(failure, facts) for failure in failures]):
            return reason, words[0]
    return None, ""


def _is_independent(result: RankResult) -> bool:
    """An unmarked test fails when its child has failed, and a launcher then kills the other children."""
    is_peer = result.rank is not None or bool(result.child)
    has_failed = result.fate in (Fate.FAILED, Fate.ERROR) or result.had_failed
    return (
        is_peer
        and (has_failed or (result.fate is Fate.DIED and not result.child))
        and not lost_its_peer(result)
    )


def _as_it_began(result: RankResult) -> RankResult:
    """A reason for a death or a hang must not excuse the failure that came before it."""
    return replace(result, fate=Fate.FAILED, signal=0) if result.had_failed else result
