"""Compares one step of a run with what is expected of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ci_lib.training.rules.noise import Expectation, setting_gap
from ci_lib.training.rules.records import (
    AFTER,
    BANDS,
    BEFORE,
    FLOAT32,
    GRADIENT,
    KINDS,
    Incomparable,
    Step,
    Vector,
)
from ci_lib.training.rules.tensors import MARK_IT, Tensors, Whole, distance, renaming

_OF_SETTINGS = 8 * FLOAT32


@dataclass(frozen=True)
class Measure:
    """How one tensor compares. The figures are relative to its norm."""

    kind: str
    name: str
    difference: float
    tolerance: float
    ranks: tuple[int, ...] = ()  # on which it is beyond the tolerance
    factor: float | None = None  # if it is simply a multiple of the reference's
    only_in: str = ""  # "reference" or "run", if the other's optimizer has got no gradient for it
    replicas_differ: bool = False

    @property
    def differs(self) -> bool:
        return self.difference > self.tolerance

    @property
    def excess(self) -> float:
        return self.difference / self.tolerance if self.tolerance else math.inf if self.difference else 0.0


@dataclass(frozen=True)
class Setting:
    """A number in the optimizer that differs."""

    key: str
    ours: Any
    theirs: Any
    names: tuple[str, ...]
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Findings:
    measures: Sequence[Measure]  # of each kind in turn, in the reference's order
    settings: Sequence[Setting]
    rename: Callable[[str], str]

    def differing(self, kind: str) -> list[Measure]:
        return [measure for measure in self.measures if measure.kind == kind and measure.differs]

    @property
    def first(self) -> Measure | Setting | None:
        """Return what came first in time. Of gradients, that is the one nearest to the loss."""
        before, gradients, after = map(self.differing, KINDS)
        worst = operator.attrgetter("excess")
        if before:
            return max(before, key=worst)
        if gradients:
            return next((measure for measure in gradients if measure.only_in), gradients[-1])
        return self.settings[0] if self.settings else max(after, key=worst, default=None)


def compare(step: Step, tensors: Tensors, expected: Expectation) -> Findings:
    ours, theirs = (_by_every_name(own[GRADIENT]) for own in (tensors, expected.tensors))
    rename = renaming(ours, theirs)
    renamed = set(map(rename, ours))
    missing = [name for name in theirs if name not in renamed]
    extra = [name for name in ours if rename(name) not in theirs]
    if missing and extra and not _may_be_unused(missing, extra, step, expected, rename):
        raise Incomparable(
            f"its tensors cannot be matched. Only the reference has {some(missing)}, and only this run has "
            f"{some(extra)}. Give them the same names, in the model or with `kit.mark_parameter`."
        )
    by_rank = len(step) == expected.size
    measures = {kind: list(_measures(kind, tensors[kind], expected, rename, by_rank)) for kind in KINDS}
    if any(own.may_reduce for own in step.values()) and not any(
        measure.differs for measure in measures[AFTER]
    ):
        averaged = {name: _averaged(whole) for name, whole in tensors[GRADIENT].items()}
        again = list(_measures(GRADIENT, averaged, _with_averages(expected), rename, by_rank=False))
        if not any(measure.differs for measure in again):
            measures[GRADIENT] = again
    return Findings(
        [measure for kind in KINDS for measure in measures[kind]], _settings(step, expected, rename), rename
    )


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def _by_every_name(wholes: Mapping[str, Whole]) -> dict[str, Whole]:
    return {name: whole for whole in wholes.values() for name in whole.names}


def _may_be_unused(
    missing: Sequence[str],
    extra: Sequence[str],
    step: Step,
    expected: Expectation,
    rename: Callable[[str], str],
) -> bool:
    """Say whether both optimizers know all these tensors, as when the runs have chosen other experts."""
    known = {rename(name) for own in step.values() for name in own.settings}
    return known.issuperset(missing) and all(rename(name) in expected.settings for name in extra)


def _measures(
    kind: str, wholes: Mapping[str, Whole], expected: Expectation, rename: Callable[[str], str], by_rank: bool
) -> Iterator[Measure]:
    """With as many ranks in both runs, each rank is compared with its like."""
    ours: dict[str, list[Whole]] = {}
    for whole in wholes.values():
        for name in whole.names:
            ours.setdefault(rename(name), []).append(whole)
    # An optimizer's groups may have another order than the model.
    for name in dict.fromkeys((*expected.tensors.get(BEFORE, ()), *expected.tensors[kind])):
        if not (theirs := expected.tensors[kind].get(name)):
            continue
        tolerance = expected.tolerances[kind][name]
        paired = {id(whole): whole for alias in theirs.names for whole in ours.pop(alias, ())}
        for whole in paired.values():
            if whole.shape != theirs.shape:
                raise Incomparable(
                    f"{name} has the shape {whole.shape}, and {theirs.shape} in the reference. {MARK_IT}"
                )
            yield measure(kind, whole, theirs, tolerance, by_rank)
        if not paired and kind == GRADIENT and theirs.norm > tolerance:
            yield Measure(kind, name, 1.0, tolerance / theirs.norm, only_in="reference")
    for whole in (whole for found in ours.values() for whole in found if kind == GRADIENT and whole.norm):
        yield Measure(kind, whole.names[0], 1.0, 0.0, tuple(whole.sketches), only_in="run")


def measure(kind: str, ours: Whole, theirs: Whole, tolerance: float, by_rank: bool = False) -> Measure:
    pairs = {rank: (own, theirs.on(rank) if by_rank else theirs.first) for rank, own in ours.sketches.items()}
    gaps = {rank: distance(*pair) for rank, pair in pairs.items()}
    worst = max(gaps, key=gaps.__getitem__)
    norm = next((norm for norm in (theirs.norm, ours.norm) if 0 < norm < math.inf), 1.0)
    figures = (kind, ours.names[0], gaps[worst] / norm, tolerance / norm)
    if gaps[worst] <= tolerance:
        return Measure(*figures)
    ranks = tuple(
        rank for rank in gaps if gaps[rank] > tolerance and ours.bands[rank] & _bands(*pairs[rank], tolerance)
    )
    replicas_differ = not by_rank and any(
        distance(own, ours.first) > tolerance for own in ours.sketches.values()
    )
    return Measure(
        *figures, ranks or (worst,), _factor(*pairs[worst], tolerance), replicas_differ=replicas_differ
    )


def _bands(ours: Vector, theirs: Vector, tolerance: float) -> int:
    """Return the bands that have more than their share of the tolerance."""
    width = len(ours) // BANDS
    stretches = (slice(band * width, (band + 1) * width) for band in range(BANDS))
    gaps = (distance(ours[stretch], theirs[stretch]) for stretch in stretches)
    return sum(1 << band for band, gap in enumerate(gaps) if gap > tolerance / math.sqrt(BANDS))


def _factor(ours: Vector, theirs: Vector, tolerance: float) -> float | None:
    square = sum(value * value for value in theirs)
    if not 0 < square < math.inf:
        return None
    factor = sum(map(operator.mul, ours, theirs)) / square
    return factor if distance(ours, [factor * value for value in theirs]) <= abs(factor) * tolerance else None


def _averaged(whole: Whole) -> Whole:
    mean = [sum(values) / len(values) for values in zip(*whole.sketches.values())]
    return Whole(whole.names, whole.shape, dict.fromkeys(whole.sketches, mean), whole.bands, whole.precision)


def _with_averages(expected: Expectation) -> Expectation:
    gradients = {name: _averaged(whole) for name, whole in expected.tensors[GRADIENT].items()}
    return Expectation({GRADIENT: gradients}, expected.tolerances, {})


def is_beyond(key: str, ours: Any, theirs: Any, expected: Expectation) -> bool:
    return setting_gap(ours, theirs) > max(_OF_SETTINGS, expected.setting_tolerances.get(key, 0.0))


def _settings(step: Step, expected: Expectation, rename: Callable[[str], str]) -> list[Setting]:
    found: dict[str, tuple[str, Any, Any, dict[str, None], dict[int, None]]] = {}
    for rank, own in step.items():
        for name, ours in own.settings.items():
            theirs = expected.settings.get(rename(name), ours)
            for key in ours if ours != theirs and name in own.pieces[GRADIENT] else ():
                if is_beyond(key, ours[key], theirs.get(key), expected):
                    values = key, ours[key], theirs[key]
                    *_, names, ranks = found.setdefault(repr(values), (*values, {}, {}))
                    names[name] = ranks[rank] = None
    return [
        Setting(key, ours, theirs, tuple(names), tuple(ranks))
        for key, ours, theirs, names, ranks in found.values()
    ]


def unrepeated(reference: Tensors, again: Tensors, precision: float) -> tuple[bool, Measure | None]:
    """Say whether two runs of the reference are the same bit for bit, and else what is beyond any rounding.

    Ask only up to the first step in which they are not the same. Kernels that add in any order may differ by a
    little there, and that has not grown yet.
    """
    is_same = True
    for kind in (BEFORE, GRADIENT, AFTER):
        gaps = {
            name: max(distance(own, other.on(rank)) for rank, own in whole.sketches.items())
            if (other := again[kind].get(name))
            else whole.norm
            for name, whole in reference[kind].items()
        }
        norm = math.hypot(*(whole.norm for whole in reference[kind].values() if whole.norm < math.inf))
        if is_same and math.hypot(*gaps.values()) > math.sqrt(precision) * norm:
            name = max(gaps, key=gaps.__getitem__)
            return False, Measure(kind, name, gaps[name] / (reference[kind][name].norm or gaps[name]), 0.0)
        is_same = is_same and not any(gaps.values())
    return is_same, None
