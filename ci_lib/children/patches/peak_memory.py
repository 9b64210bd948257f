"""Writes to the ledger the peak memory of a rank that a test has started itself.

A rank is measured from when it joins its group. It reports when it exits, and whenever it sends something to the
process that started it: after that, the test may be over, or may end the rank. A rank that serves several tests, as
a pool's worker does, begins anew with the first thing that it receives in each.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import posix  # its functions are those of `os`, which tests patch
import sys
from typing import Any

from ci_lib.children import ledger
from ci_lib.children.entries import Measured
from ci_lib.linux import gang_env
from ci_lib.model.ipc.gang_files import turns_file
from ci_lib.model.results.memory import PeakMemory
from ci_lib.peak_memory import meter

_pid = _rank = _turn = 0
_is_on = _is_between_tasks = False
_reported: PeakMemory | None = None
_inherited: set[int] = set()  # the descriptors that it had when it joined


def begin(rank: int) -> None:
    global _pid, _rank, _turn, _is_on, _reported
    _rank = rank
    if _pid == posix.getpid():  # it has had a group before
        return
    if not _pid:  # a fork has the patches already
        _watch_exit()
        _watch_connections()
    _pid, _turn, _is_on, _reported = posix.getpid(), _present_turn(), True, None
    with contextlib.suppress(OSError):
        _inherited.update(map(int, posix.listdir("/proc/self/fd")))
    meter.begin(resets=False)


def finish() -> None:
    global _is_on
    if not _is_between_tasks:  # or else it was only told to exit, and has had no part in this test
        _report()
    _is_on = False


def _is_measuring() -> bool:
    return _is_on and _pid == posix.getpid()


def _present_turn() -> int:
    try:
        return posix.stat(turns_file(gang_env.gang())).st_size
    except OSError:
        return 0


def _report() -> None:
    global _reported
    if _is_measuring() and _turn == _present_turn() and (peak := meter.read(_rank)) != _reported:
        _reported = peak
        ledger.write(Measured(_pid, peak))


def _watch_exit() -> None:
    exit = os._exit

    @functools.wraps(exit)
    def report_and_exit(status: int) -> None:
        if not status:  # or else it may be fleeing from a thread that holds the allocator's lock
            with contextlib.suppress(Exception):
                finish()
        exit(status)

    report_and_exit.__module__ = "os"
    os._exit = report_and_exit  # type: ignore[assignment]
    atexit.register(finish)


def _watch_connections() -> None:
    connection: Any = getattr(sys.modules.get("multiprocessing.connection"), "Connection", None)
    if not (hasattr(connection, "_send_bytes") and hasattr(connection, "_recv_bytes")):
        return
    send, receive = connection._send_bytes, connection._recv_bytes

    @functools.wraps(send)
    def report_and_send(self: Any, *args: Any) -> Any:
        global _is_between_tasks
        if self._handle in _inherited:
            _is_between_tasks = False
            _report()
        return send(self, *args)

    @functools.wraps(receive)
    def receive_and_begin(self: Any, *args: Any) -> Any:
        global _turn, _reported, _is_between_tasks
        received = receive(self, *args)
        if self._handle in _inherited and _is_measuring() and (turn := _present_turn()) != _turn:
            _turn, _reported, _is_between_tasks = turn, None, True
            meter.begin()
        return received

    connection._send_bytes, connection._recv_bytes = report_and_send, receive_and_begin
