"""From the folders of recorded runs to a result, and from that to a verdict."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from ci_lib.model.results import comparisons, verdicts
from ci_lib.model.results.comparisons import Comparison
from ci_lib.model.results.records import Fate, Outcome, RankResult, Verdict
from ci_lib.model.text import headline
from ci_lib.training.rules import baselines, runs
from ci_lib.training.rules.records import Incomparable
from ci_lib.training.rules.runs import Reference, Result
from ci_lib.training.traces import Trace

PLAIN, AGAIN = "plain", "again"
# The runs of a reference, each with its perturbation. A reference's folder has a folder for each.
ROLES = {PLAIN: 0, AGAIN: 0, "up": 1, "down": 2}


def _reference(folder: str) -> Reference:
    plain, again, *perturbed = (Trace(f"{folder}/{role}") for role in ROLES)
    return Reference(plain, again, perturbed)


def _guarded(name: str, compare: Callable[[], Result]) -> Result:
    try:
        return compare()
    except Incomparable as error:
        return refused(name, str(error))


def refused(name: str, why: str) -> Result:
    return Result(Comparison(name), f"cannot compare with {name}: {why}")


def against_reference(run: str, reference: str, name: str) -> Result:
    return _guarded(name, lambda: runs.against_reference(Trace(run), _reference(reference), name))


def against_baseline(run: str, steps: Mapping[str, baselines.Lines]) -> Result:
    """Raise ValueError for a baseline that is damaged."""
    if list(steps) != [f"step {number}" for number in range(1, len(steps) + 1)] or not steps:
        raise ValueError("its steps are not numbered from 1")
    expected = [baselines.read(lines) for lines in steps.values()]
    return _guarded("its baseline", lambda: runs.against_baseline(Trace(run), expected))


def baseline_of(reference: str) -> dict[str, dict[str, str]]:
    """Call this only for a reference that a run has agreed with."""
    recorded = _reference(reference)
    count, steps = len(recorded.plain), enumerate(runs.expectations(recorded), 1)
    return {f"step {number}": baselines.write(count, number, expected) for number, expected in steps}


class Setting(NamedTuple):
    ranks: int = 0
    devices: frozenset[str] = frozenset()  # their types


def setting_of(run: str) -> Setting:
    """Return where the run made its first step."""
    try:
        trace = Trace(run)
    except Incomparable:
        return Setting()
    step = trace.latest(1) if len(trace) else {}
    return Setting(len(step), frozenset(device for own in step.values() for device in own.devices))


def applied(result: Result, verdict: Verdict) -> Verdict:
    """Return the verdict on a test whose own code has passed."""
    properties = {**verdict.properties, **comparisons.as_property(result.comparison)}
    if not result.message:
        return replace(verdict, properties=properties)
    rank = result.ranks[0] if len(result.ranks) == 1 else None
    cause = RankResult(rank, Fate.FAILED, headline(result.message, 600), result.detail)
    return replace(
        verdicts.failure(verdict.test, Outcome.FAILED, [cause], message=cause.message),
        seconds=verdict.seconds,
        properties=properties,
        warnings=verdict.warnings,
        suite_properties=verdict.suite_properties,
        chips=verdict.chips,
    )
