"""The runner's process. It reads a `JobSpec` from standard input and writes events to standard output.

It stops when its input ends, so it cannot outlive whoever started it, even across a container's wall.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys

from ci_lib.linux import processes
from ci_lib.model.errors import CiLibError, Exit
from ci_lib.model.events import EVENTS, Event, Fault
from ci_lib.model.suite import SPECS, JobSpec
from ci_lib.model.text import signal_name
from ci_lib.runner.run_job import run_job


def main() -> None:
    spec = SPECS.decode(sys.stdin.buffer.readline())
    os.chdir(spec.root)
    processes.adopt_orphans()
    asyncio.run(_run(spec))


def _emit(event: Event) -> None:
    line = memoryview(EVENTS.encode(event))
    with contextlib.suppress(BrokenPipeError):
        while line:
            line = line[os.write(1, line) :]


async def _run(spec: JobSpec) -> None:
    loop, job = asyncio.get_running_loop(), asyncio.ensure_future(run_job(spec, _emit))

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
        _emit(Fault(str(error), error.exit_code))
    except OSError as error:
        _emit(Fault(f"the runner could not go on: {error}", Exit.INFRASTRUCTURE))
