"""The `stopwatch` fixture's value."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ci_lib.kit.rank_exchange import RankExchange
from ci_lib.linux import baselines, clock
from ci_lib.model.hardware import emulation
from ci_lib.model.ipc.gang_files import CELL_VARIABLE, RECORD_VARIABLE
from ci_lib.model.results.timings import as_property


def figure_of(rounds_by_rank: Iterable[Sequence[float]]) -> float:
    """A round lasts until its slowest rank is done. The median forgives a few disturbed rounds."""
    return float(statistics.median(map(max, zip(*rounds_by_rank))))


class Stopwatch:
    def __init__(self, item: pytest.Item, notes: RankExchange, device: torch.device, backend: str) -> None:
        self._item, self._notes, self._device = item, notes, device
        self._cell = os.environ.get(CELL_VARIABLE) or f"{backend}-{_name_of(device)}"
        named = os.environ.get(baselines.FILE_VARIABLE)
        self._file: Path = (
            item.config.invocation_params.dir / named if named else item.path.with_name("baselines.json")
        )
        self._expects_baselines = bool(named) or self._file.exists()
        self._is_emulated = emulation.VARIABLE in os.environ
        self._names: set[str] = set()

    def __call__(
        self,
        name: str,
        block: Callable[[], object],
        *,
        warmup: int = 5,
        rounds: int = 25,
        tolerance: float = 0.25,
    ) -> float:
        """Return the seconds that `block()` takes. Fail if they are over the baseline by more than `tolerance`."""
        __tracebackhide__ = True
        if warmup < 0 or rounds < 1 or not 0 <= tolerance < math.inf:
            raise ValueError("`rounds` must be 1 or more, and `warmup` and `tolerance` 0 or more.")
        if not isinstance(name, str) or not name or name in self._names:
            raise ValueError(f"Give each figure of a test a name of its own, not {name!r}.")
        self._names.add(name)
        is_recording = baselines.is_recording(os.environ.get(RECORD_VARIABLE, ""))
        key = baselines.Key(self._cell, self._test(), name, baselines.this_processor())

        # Rank 0's reading counts, so that the ranks agree while another job rewrites the file.
        call = f"stopwatch({name!r}, warmup={warmup}, rounds={rounds})"
        reading = baselines.look_up(self._file, key), self._expects_baselines
        baseline, is_expected = self._notes.exchange(call, reading)[0]
        # Recording would add to the figures. Under plain pytest there is none.
        recording = sys.modules.get("ci_lib.collectives.patch")
        with recording.paused() if recording else contextlib.nullcontext():
            times = [self._time(block) for _ in range(warmup + rounds)][warmup:]
        seconds = figure_of(self._notes.exchange(call, times).values())
        if self._is_emulated:  # the time says nothing about real chips, so it is neither compared nor kept
            return seconds
        self._item.user_properties.append(as_property(name, seconds, baseline))

        if is_recording:
            if self._notes.rank == 0:
                baselines.record(self._file, key, seconds)
                baselines.log_for_caller(self._file, key, seconds)
        elif baseline is None:
            text = (
                f"No baseline for {name} in cell {key.cell} on {key.processor}. "
                f"{RECORD_VARIABLE}=1 records one in {self._file}."
            )
            if is_expected:  # a new version or runner must not end the comparison unseen
                raise AssertionError(text)
            warnings.warn(text, stacklevel=2)
        elif seconds > baseline * (1 + tolerance):
            raise AssertionError(
                f"{name} took {seconds * 1000:.4g} ms, {seconds / baseline:.2f} times its baseline of "
                f"{baseline * 1000:.4g} ms in cell {key.cell}; the limit is {1 + tolerance:g} times.\n"
                f"If that is meant, run with {RECORD_VARIABLE}=1 to update {self._file}."
            )
        return seconds

    def _test(self) -> str:
        """Its path starts at the baseline file, since pytest's rootdir depends on how it was called."""
        path = os.path.relpath(self._item.path.resolve(), self._file.parent.resolve())
        return f"{path}::{self._item.nodeid.partition('::')[2]} (world size {self._notes.size})"

    def _time(self, block: Callable[[], object]) -> float:
        if self._notes.size > 1:
            dist.barrier()
        self._synchronize()
        start = clock.monotonic()
        block()
        self._synchronize()
        return clock.monotonic() - start

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            getattr(torch, self._device.type).synchronize()


def _name_of(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else str(getattr(torch, device.type).get_device_name(device.index))
