"""What one rank records at one step. These are tuples, since a large model has very many."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

BANDS, SUMS = 8, 8  # a sketch has SUMS numbers for each band of the tensor's rows
FLOAT32 = 2.0**-23  # the gap between 1 and the next number. Sketches are no finer.
BEFORE, GRADIENT, AFTER = "before", "gradient", "after"
KINDS = (BEFORE, GRADIENT, AFTER)

Vector = Sequence[float]


class Piece(NamedTuple):
    """One rank's part of a parameter, or of its gradient."""

    names: Sequence[str]  # several if it is tied
    shape: Sequence[int]  # of the whole
    region: str  # the same on all ranks that hold this part
    share: float  # of the whole
    bands: int  # that it reaches into, one bit for each
    precision: float  # of its type
    sketch: Vector


class Activation(NamedTuple):
    """Sums over a module's input or output, or over the gradient of one. They do not depend on the order of rows."""

    module: str
    kind: str  # the module's class
    side: str  # such as "input" or "output 2"
    is_backward: bool
    is_data: bool  # no gradient can flow into it
    precision: float
    elements: int
    width: int  # of a row
    square: float  # the sum of squares
    sums: Vector  # of all elements, and then with random weights for the columns

    @property
    def key(self) -> tuple[str, str, bool]:
        return self.module, self.side, self.is_backward


@dataclass
class RankStep:
    pieces: dict[str, dict[str, list[Piece]]] = field(default_factory=lambda: {kind: {} for kind in KINDS})
    activations: list[Activation] = field(default_factory=list)  # in the order in which they were first seen
    settings: dict[str, Mapping[str, Any]] = field(default_factory=dict)  # of each parameter's group
    devices: set[str] = field(default_factory=set)  # their types
    place: str = ""  # of the user's call
    may_reduce: bool = False  # the optimizer is not torch's own, so its step may average the gradients itself
    problem: str = ""  # that has kept the step from being recorded


Step = Mapping[int, RankStep]  # by rank


class Incomparable(Exception):
    """There is no evidence either way. Its text says why, and what to do."""
