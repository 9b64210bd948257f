"""The supervisor's process. It reads a `JobSpec` from standard input and writes events to standard output.

It stops when its input ends, so it cannot outlive whoever started it, even across a container's wall.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ci_lib.linux import liveness, processes
from ci_lib.model.errors import CiLibError, Exit, explain
from ci_lib.model.job_spec import SPECS, JobSpec
from ci_lib.supervisor import environment
from ci_lib.supervisor.forking import root

if TYPE_CHECKING:
    from ci_lib.model.events import Event


def main(module: str = "ci_lib.supervisor.run_job") -> None:
    """`module` has the coroutine `run_job`. It is imported late, so that the root can import meanwhile."""
    spec = SPECS.decode(sys.stdin.buffer.readline())
    with faults_reported():
        enter(spec)
        with root.started(spec) as started:
            run_job = importlib.import_module(module).run_job
            importlib.import_module("ci_lib.supervisor.event_loop").run(
                functools.partial(run_job, spec, started)
            )


def enter(spec: JobSpec) -> None:
    """Give this process the job's folder and variables, before it starts any other."""
    os.chdir(spec.root)
    os.environ.update(environment.resolved(environment.stated(spec)))
    processes.adopt_orphans()
    liveness.start_beating()
    if spec.suite.emulate:
        importlib.import_module("ci_lib.supervisor.emulation").enter(spec, emit)


@contextlib.contextmanager
def faults_reported() -> Iterator[None]:
    try:
        yield
    except (CiLibError, OSError) as error:
        from ci_lib.model.events import Fault, fault_of

        if isinstance(error, CiLibError):
            emit(fault_of(error))
        else:
            emit(Fault(f"ci-lib could not go on: {explain(error)}", Exit.INFRASTRUCTURE))


def emit(event: Event) -> None:
    """Write an event while no event loop is running."""
    from ci_lib.model.events import EVENTS

    with liveness.writing:
        os.write(1, EVENTS.encode(event))
