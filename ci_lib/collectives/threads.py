"""Looks at the threads of this process, to tell those that may yet make a call from those that cannot."""

from __future__ import annotations

import sys
import threading
from _thread import allocate_lock, get_ident, start_new_thread
from collections.abc import Callable
from gc import disable, enable, isenabled
from io import FileIO
from os import getpid  # these by name, since tests patch the modules
from types import FrameType

from ci_lib.collectives.records import MAIN_THREAD, NOBODY, SAMPLE
from ci_lib.collectives.writer import LogWriter
from ci_lib.imports import kinds
from ci_lib.linux.clock import monotonic, process_time
from ci_lib.model.timers import SAMPLE_SECONDS

Position = tuple[int, int]  # a frame's id, and its instruction

_IDLE_CPU_SECONDS = 0.005  # from one sample to the next
_OWN_THREADS = (__name__, "ci_lib.worker.in_flight")
# Without a timeout, only another thread of the process can end these.
_LOCK_WAITS = (
    ("threading", "wait"),
    ("threading", "join"),
    ("threading", "_wait_for_tstate_lock"),
    ("concurrent.futures.thread", "_worker"),
)


# An emulated device knows which of its calls each blocked thread waits for, and sets this. See `Sample.stalls`.
list_stalls: Callable[[], list[tuple[int, float, int, float]]] = list
_plugin_threads: list[threading.Thread] = []


def note_plugin_threads() -> None:
    """The threads that run before any test is collected are those of pytest's plugins, and make no calls."""
    _plugin_threads[:] = set(threading.enumerate()) - {threading.main_thread()}


class Sampler:
    """Its thread writes a `Sample` whenever the log has been quiet for a moment."""

    def __init__(self, log: LogWriter, serves_calls: Callable[[], bool]) -> None:
        """`serves_calls` says whether other processes can run code in this one, as with RPC."""
        self._log, self._serves_calls = log, serves_calls
        self._main = threading.main_thread().ident
        self._positions: dict[int, Position] = {}
        self.native_callers: dict[int, Position] = {}  # where each thread last made a call from native code
        self.native_ids = {MAIN_THREAD: getpid()}  # and those of the threads that have used a device
        self._go_on, self._running = allocate_lock(), allocate_lock()
        self._go_on.acquire()
        self._running.acquire()
        start_new_thread(self._run, ())  # not through `threading`, whose list tests check for leaks

    def stop(self) -> None:
        self._go_on.release()
        self._running.acquire(timeout=1)

    def _run(self) -> None:
        position, cpu_seconds = self._log.position, process_time()
        while not self._go_on.acquire(timeout=SAMPLE_SECONDS):
            earlier, cpu_seconds = cpu_seconds, process_time()
            if position != self._log.position:
                self._positions = {}
            else:
                # No garbage is collected meanwhile. The program's finalizers do not belong on this thread,
                # and in some Pythons they would deadlock `_current_frames`.
                was_collecting = isenabled()
                disable()
                try:
                    self._sample(is_idle=cpu_seconds - earlier < _IDLE_CPU_SECONDS)
                finally:
                    if was_collecting:
                        enable()
            position = self._log.position
        self._running.release()

    def _sample(self, is_idle: bool) -> None:
        at, earlier, self._positions = monotonic(), self._positions, {}
        active, native, in_own_call = [NOBODY] if self._serves_calls() else [], [], []
        frames = sys._current_frames()
        del frames[get_ident()]  # or this frame would keep itself and all the others alive
        plugins = {thread.ident for thread in _plugin_threads if thread.is_alive()}
        for ident, frame in frames.items():
            if ident in plugins and not _runs_users_code(frame):
                continue
            thread = self._thread(ident)
            if thread != MAIN_THREAD and _function(_outermost(frame))[0] in _OWN_THREADS:
                continue
            position = self._positions[thread] = position_of(frame)
            if position != earlier.get(thread):
                active.append(thread)
            elif is_idle and _function(frame) in _LOCK_WAITS and frame.f_locals.get("timeout") in (None, -1):
                pass
            elif is_idle and position == self.native_callers.get(thread):
                in_own_call.append(thread)
            elif kinds.is_standard(frame.f_code.co_filename) or not self._may_wait_for_device(thread):
                active.append(thread)
            else:
                native.append(thread)
        stalls = tuple(
            (self._thread(own), own_at, self._thread(other), other_at)
            for own, own_at, other, other_at in list_stalls()
        )
        self._log.write((SAMPLE, at, tuple(active), tuple(native), tuple(in_own_call), stalls))

    def _thread(self, ident: int) -> int:
        return MAIN_THREAD if ident == self._main else ident

    def _may_wait_for_device(self, thread: int) -> bool:
        """`time.sleep` has no frame of its own, so only the kernel can tell it from such a wait."""
        if thread not in self.native_ids:
            return False
        try:
            with FileIO(f"/proc/self/task/{self.native_ids[thread]}/wchan") as file:
                place = file.read()
        except OSError:
            return True
        return b"nanosleep" not in place and b"select" not in place


def position_of(frame: FrameType) -> Position:
    return id(frame), frame.f_lasti


def _function(frame: FrameType) -> tuple[object, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name


def _runs_users_code(frame: FrameType | None) -> bool:
    while frame and not kinds.is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None


def _outermost(frame: FrameType) -> FrameType:
    while frame.f_back:
        frame = frame.f_back
    return frame
