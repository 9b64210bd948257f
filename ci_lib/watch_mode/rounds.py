"""A round's supervisor. It runs the job as any other does, but gets its root from the library parent."""

from __future__ import annotations

import functools
import os
import socket
from dataclasses import replace

from ci_lib.imports import patch_table
from ci_lib.model.events import EVENTS
from ci_lib.model.import_log import ENTRIES, LEARNED, Import
from ci_lib.model.ipc.protocol import MESSAGES
from ci_lib.model.job_spec import JobSpec
from ci_lib.supervisor import event_loop, machine
from ci_lib.supervisor.forking.root import Root
from ci_lib.supervisor.gangs.surroundings import cache_env
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.launcher import LocalLauncher
from ci_lib.supervisor.run_job import Emit, run_described
from ci_lib.watch_mode import messages
from ci_lib.watch_mode.messages import BeginRound, EndRound


def prepare() -> None:
    """Do once, in the resident, what each round's supervisor would otherwise do first."""
    patch_table.check([dependency for dependency in patch_table.TABLE if dependency.is_standard])
    for codec in (EVENTS, MESSAGES, ENTRIES, LEARNED):
        codec.prepare()


def run_round(spec: JobSpec, started: Root, library_parent: socket.socket) -> None:
    event_loop.run(functools.partial(_run_job, spec, started, library_parent))


async def _run_job(spec: JobSpec, started: Root, library_parent: socket.socket, emit: Emit) -> None:
    job = machine.describe(spec, started.scratch, emit)
    imports = _expected_imports(job)
    ours, theirs = socket.socketpair()
    with theirs:
        messages.ask(library_parent, BeginRound(imports), [theirs.fileno()])
    root = replace(started, channel=os.dup(ours.fileno()), modules=tuple(item.module for item in imports))
    try:
        await run_described(job, LocalLauncher(root), emit)
    finally:
        ours.shutdown(socket.SHUT_RDWR)  # the library parent may still be waiting for the root's task
        messages.ask(library_parent, EndRound(_expected_imports(job)))


def _expected_imports(job: Job) -> tuple[Import, ...]:
    """Beyond its backend, a job with devices imports only under a lease, which the library parent never has."""
    if job.machine.devices or job.why_cold:
        return ()
    env = cache_env(job, str(job.scratch))
    return tuple(Import(module, env) for module in job.import_history.for_all(job.suite.tests or ["."]))
