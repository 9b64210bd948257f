"""What the races that a test's processes have recorded do to its verdict."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ci_lib.children.entries import Raced
from ci_lib.children.rules.deaths import Children
from ci_lib.model.nodes import pid_text
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import FailureKind, Fate, Outcome, RankResult, Verdict
from ci_lib.model.text import headline

_OWN_FAULTS = (Fate.FAILED, Fate.ERROR, Fate.DIED)
_MOST_OTHERS = 3


def revised(verdict: Verdict, children: Children, results: Mapping[int, RankResult]) -> Verdict:
    """A race fails the test, and leads unless a process had failed before it. `results` are by pid."""
    races = sorted(children.races.values(), key=lambda race: race.at)
    if not races or verdict.outcome is Outcome.XFAILED:
        return verdict
    has_failed = verdict.outcome.is_bad and verdict.kind is not FailureKind.STRICT_XFAIL
    if not has_failed and (expected := [result for result in results.values() if result.xfail is not None]):
        return replace(verdicts.expected_failure(verdict.test, expected), ranks=())
    messages = list(dict.fromkeys(race.message for race in races))
    if has_failed and any(
        result.fate in _OWN_FAULTS and 0 < result.at < races[0].at for result in verdict.ranks
    ):
        return replace(verdict, hints=(*verdict.hints, f"After that, there was a {messages[0]}."))

    firsts: dict[int, RankResult] = {}
    for race in races:
        firsts.setdefault(race.pid, _as_result(race, children, results))
    others = verdict.ranks if has_failed else [result for pid, result in results.items() if pid not in firsts]
    raced = verdicts.failure(verdict.test, Outcome.FAILED, [*firsts.values(), *others], FailureKind.RACE)
    hints = (*(f"There was another {message}." for message in messages[1 : 1 + _MOST_OTHERS]), *verdict.hints)
    message = headline(f"{raced.message}; then {verdict.message}", 900) if has_failed else raced.message
    return replace(raced, message=message, hints=hints, calls=verdict.calls)


def _as_result(race: Raced, children: Children, results: Mapping[int, RankResult]) -> RankResult:
    child, own = children.by_pid.get(race.pid), results.get(race.pid)
    if own is None or own.child:
        name = f"{child.name if child and child.born else 'program'} ({pid_text(race.pid)})"
        return RankResult(None, Fate.FAILED, race.message, race.detail, child=name, at=race.at)
    return RankResult(
        own.rank, Fate.FAILED, race.message, race.detail, own.output, own.log, at=race.at, node=own.node
    )
