"""Find the timings that have become slower or faster, and since when."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ci_lib.model.results.timings import Timing
from ci_lib.reports.nightly.history import Sample
from ci_lib.reports.nightly.onsets import WINDOW, Onset, describe_onsets

_STEP = 1.25  # the stopwatch's own tolerance, since earlier runs are a noisier reference than a baseline
_FASTER = 0.9  # than the baseline
_ENOUGH_RUNS = 3


@dataclass(frozen=True)
class Trend:
    """A trend compares one job's timing with its baseline and its earlier runs."""

    cell: str
    timing: Timing
    series: tuple[float, ...] = ()  # oldest first
    ratio: float = 1.0  # to `reference`, or 1 if there is no clear change
    reference: str = ""
    onset: Onset | None = None

    @property
    def state(self) -> str:
        if self.ratio == 1:
            return "unchanged"
        return "slower" if self.ratio > 1 else "faster"

    @property
    def change(self) -> str:
        return f"{self.ratio - 1:+.0%}" if self.reference else self.timing.change

    @property
    def is_comparable(self) -> bool:
        return bool(self.timing.baseline) or len(self.series) > _ENOUGH_RUNS

    def __str__(self) -> str:
        return f"{self.timing.name}: {self.timing.figure}, {self.change} against {self.reference}"


@dataclass(frozen=True)
class Measurement:
    """A measurement is one named timing of a test, in all the cells that have it."""

    suite: str
    test: str
    name: str
    trends: tuple[Trend, ...]

    @property
    def state(self) -> str:
        states = {trend.state for trend in self.trends}
        return next(state for state in ("slower", "faster", "unchanged") if state in states)

    @property
    def changes(self) -> list[Trend]:
        """Return the trends that give it its state, with the largest change first."""
        state = self.state
        changed = [trend for trend in self.trends if trend.reference and trend.state == state]
        return sorted(changed, key=lambda trend: -abs(trend.ratio - 1))

    @property
    def since(self) -> str:
        return describe_onsets(self.state, [trend.onset for trend in self.changes])

    @property
    def order(self) -> tuple[float, float]:
        """Sort the worst slowdown first, then the largest gain, and then what has not changed."""
        ratios = [trend.ratio for trend in self.trends]
        return -max(1, *ratios), min(ratios)


def trend_of(cell: str, timing: Timing, samples: Sequence[Sample]) -> Trend:
    """`samples` end with this timing's own run, unless there is no history. A slowdown outranks a gain."""
    samples = [sample for sample in samples if sample.seconds > 0 and timing.seconds > 0]
    series = [sample.seconds for sample in samples]
    unchanged = Trend(cell, timing, tuple(series))

    def after_step(start: int) -> Trend:
        ratio = timing.seconds / statistics.median(_before(series, start))
        return replace(unchanged, ratio=ratio, reference="earlier runs", onset=_onset(samples, start))

    def against_baseline(is_changed: Sequence[bool]) -> Trend:
        start = max((index + 1 for index, changed in enumerate(is_changed) if not changed), default=0)
        return replace(unchanged, ratio=timing.ratio, reference="its baseline", onset=_onset(samples, start))

    if start := _step_up(series):
        return after_step(start)
    if timing.is_slower:
        return against_baseline([replace(timing, seconds=seconds).is_slower for seconds in series])
    if start := _step_up([1 / seconds for seconds in series]):
        return after_step(start)
    if 0 < timing.ratio <= _FASTER:
        return against_baseline([replace(timing, seconds=seconds).ratio <= _FASTER for seconds in series])
    return unchanged


def _step_up(series: Sequence[float]) -> int | None:
    """Return the index of a recent run from which on every value is well above the earlier ones."""
    starts = []
    for start in range(max(_ENOUGH_RUNS, len(series) - WINDOW), len(series)):
        before, after = _before(series, start), series[start:]
        # One or two high values may be noise, unless no earlier value was as high.
        is_clear = len(after) >= _ENOUGH_RUNS or min(after) > max(before)
        if is_clear and before[-1] < _STEP * statistics.median(before) <= min(after):
            starts.append(start)
    return max(starts, key=lambda start: series[start] / series[start - 1], default=None)


def _before(series: Sequence[float], start: int) -> Sequence[float]:
    return series[max(0, start - WINDOW) : start]


def _onset(samples: Sequence[Sample], start: int) -> Onset | None:
    if start >= len(samples):
        return None
    first = samples[start]
    return Onset(first.run, first.started, first.commit, len(samples) - start, is_exact=start > 0)
