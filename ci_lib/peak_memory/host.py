"""A test's peak on the host: the resident memory that it has added, without mapped files and without imports.

Those two are what tells a warm process from a cold one. A fork has yet to touch the pages of torch's code, and it
has done imports that a new interpreter does only when the test needs them.
"""

from __future__ import annotations

import contextlib
import importlib
import posix  # its functions are those of `os`, which tests patch
import sys
from _thread import get_ident
from typing import Any, NamedTuple

_RESET_PEAK = b"5"  # see proc_pid_clear_refs(5)


class _Reading(NamedTuple):
    now: int
    peak: int


_floor: int | None = None  # the bytes that are not the test's
_peak = 0  # above the floor, until the last import began
_thread = 0  # whose next import is an outermost one
_is_watching_imports = False


def begin(resets: bool) -> None:
    global _floor, _peak, _thread
    reading = _read() if not resets or _reset() else None
    _floor, _peak, _thread = reading.now if reading else None, 0, get_ident()
    if reading and not _is_watching_imports:
        _watch_imports()


def peak() -> int | None:
    reading = _read()
    return None if reading is None or _floor is None else max(_peak, reading.peak - _floor)


def _read() -> _Reading | None:
    """The kernel's peak includes the pages of files, which are seldom given back. So the present ones are taken off."""
    try:
        file = posix.open("/proc/self/status", posix.O_RDONLY | posix.O_CLOEXEC)
        try:
            status = posix.read(file, 1 << 20)
        finally:
            posix.close(file)
        highest, resident, of_files = (
            1024 * int(status.partition(name)[2].split(None, 1)[0])
            for name in (b"\nVmHWM:", b"\nVmRSS:", b"\nRssFile:")
        )
    except (OSError, IndexError, ValueError):
        return None
    return _Reading(resident - of_files, highest - of_files)


def _reset() -> bool:
    with contextlib.suppress(OSError):
        file = posix.open("/proc/self/clear_refs", posix.O_WRONLY | posix.O_CLOEXEC)
        try:
            return bool(posix.write(file, _RESET_PEAK))
        finally:
            posix.close(file)
    return False


def _watch_imports() -> None:
    global _is_watching_imports
    _is_watching_imports = True
    bootstrap: Any = importlib._bootstrap
    find_and_load = bootstrap._find_and_load

    def find_and_load_apart(name: str, import_: object) -> object:
        global _floor, _peak, _thread
        if name in sys.modules or get_ident() != _thread or (before := _read()) is None:
            return find_and_load(name, import_)
        _thread = 0
        try:
            return find_and_load(name, import_)
        finally:
            _thread = get_ident()
            if _floor is not None and (after := _read()):
                _peak = max(_peak, before.peak - _floor)
                _floor += max(0, after.now - before.now)

    # Tracebacks, a warning's `stacklevel` and `torch.compile` pass over the frames of importlib.
    code = find_and_load_apart.__code__
    find_and_load_apart.__code__ = code.replace(co_filename="<frozen importlib._bootstrap>")
    bootstrap._find_and_load = find_and_load_apart
