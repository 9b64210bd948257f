"""How much memory the ranks of a test needed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Optional


@dataclass(frozen=True)
class PeakMemory:
    """The most bytes that a rank held during a test, beyond those that it began with. It is stored in journals."""

    rank: int
    host: Optional[int] = None  # None: the kernel does not tell
    device: Optional[int] = None  # None: it has opened no device


def by_rank(peaks: Iterable[PeakMemory]) -> tuple[PeakMemory, ...]:
    """A test may start its ranks several times. Each rank then has its highest figures."""
    highest: dict[int, PeakMemory] = {}
    for peak in peaks:
        known = highest.get(peak.rank, peak)
        highest[peak.rank] = PeakMemory(
            peak.rank, _max(known.host, peak.host), _max(known.device, peak.device)
        )
    return tuple(highest[rank] for rank in sorted(highest))


def as_properties(peaks: Iterable[PeakMemory]) -> Iterator[tuple[str, str]]:
    for peak in peaks:
        for place, size in (("host", peak.host), ("device", peak.device)):
            if size is not None:
                yield f"peak_{place}_bytes (rank {peak.rank})", str(size)


def _max(*sizes: int | None) -> int | None:
    return max((size for size in sizes if size is not None), default=None)
