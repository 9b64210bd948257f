"""Along which axis something fails. Every sentence is true of the cells, and names no cause."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from ci_lib.model.suite import Cell
from ci_lib.model.text import counted
from ci_lib.reports.grids import order

_MOST_AXES, _MOST_RIVALS = 3, 3

Values = dict[str, tuple[str, ...]]  # for each of some axes; "" where a cell lacks the axis


@dataclass(frozen=True)
class Blame:
    text: str = ""
    axes: Values = field(default_factory=dict)  # every failing cell has these, and no passing cell has
    doubt: str = ""  # what the cells leave open

    def __str__(self) -> str:
        return "; ".join(filter(None, (self.text, self.doubt)))


def blame(failing: Sequence[Cell], passing: Sequence[Cell], silent: Sequence[Cell] = ()) -> Blame:
    """`silent` are the cells that say neither: there it was skipped, failed otherwise, or has no result."""
    if len(failing) + len(passing) + len(silent) == 1:
        return Blame()
    doubts = [f"no evidence from {counted(len(silent), 'other cell')}"] * bool(silent)
    if not passing:
        text = f"fails in {_cells(len(failing), not silent)}{', passes in none' * bool(silent)}"
        return Blame(text, {}, "; ".join(doubts))

    others = (
        counted(len(passing), "other") if silent else "the other" + f" {len(passing)}" * (len(passing) > 1)
    )
    best, *rivals = sorted(_separators(failing, passing), key=_size) or [{}]
    # A description that is longer than the list of cells would fit any failure at all.
    if not best or _size(best) > len(failing):
        text = f"fails in {len(failing)} cells, passes in {others}, along no one axis"
        if len(failing) == 1:
            text = f"fails only in {failing[0].id or 'the job with no cell'}, passes in {others}"
        return Blame(text, {}, "; ".join(doubts))
    if rivals:
        named = [" together with ".join(rival) for rival in rivals[:_MOST_RIVALS]]
        doubts.append(
            f"these cells do not rule out {', or '.join(named)}{', or more' * (len(rivals) > len(named))}"
        )
    cells = _cells(len(failing), is_all=not any(has(cell, best) for cell in silent))
    return Blame(f"fails in {cells} with {_described(best)}, passes in {others}", best, "; ".join(doubts))


def has(cell: Cell, values: Values) -> bool:
    return all(cell.axes.get(axis, "") in its for axis, its in values.items())


def _separators(failing: Sequence[Cell], passing: Sequence[Cell]) -> Iterator[Values]:
    """Each least set of axes on which no passing cell looks like the failing ones."""
    axes = dict.fromkeys(axis for cell in (*failing, *passing) for axis in cell.axes)
    values = {axis: {cell.axes.get(axis, "") for cell in failing} for axis in axes}
    alike = {
        axis: {index for index, cell in enumerate(passing) if cell.axes.get(axis, "") in values[axis]}
        for axis in axes
    }
    telling = [axis for axis in axes if len(alike[axis]) < len(passing)]
    found: list[set[str]] = []
    for size in range(1, _MOST_AXES + 1):
        for some in itertools.combinations(telling, size):
            if not any(less <= {*some} for less in found) and not set.intersection(
                *map(alike.__getitem__, some)
            ):
                found.append({*some})
                yield {axis: _sorted(axis, values[axis]) for axis in some}


def _sorted(axis: str, values: Collection[str]) -> tuple[str, ...]:
    return tuple(sorted(values, key=lambda value: order(axis, value)))


def _size(values: Values) -> int:
    return sum(map(len, values.values()))


def _described(values: Values) -> str:
    return " and ".join(f"{axis} {' or '.join(v or 'unset' for v in its)}" for axis, its in values.items())


def _cells(number: int, is_all: bool) -> str:
    if not is_all:
        return counted(number, "cell")
    return {1: "the one cell", 2: "both cells"}.get(number, f"all {number} cells")
