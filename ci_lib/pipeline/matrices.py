"""From the axes of matrices to their cells."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ci_lib.model.pipeline import Gap, Matrix
from ci_lib.model.slugs import digest, slug
from ci_lib.model.suite import Cell
from ci_lib.pipeline.axes import Axes, Choices, cell_id, completed, covers, is_listed

MAX_CELLS = 10_000  # in all matrices together, before any is left out

_Key = tuple[str, tuple[tuple[str, str], ...]]  # a cell's image and axes


@dataclass(frozen=True)
class Expansion:
    points: tuple[dict[str, str], ...]
    gaps: tuple[Gap, ...]
    idle_excludes: tuple[int, ...]  # the indexes of those that match nothing


def size(axes: Choices, include: Sequence[Choices]) -> int:
    """Return an upper bound on the number of cells, without making any."""
    return sum(math.prod(map(len, choices.values())) for choices in (axes, *include))


def expand(
    axes: Choices, exclude: Sequence[Choices] = (), include: Sequence[Choices] = (), listed_only: bool = False
) -> Expansion:
    """Return every combination that is not left out, then what is included. Nothing removes an included cell."""
    grid = list(_combinations(axes)) if axes or not include else []
    matched = list(_matches(exclude, grid))
    excluded = set().union(*matched)
    included = {_identity(point): point for choices in include for point in _combinations(choices)}
    points, gaps = {}, []
    for index, point in enumerate(grid):
        if _identity(point) in included or (index not in excluded and (not listed_only or is_listed(point))):
            points[_identity(point)] = point
        else:
            reason = "excluded" if index in excluded else "not a listed pairing"
            gaps.append(Gap(Cell(cell_id(point), point), reason))
    idle = tuple(index for index, found in enumerate(matched) if not found)
    return Expansion(tuple({**points, **included}.values()), tuple(gaps), idle)


def with_distinct_ids(matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """A cell is its axes and its image. Where two would share an id, even but for case, both get more."""
    ids = {_key(matrix, cell): cell.id for matrix in matrices.values() for cell in matrix.cells}
    ids |= {key: f"{ids[key]}-{slug(key[0] or 'host', 20)}" for key in _sharing(ids)}
    while sharing := _sharing(ids):
        ids |= {key: f"{ids[key]}-{digest(repr(key))}" for key in sharing}
    return {
        name: replace(matrix, cells=tuple(Cell(ids[_key(matrix, cell)], cell.axes) for cell in matrix.cells))
        for name, matrix in matrices.items()
    }


def cells(points: Sequence[dict[str, str]], image: str) -> tuple[Cell, ...]:
    return tuple(Cell(cell_id(point) if point else slug(image or "host", 40), point) for point in points)


def _sharing(ids: Mapping[_Key, str]) -> list[_Key]:
    uses = Counter(name.lower() for name in ids.values())
    return [key for key, name in ids.items() if uses[name.lower()] > 1]


def _combinations(choices: Choices) -> Iterator[dict[str, str]]:
    for values in itertools.product(*choices.values()):
        yield completed(dict(zip(choices, values)))


def _matches(exclude: Sequence[Choices], grid: Sequence[Axes]) -> Iterator[set[int]]:
    """Yield the points that each entry matches, through an index: there may be thousands of both."""
    index: dict[str, dict[str, set[int]]] = {}
    for number, point in enumerate(grid):
        for axis, value in point.items():
            index.setdefault(axis, {}).setdefault(value, set()).add(number)

    def having(axis: str, wanted: Sequence[str]) -> set[int]:
        values = index.get(axis, {})
        return set().union(
            *(values[value] for value in values if any(covers(axis, choice, value) for choice in wanted))
        )

    for choices in exclude:
        yield set.intersection(*itertools.starmap(having, choices.items())) if choices else set()


def _identity(axes: Axes) -> tuple[tuple[str, str], ...]:
    return tuple(axes.items())


def _key(matrix: Matrix, cell: Cell) -> _Key:
    return matrix.image.name if matrix.image else "", _identity(cell.axes)
