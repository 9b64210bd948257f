"""Group the comparisons of training runs by test, and lay each out as a chart."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ci_lib.model.results.comparisons import Comparison, Gap
from ci_lib.reports.nightly.results import Result

# The plot within a picture of 340 by 170. page.html draws the rest around it.
LEFT, RIGHT, TOP, BOTTOM = 40, 328, 20, 136
_MOST_DECADES, _MOST_TICKS, _MOST_DOTS = 16, 5, 30


@dataclass(frozen=True)
class Course:
    """How a test compared in the cells that agree on the step and the tensor. The figures are the first cell's."""

    comparison: Comparison
    cells: tuple[str, ...]

    @property
    def summary(self) -> str:
        comparison = self.comparison
        if comparison.step is None:
            return f"Agrees with {comparison.reference}."
        tensor = f", in {comparison.tensor}" if comparison.tensor else ""
        return f"Parts from {comparison.reference} at step {comparison.step}{tensor}."

    @property
    def pace(self) -> str:
        """Say how large the difference was at first, and at the last step."""
        step, gaps = self.comparison.step, self.comparison.gaps
        later = [gap for gap in gaps if step is not None and gap.step >= step]
        if not later:
            return ""
        first, last = later[0], later[-1]
        text = f"{_figure(first.difference)} against {_figure(first.noise)} at step {first.step}"
        if last is not first:
            text += f", and {_figure(last.difference)} at step {last.step}"
        return f"The line follows the tensor that is furthest beyond its noise in each step: {text}."


@dataclass(frozen=True)
class ComparedTest:
    suite: str
    test: str
    courses: tuple[Course, ...]  # the earliest to part first

    @property
    def has_parted(self) -> bool:
        return self.courses[0].comparison.step is not None


@dataclass(frozen=True)
class Chart:
    """All positions are in the picture."""

    difference: list[tuple[float, float]]
    noise: list[tuple[float, float]]
    dots: list[tuple[float, float]]
    steps: list[tuple[float, int]]  # the ticks, each with its label
    levels: list[tuple[float, str]]
    parting: float | None


def by_test(jobs: Iterable[Result]) -> tuple[ComparedTest, ...]:
    """Those that have parted come first."""
    found: dict[tuple[str, str], dict[object, list[tuple[str, Comparison]]]] = {}
    for job in jobs:
        for test, comparison in job.comparisons.items():
            alike = found.setdefault((job.suite, test), {})
            key = (comparison.reference, comparison.step, comparison.tensor)
            alike.setdefault(key, []).append((job.cell.id, comparison))
    tests = []
    for (suite, test), alike in found.items():
        courses = [Course(members[0][1], tuple(cell for cell, _ in members)) for members in alike.values()]
        courses.sort(key=lambda course: (course.comparison.step is None, course.comparison.step or 0))
        tests.append(ComparedTest(suite, test, tuple(courses)))
    return tuple(sorted(tests, key=lambda test: not test.has_parted))


def chart_of(comparison: Comparison) -> Chart | None:
    """The vertical axis is logarithmic, and a figure of 0 lies on its lower edge."""
    gaps = sorted(comparison.gaps, key=lambda gap: gap.step)
    if not gaps:
        return None
    steps = [gap.step for gap in gaps] + ([] if comparison.step is None else [comparison.step])
    first, last = min(steps), max(steps)
    low, high = _decades(gaps)

    def x_of(step: int) -> float:
        return round(LEFT + (RIGHT - LEFT) * ((step - first) / (last - first) if last > first else 0.5), 1)

    def y_of(power: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (max(power, low) - low) / (high - low), 1)

    def point(step: int, figure: float) -> tuple[float, float]:
        return x_of(step), y_of(math.log10(figure) if figure else low)

    difference = [point(gap.step, gap.difference) for gap in gaps]
    noise = [point(gap.step, gap.noise) for gap in gaps]
    return Chart(
        difference,
        [(LEFT, noise[0][1]), *noise, (RIGHT, noise[-1][1])] if last == first else noise,
        difference if len(gaps) <= _MOST_DOTS else [],
        [(x_of(step), step) for step in _round_numbers(first, last)],
        [(y_of(power), f"1e{power}" if power else "1") for power in _round_numbers(low, high)],
        None if comparison.step is None else x_of(comparison.step),
    )


def _decades(gaps: Sequence[Gap]) -> tuple[int, int]:
    """Return the powers of ten at the ends of the axis, with room to tell the smallest figure from 0."""
    powers = [math.log10(figure) for gap in gaps for figure in (gap.difference, gap.noise) if figure] or [
        -7.0
    ]
    high = math.floor(max(powers)) + 1
    return max(math.floor(min(powers) - 0.3), high - _MOST_DECADES), high


def _round_numbers(first: int, last: int) -> range:
    scale = 1
    while True:
        for stride in (scale, 2 * scale, 5 * scale):
            if (last - first) // stride < _MOST_TICKS:
                return range(first + -first % stride, last + 1, stride)
        scale *= 10


def _figure(value: float) -> str:
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e") if value else "0"
