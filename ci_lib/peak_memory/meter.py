"""Measures this process, for one test at a time."""

from __future__ import annotations

from ci_lib.model.results.memory import PeakMemory
from ci_lib.peak_memory import device, host


def begin(resets: bool = True) -> None:
    """Without `resets`, the peaks that the process has had so far count too, and no counter is touched."""
    host.begin(resets)
    device.begin(resets)


def read(rank: int) -> PeakMemory:
    return PeakMemory(rank, host.peak(), device.peak())
