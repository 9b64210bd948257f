"""Find the axes that separate failing cells from passing ones. Each sentence is a fact about the cells."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from ci_lib.model.suite import Cell
from ci_lib.model.text import counted
from ci_lib.reports.grids import order

_MOST_AXES, _MOST_ALTERNATIVES = 3, 3

Values = dict[str, tuple[str, ...]]  # for each of some axes; "" where a cell lacks the axis


@dataclass(frozen=True)
class Blame:
    text: str = ""
    axes: Values = field(default_factory=dict)  # every failing cell has these, and no passing cell has
    caveat: str = ""  # what the cells leave open

    def __str__(self) -> str:
        return "; ".join(filter(None, (self.text, self.caveat)))


def blame(failing: Sequence[Cell], passing: Sequence[Cell], unknown: Sequence[Cell] = ()) -> Blame:
    """In the `unknown` cells, the tests were skipped, failed in another way, or have no result."""
    if len(failing) + len(passing) + len(unknown) == 1:
        return Blame()
    caveats = [f"no evidence from {counted(len(unknown), 'other cell')}"] if unknown else []
    if not passing:
        text = f"fails in {_cells(len(failing), is_all=not unknown)}"
        return Blame(f"{text}, passes in none" if unknown else text, {}, "; ".join(caveats))

    if unknown:
        others = counted(len(passing), "other")
    else:
        others = f"the other {len(passing)}" if len(passing) > 1 else "the other"
    best, *alternatives = sorted(_separators(failing, passing), key=_size) or [{}]
    # A description that is longer than the list of cells would fit any failure at all.
    if not best or _size(best) > len(failing):
        text = f"fails in {len(failing)} cells, passes in {others}, along no one axis"
        if len(failing) == 1:
            text = f"fails only in {failing[0].id or 'the job with no cell'}, passes in {others}"
        return Blame(text, {}, "; ".join(caveats))
    if alternatives:
        named = [" together with ".join(axes) for axes in alternatives[:_MOST_ALTERNATIVES]]
        if len(alternatives) > len(named):
            named.append("more")
        caveats.append(f"these cells do not rule out {', or '.join(named)}")
    cells = _cells(len(failing), is_all=not any(matches(cell, best) for cell in unknown))
    return Blame(f"fails in {cells} with {_described(best)}, passes in {others}", best, "; ".join(caveats))


def matches(cell: Cell, values: Values) -> bool:
    return all(cell.axes.get(axis, "") in allowed for axis, allowed in values.items())


def _separators(failing: Sequence[Cell], passing: Sequence[Cell]) -> Iterator[Values]:
    """Yield each minimal set of axes on which no passing cell looks like the failing ones."""
    axes = dict.fromkeys(axis for cell in (*failing, *passing) for axis in cell.axes)
    values = {axis: {cell.axes.get(axis, "") for cell in failing} for axis in axes}
    alike = {
        axis: {index for index, cell in enumerate(passing) if cell.axes.get(axis, "") in values[axis]}
        for axis in axes
    }
    useful = [axis for axis in axes if len(alike[axis]) < len(passing)]
    found: list[set[str]] = []
    for size in range(1, _MOST_AXES + 1):
        for chosen in itertools.combinations(useful, size):
            is_minimal = not any(smaller.issubset(chosen) for smaller in found)
            if is_minimal and not set.intersection(*(alike[axis] for axis in chosen)):
                found.append(set(chosen))
                yield {axis: _sorted(axis, values[axis]) for axis in chosen}


def _sorted(axis: str, values: Collection[str]) -> tuple[str, ...]:
    return tuple(sorted(values, key=lambda value: order(axis, value)))


def _size(values: Values) -> int:
    return sum(map(len, values.values()))


def _described(values: Values) -> str:
    return " and ".join(
        f"{axis} {' or '.join(value or 'unset' for value in allowed)}" for axis, allowed in values.items()
    )


def _cells(number: int, is_all: bool) -> str:
    if not is_all:
        return counted(number, "cell")
    return {1: "the one cell", 2: "both cells"}.get(number, f"all {number} cells")
