"""Turns the recording on and off in a test's processes. Without an order, it imports and does nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from ci_lib.linux import gang_env
from ci_lib.model.ipc.protocol import Message, Task
from ci_lib.model.training import Recording
from ci_lib.training import files

_last: list[Recording] = []  # while a test is recorded: its own order, or that of its latest launch


@contextlib.contextmanager
def of_test(order: Recording | None, task: Task, send: Callable[[Message], None]) -> Iterator[None]:
    """Record a test in a process of its gang."""
    rank = task.rank or 0
    with recorded(order, rank, task.world_size or int(task.env.get("WORLD_SIZE", 1))):
        yield
    for chunk in files.chunks(gang_env.gang(), rank) if order and rank != task.local_rank else ():
        send(chunk)


@contextlib.contextmanager
def recorded(order: Recording | None, rank: int, size: int) -> Iterator[None]:
    """Record the steps that this process makes within the block."""
    if order is None:
        yield
        return
    from ci_lib.training.probes.hooks import Hooks
    from ci_lib.training.traces import TraceWriter

    order = replace(order, folder=order.folder or files.folder_in(gang_env.gang()))
    _last[:] = [order]
    hooks = Hooks(TraceWriter(order.folder, order.launch, rank, size), order.perturbation)
    os.register_at_fork(after_in_child=hooks.remove)
    try:
        yield
    finally:
        hooks.remove()
        _last.clear()


def for_launch() -> Recording | None:
    """Return the order for the ranks that the test is about to launch, if it is being recorded."""
    _last[:] = [replace(order, launch=order.launch + 1) for order in _last]
    return _last[0] if _last else None
