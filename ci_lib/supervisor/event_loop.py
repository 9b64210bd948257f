"""Runs the job until it ends or is stopped, and writes its events to standard output."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Awaitable, Callable

from ci_lib.linux import liveness
from ci_lib.model.errors import CiLibError
from ci_lib.model.events import EVENTS, Event, Fault, Note, fault_of
from ci_lib.model.text import signal_name

RunJob = Callable[[Callable[[Event], None]], Awaitable[None]]

_unwritten = bytearray()
_warnings: set[str] = set()


def run(run_job: RunJob) -> None:
    try:
        asyncio.run(_run(run_job))
    finally:
        _write()


def _emit(event: Event) -> None:
    """The events of one turn of the loop are written together. A warning is written only once."""
    if isinstance(event, Note) and event.warning:
        if event.text in _warnings:
            return
        _warnings.add(event.text)
    if not _unwritten:
        asyncio.get_running_loop().call_soon(_write)
    _unwritten.extend(EVENTS.encode(event))


def _write() -> None:
    with liveness.writing, contextlib.suppress(BrokenPipeError):
        while _unwritten:
            del _unwritten[: os.write(1, _unwritten)]
    _unwritten.clear()


async def _run(run_job: RunJob) -> None:
    loop, job = asyncio.get_running_loop(), asyncio.ensure_future(run_job(_emit))

    def stop(number: int | None = None) -> None:
        # Only once: a second cancellation would cut the clean-up short.
        if loop.remove_reader(0):
            if number:
                _emit(Fault(f"stopped by {signal_name(number)}", 128 + number))
            job.cancel()

    loop.add_reader(0, stop)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop, number)
    try:
        await job
    except asyncio.CancelledError:
        return
    except CiLibError as error:
        _emit(fault_of(error))
