"""Keeps a child alive until the tensors that it queued have been fetched.

A queued tensor is only a promise: the receiver asks the sender for its memory, and fails if the
sender has exited by then.
"""

from __future__ import annotations

import sys
import threading

from ci_lib.linux.clock import monotonic, sleep

_LIMIT_SECONDS = 10.0


def until_tensors_are_fetched() -> None:
    from multiprocessing.util import Finalize

    # After queues are closed (priority 10), and before the sharer's socket is removed (0).
    Finalize(None, _wait, exitpriority=1)


def _wait() -> None:
    deadline = monotonic() + _LIMIT_SECONDS
    for thread in threading.enumerate():
        if thread.name == "QueueFeederThread":  # it makes the promises, as it pickles
            thread.join(1.0)
    module = sys.modules.get("multiprocessing.resource_sharer")
    if module is None or module._resource_sharer._address is None:
        return
    while module._resource_sharer._cache and monotonic() < deadline:
        sleep(0.005)
    module.stop(timeout=1.0)  # lets the last transfer end
