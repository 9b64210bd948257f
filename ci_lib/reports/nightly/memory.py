"""Find the tests whose ranks need more memory than before, and since when."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ci_lib.model.results.memory import PeakMemory
from ci_lib.model.text import counted
from ci_lib.reports.nightly.onsets import WINDOW, Onset

_PLACES = ("host", "device")
_MIB = 1 << 20
# A peak has grown if it is this much above all earlier ones. On the host, the C library's allocator and the
# timing of threads move a peak by some MiB from run to run.
_STEP, _LEAST_MIB = 1.25, 32
_ENOUGH_RUNS = 3

Figures = dict[tuple[int, str], int]  # MiB, by rank and place


@dataclass(frozen=True)
class Run:
    """A test has passed in this run, with these peaks."""

    run: str
    started: float
    commit: str
    figures: Figures


@dataclass(frozen=True)
class Growth:
    """The peaks in one place have grown. The figures are those of the rank on which they grew most."""

    place: str
    rank: int
    now: int
    before: float  # the median
    other_ranks: int
    onset: Onset

    @property
    def increase(self) -> float:
        return self.now - self.before

    def __str__(self) -> str:
        others = f", and it grew on {counted(self.other_ranks, 'other rank')} too" if self.other_ranks else ""
        return (
            f"the peak of rank {self.rank} on the {self.place} is {self.now:,} MiB, "
            f"against {self.before:,.0f} MiB before{others}"
        )


def encode(peaks: Iterable[PeakMemory]) -> str:
    """Return RANK:HOST:DEVICE for each rank, in MiB. The history stores this text, and seldom has to read it."""

    def field(size: int | None) -> str:
        return "" if size is None else str((size + _MIB // 2) // _MIB)

    return " ".join(f"{peak.rank}:{field(peak.host)}:{field(peak.device)}" for peak in peaks)


def decode(text: str) -> Figures:
    """What is no figure is left out."""
    records = (word.split(":") for word in text.split())
    return {
        (int(rank), place): int(size)
        for rank, *sizes in records
        for place, size in zip(_PLACES, sizes)
        if rank.isdecimal() and size.isdecimal() and len(rank + size) < 20
    }


def may_have_grown(figures: Figures) -> bool:
    return max(figures.values(), default=0) >= _LEAST_MIB


def growth_of(runs: Sequence[Run]) -> Iterator[Growth]:
    """`runs` end with the present one. Those with other ranks are left out, since they shared the work otherwise."""
    present = runs[-1].figures
    ranks = {rank for rank, _ in present}
    runs = [run for run in runs if {rank for rank, _ in run.figures} == ranks]
    for place in _PLACES:
        found = []
        for key in (key for key in present if key[1] == place):
            known = [run for run in runs if key in run.figures]
            series = [run.figures[key] for run in known]
            if (start := _step_up(series)) is not None:
                first, before = known[start], statistics.median(_before(series, start))
                onset = Onset(first.run, first.started, first.commit, len(series) - start, is_exact=True)
                found.append((key[0], before, onset))
        if found:
            rank, before, onset = max(found, key=lambda one: present[one[0], place] - one[1])
            yield Growth(place, rank, present[rank, place], before, len(found) - 1, onset)


def _step_up(series: Sequence[int]) -> int | None:
    """Return the index of the latest recent run from which on every value is well above all earlier ones."""
    for start in reversed(range(max(_ENOUGH_RUNS, len(series) - WINDOW), len(series))):
        highest = max(_before(series, start))
        if min(series[start:]) >= max(_STEP * highest, highest + _LEAST_MIB):
            return start
    return None


def _before(series: Sequence[int], start: int) -> Sequence[int]:
    return series[max(0, start - WINDOW) : start]
