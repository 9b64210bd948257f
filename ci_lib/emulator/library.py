"""The emulated CANN, as Python sees it in a process that has imported torch_npu."""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
from collections.abc import Callable

from ci_lib.emulator.gaps import NotEmulated

_TIMED_OUT = 507046
_MOST_STALLS = 1024
_queued: dict[int, Callable[[], object]] = {}
_tickets = itertools.count(1)


@functools.cache
def load() -> ctypes.CDLL:
    library = ctypes.CDLL("libascendcl.so")  # torch_npu has loaded it under this name
    library.emulator_wait.argtypes = (ctypes.c_void_p,)
    library.emulator_wait_unless_stalled.argtypes = (ctypes.c_void_p, ctypes.c_int)
    library.aclrtLaunchHostFunc.argtypes = (ctypes.c_void_p,) * 3
    library.aclGetRecentErrMsg.restype = ctypes.c_char_p
    return library


def current_stream() -> int:
    """Return CANN's handle of the current device's current stream."""
    native = sys.modules["torch_npu"]._C
    return int(native._npu_getCurrentRawStream(native._npu_getDevice()))


def begin_operator(patience: float | None = None) -> bool:
    """Wait until the current stream is idle, and say whether it is. This raises if the device has failed.

    With `patience`, it gives up once a single HCCL call has held the stream up for that many seconds.
    """
    if not _is_busy().value:
        return True
    if patience is None:
        code = load().emulator_wait(current_stream())
    else:
        code = load().emulator_wait_unless_stalled(current_stream(), round(patience * 1000))
    if code != _TIMED_OUT:
        _check(code)
    return not code


def queue_operator(run: Callable[[], object]) -> None:
    """Have the current stream's thread call `run` in its turn. An exception fails the device."""
    _queued[ticket := next(_tickets)] = run
    _check(load().aclrtLaunchHostFunc(current_stream(), _RUN_QUEUED, ticket))


def list_stalls() -> list[tuple[int, float, int, float]]:
    """Return each thread or HCCL call that cannot go on, followed by the running call that holds it up.

    A call is its thread's ident and its time of issue. A time of 0 stands for the thread itself.
    """
    if not _is_busy().value:
        return []
    rows = (ctypes.c_uint64 * 4 * _MOST_STALLS)()
    count = load().emulator_list_stalls(rows, _MOST_STALLS)
    return [(row[0], row[1] / 1e9, row[2], row[3] / 1e9) for row in rows[:count]]


def finish_queued_work() -> None:
    if _is_busy().value:
        load().aclrtSynchronizeDevice()


def _run_queued(ticket: int) -> None:
    try:
        _queued.pop(ticket)()
    except NotEmulated as gap:
        load().emulator_fail_device(str(gap).removeprefix("not emulated: ").encode(errors="replace"), True)
    except BaseException as error:
        load().emulator_fail_device(f"a queued operator has failed: {error}".encode(errors="replace"), False)


_RUN_QUEUED = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_run_queued)


@functools.cache
def _is_busy() -> ctypes.c_int:
    return ctypes.c_int.in_dll(load(), "emulator_is_busy")


def _check(code: int) -> None:
    if code:
        raise RuntimeError(f"{load().aclGetRecentErrMsg().decode(errors='replace')} (error code is {code})")
