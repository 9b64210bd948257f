"""Lay cells out in rows and columns, for the plan and for the page."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ci_lib.model.hardware import versions
from ci_lib.model.suite import CLAIMED_AXES, Cell

_MOST_COLUMNS = 12


@dataclass(frozen=True)
class Grid:
    common: dict[str, str]  # the axes that are the same in every cell
    row_axes: tuple[str, ...]
    column_axis: str  # empty if there is just one column
    columns: tuple[str, ...]
    rows: dict[tuple[str, ...], tuple[int | None, ...]]  # by its values: the index of each cell, if any


def lay_out(cells: Sequence[Cell]) -> Grid:
    names = dict.fromkeys(axis for cell in cells for axis in cell.axes)
    values = {axis: [cell.axes.get(axis, "") for cell in cells] for axis in names}
    common = {axis: by_cell[0] for axis, by_cell in values.items() if len(set(by_cell)) == 1}
    if not _tells_apart(values, len(cells)):
        values = {"cell": [cell.id for cell in cells]}
    # An axis that follows from the others, as torch_npu does, would only spread the cells thin.
    for axis in sorted(values, key=lambda axis: -len(set(values[axis]))):
        rest = {other: by_cell for other, by_cell in values.items() if other != axis}
        if _tells_apart(rest, len(cells)):
            values = rest

    narrow = [axis for axis in reversed(values) if axis in names and len(set(values[axis])) <= _MOST_COLUMNS]
    column_axis = max(narrow, key=lambda axis: len(set(values[axis])), default="")
    across = values.pop(column_axis, [""] * len(cells))
    columns = tuple(sorted(set(across), key=lambda value: order(column_axis, value)))
    down = [tuple(by_cell[index] for by_cell in values.values()) for index in range(len(cells))]
    places = {place: index for index, place in enumerate(zip(down, across))}
    rows = {
        row: tuple(places.get((row, column)) for column in columns)
        for row in sorted(set(down), key=lambda row: list(map(order, values, row)))
    }
    return Grid(common, tuple(values), column_axis, columns, rows)


def order(axis: str, value: str) -> tuple[object, ...]:
    """Return a key that sorts versions by release, and other text by the numbers in it."""
    if axis in CLAIMED_AXES and axis != "device" and versions.is_version(axis, value):
        return 0, versions.sort_key(axis, value), value
    return 1, re.sub(r"\d+", lambda number: number[0].zfill(12), value), value


def _tells_apart(values: Mapping[str, Sequence[str]], cells: int) -> bool:
    return cells <= 1 or len(set(zip(*values.values()))) == cells
