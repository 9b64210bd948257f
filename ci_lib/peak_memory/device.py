"""A test's peak on its devices: the bytes of the tensors that it has added, as torch's allocator counts them.

The allocator has one set of peaks, which both we and the test may reset. So each side keeps what the other has
wiped out, and the test reads the same figures as it would without us.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

Stats = dict[str, Any]  # nested, as in `torch.cuda.memory_stats_as_nested_dict`


class Counters:
    """The counters of one type of device. `native` is the module that has its functions, such as `torch._C`."""

    def __init__(self, native: Any, device_type: str) -> None:
        self._names = f"_{device_type}_memoryStats", f"_{device_type}_resetPeakMemoryStats"
        self._stats, self._reset = (getattr(native, name) for name in self._names)
        self._floors: dict[int, int] = {}  # these three are by device
        self._wiped_by_test: dict[int, int] = {}
        self._wiped_by_us: dict[int, Stats] = {}
        self.watch(native, *self._names)

    def watch(self, native: Any, stats_name: str, reset_name: str) -> None:
        stats, reset = getattr(native, stats_name), getattr(native, reset_name)

        def stats_as_without_us(device: int) -> Stats:
            return _with_higher_peaks(stats(device), self._wiped_by_us.get(device, {}))

        def note_and_reset(device: int) -> Any:
            with contextlib.suppress(Exception):  # the real call says what is wrong
                self._wiped_by_test[device] = self._peak_on(device)
                self._wiped_by_us.pop(device, None)
            return reset(device)

        setattr(native, stats_name, stats_as_without_us)
        setattr(native, reset_name, note_and_reset)

    def begin(self, devices: range) -> None:
        self._floors, self._wiped_by_test = {}, {}
        for device in devices:
            stats = self._stats(device)
            allocated = stats["allocated_bytes"]["all"]
            self._floors[device] = allocated["current"]
            if allocated["peak"] > allocated["current"]:
                self._wiped_by_us[device] = _with_higher_peaks(stats, self._wiped_by_us.get(device, {}))
                self._reset(device)

    def peak(self, devices: range) -> int:
        return sum(self._peak_on(device) - self._floors.get(device, 0) for device in devices)

    def _peak_on(self, device: int) -> int:
        return max(
            int(self._stats(device)["allocated_bytes"]["all"]["peak"]), self._wiped_by_test.get(device, 0)
        )


def _with_higher_peaks(stats: Stats, earlier: Stats) -> Stats:
    for name, value in earlier.items():
        if isinstance(value, dict) and name in stats:
            _with_higher_peaks(stats[name], value)
        elif name == "peak" and name in stats:
            stats[name] = max(stats[name], value)
    return stats


_counters: Counters | None = None
_devices: Callable[[], range] = lambda: range(0)  # noqa: E731


def begin(resets: bool) -> None:
    with contextlib.suppress(Exception):  # another allocator may keep no figures, and tests mock anything
        if _counters is None:
            _find_counters()
        if _counters:
            _counters.begin(_devices() if resets else range(0))


def peak() -> int | None:
    with contextlib.suppress(Exception):
        if _counters is None:  # the test has imported the plugin
            _find_counters()
        if _counters and (devices := _devices()):
            return _counters.peak(devices)
    return None


def _find_counters() -> None:
    global _counters, _devices
    torch = sys.modules["torch"]
    for device_type in (torch._C._get_privateuse1_backend_name(), "cuda"):
        native = getattr(sys.modules.get(f"torch_{device_type}", torch), "_C", None)
        if hasattr(native, f"_{device_type}_memoryStats"):
            break
    else:
        return
    module = getattr(torch, device_type)
    _counters = Counters(native, device_type)
    _devices = lambda: range(module.device_count() if module.is_initialized() else 0)  # noqa: E731
    if hasattr(torch._C, "_accelerator_resetPeakStats"):  # another way to the same counters, from torch 2.9
        _counters.watch(torch._C, "_accelerator_getDeviceStats", "_accelerator_resetPeakStats")
