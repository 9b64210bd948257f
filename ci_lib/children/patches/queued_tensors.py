"""Keeps a child alive until the tensors that it queued have been fetched.

A queued tensor is only a promise: the receiver asks the sender for its memory, and fails if the sender has exited by
then. A parent that waits for the child to exit has shown that it will not ask first, so that ends the hold.
"""

from __future__ import annotations

import contextlib
import os
import posix  # its functions are those of `os`, which tests patch
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from ci_lib.linux import gang_env
from ci_lib.linux.clock import monotonic, sleep
from ci_lib.model.ipc.gang_files import awaited_file

_LIMIT_SECONDS = 10.0
_NOTICED_SECONDS = 1.0  # a longer hold that was in vain is reported
_POLL_SECONDS = 0.005
_QUIET_SECONDS = 0.05  # since the last fetch; a parent may wait in one thread and fetch in another


def until_tensors_are_fetched() -> None:
    from multiprocessing.util import Finalize

    # After queues are closed (priority 10), and before the sharer's socket is removed (0).
    Finalize(None, _wait, exitpriority=1)


@contextlib.contextmanager
def awaiting(pids: Sequence[int], timeout: float | None = None) -> Iterator[None]:
    """Tell these children that their parent is waiting for them to exit. A short wait is a look between fetches."""
    marks = []
    for pid in pids if timeout is None or timeout >= _NOTICED_SECONDS else ():
        with contextlib.suppress(OSError):
            posix.symlink(".", mark := awaited_file(gang_env.gang(), pid))
            marks.append(mark)
    try:
        yield
    finally:
        for mark in marks:
            with contextlib.suppress(OSError):
                posix.unlink(mark)


def _wait() -> None:
    started = fetched_at = monotonic()
    promises, mark = _promises(), awaited_file(gang_env.gang(), posix.getpid())
    while (_is_feeding(started) or _promises()) and monotonic() - started < _LIMIT_SECONDS:
        if promises != (promises := _promises()):
            fetched_at = monotonic()
        if monotonic() - fetched_at > _QUIET_SECONDS and posix.access(mark, os.F_OK):
            break
        sleep(_POLL_SECONDS)
    if _promises() and monotonic() - started > _NOTICED_SECONDS:
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0] or "a test"
        text = (
            f"a child of {test} was kept alive for seconds, since nobody fetched the tensors that it had queued. "
            "To let it go at once, fetch them, or call its `join`."
        )
        gang_env.complain(text, is_vital=False)
    if (sharer := _sharer()) and sharer._address is not None:
        sharer.stop(timeout=1.0)  # lets the last transfer end


def _is_feeding(started: float) -> bool:
    """A queue's thread makes the promises, as it pickles. One that takes long is stuck on a full pipe."""
    feeders = [thread for thread in threading.enumerate() if thread.name == "QueueFeederThread"]
    for feeder in feeders:
        feeder.join(_POLL_SECONDS)
    return any(feeder.is_alive() for feeder in feeders) and monotonic() - started < _NOTICED_SECONDS


def _promises() -> int:
    return len(getattr(_sharer(), "_cache", ()))


def _sharer() -> Any:
    """A queue's thread may be in the middle of importing its module."""
    return getattr(sys.modules.get("multiprocessing.resource_sharer"), "_resource_sharer", None)
