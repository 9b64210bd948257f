"""Puts whole tensors together from the ranks' pieces, and pairs their names with those of another run."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ci_lib.training.rules.records import BEFORE, KINDS, Incomparable, Piece, Step, Vector

MARK_IT = "If it is split by hand, say how with `kit.mark_parameter`."


@dataclass(frozen=True)
class Whole:
    names: Sequence[str]
    shape: tuple[int, ...]
    sketches: Mapping[int, Vector]  # by each rank that holds some of it: the whole, with that rank's own part
    bands: Mapping[int, int]  # that each of those ranks reaches into
    precision: float = 0.0

    @property
    def first(self) -> Vector:
        return next(iter(self.sketches.values()))

    @property
    def norm(self) -> float:
        return math.hypot(*self.first)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def on(self, rank: int) -> Vector:
        return self.sketches.get(rank) or self.first


Tensors = Mapping[str, Mapping[str, Whole]]  # by kind and name


def assemble(step: Step) -> Tensors:
    for rank, own in step.items():
        if own.problem:
            raise Incomparable(f"on rank {rank}, {own.problem}")
    return {kind: _of_kind(step, kind) for kind in KINDS}


def _of_kind(step: Step, kind: str) -> dict[str, Whole]:
    by_name: dict[str, list[tuple[int, Piece]]] = {}
    for rank, own in step.items():
        for name, pieces in own.pieces[kind].items():
            by_name.setdefault(name, []).extend((rank, piece) for piece in pieces)
    wholes = {}
    for name, held in by_name.items():
        try:
            wholes[name] = _whole(name, held)
        except Incomparable:
            if kind != BEFORE:  # which also has what no optimizer steps, and only some ranks may have used
                raise
    return wholes


def _whole(name: str, held: Sequence[tuple[int, Piece]]) -> Whole:
    first_rank, first = held[0]
    regions: dict[str, Piece] = {}
    for rank, piece in held:
        if piece.shape != first.shape:
            raise Incomparable(
                f"{name} has the shape {tuple(first.shape)} on rank {first_rank}, and {tuple(piece.shape)} on "
                f"rank {rank}. {MARK_IT}"
            )
        if piece.region:
            regions.setdefault(piece.region, piece)
    share = sum(piece.share for piece in regions.values())
    if not math.isclose(share, 1, rel_tol=1e-12):
        held = [(rank, piece) for rank, piece in held if not piece.region]
        if not held:
            raise Incomparable(
                f"the ranks' shards of {name} make up {share:.4g} of it, and not all of it once"
            )
    total = tuple(map(sum, zip(*(piece.sketch for piece in regions.values()))))
    sketches: dict[int, Vector] = {}
    bands: dict[int, int] = {}
    for rank, piece in held:
        sketch = sketches.get(rank, total) if piece.region else piece.sketch
        if piece.region and piece.sketch != regions[piece.region].sketch:
            sketch = tuple(
                map(operator.add, sketch, map(operator.sub, piece.sketch, regions[piece.region].sketch))
            )
        sketches[rank], bands[rank] = sketch, bands.get(rank, 0) | piece.bands
    return Whole(first.names, tuple(first.shape), sketches, bands, max(piece.precision for _, piece in held))


def distance(one: Vector, other: Vector) -> float:
    """Two tensors that have both overflowed count as equal."""
    if math.isfinite(gap := math.dist(one, other)):
        return gap
    return math.inf if math.isfinite(sum(one)) or math.isfinite(sum(other)) else 0.0


def renaming(ours: Collection[str], theirs: Collection[str]) -> Callable[[str], str]:
    """Return what gives the other run's name for one of ours. One run may have a wrapper around its whole model."""
    known = set(theirs)

    def matches(prefixes: tuple[str, str]) -> int:
        return sum(prefixes[1] + name[len(prefixes[0]) :] in known for name in ours)

    old, new = max(((old, new) for old in _prefixes(ours) for new in _prefixes(theirs)), key=matches)
    return lambda name: new + name[len(old) :] if name.startswith(old) else name


def _prefixes(names: Collection[str]) -> list[str]:
    first, last = min(names, default=""), max(names, default="")
    prefixes = (first[: at + 1] for at, letter in enumerate(first) if letter == ".")
    return ["", *filter(last.startswith, prefixes)]
