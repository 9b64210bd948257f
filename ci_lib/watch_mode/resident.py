"""The supervisor's process under `--watch`. It reads one `JobSpec` after another, and forks a supervisor for each.

A round's events end with `JobFinished`. The process ends with its input, or in place of a round if a library has
changed. The host then starts a new one.
"""

from __future__ import annotations

import functools
import importlib
import os
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from ci_lib.linux import liveness, processes
from ci_lib.model.ipc.gang_files import INPUTS_VARIABLE
from ci_lib.model.job_spec import SPECS, JobSpec
from ci_lib.model.text import ending
from ci_lib.selection import log
from ci_lib.supervisor import main as supervisor
from ci_lib.supervisor.forking import root
from ci_lib.supervisor.forking.root import Root
from ci_lib.watch_mode import messages
from ci_lib.watch_mode.messages import Check


def main() -> None:
    spec = SPECS.decode(sys.stdin.buffer.readline())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with supervisor.faults_reported():
        supervisor.enter(spec)
        with root.started(spec, "ci_lib.watch_mode.library_parent") as started:
            _serve(spec, started)


def _serve(spec: JobSpec, started: Root) -> None:
    # These come late, so that the library parent imports meanwhile.
    from ci_lib.model.events import EVENTS, JobFinished, Note
    from ci_lib.watch_mode import rounds

    rounds.prepare()
    if spec.suite.records_passes:
        importlib.import_module("ci_lib.selection.selector")
    connection = socket.socket(fileno=started.channel)
    while True:
        with liveness.writing:  # a sign of life from here would cut into the round's events
            _in_fork(functools.partial(rounds.run_round, spec, started, connection))
            os.write(1, EVENTS.encode(JobFinished(0.0)))
            line = sys.stdin.buffer.readline()
        if not line:
            return
        changed = messages.ask(connection, Check())
        if changed:
            supervisor.emit(Note(f"{changed} has changed, so the libraries are imported again"))
        if changed != "":
            return
        spec = SPECS.decode(line)
        if inputs := started.env.get(INPUTS_VARIABLE):
            os.utime(log.start_file(inputs))


def _in_fork(body: Callable[[], None]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # our one other thread is waiting for the lock
        pid = os.fork()
    if pid == 0:
        _run_then_exit(body)
    while (ended := os.wait())[0] != pid:  # it adopts the library parent's predecessors
        pass
    if code := os.waitstatus_to_exitcode(ended[1]):
        sys.exit(f"ci-lib's supervisor of this round {'was ' if code < 0 else ''}{ending(code)}")


def _run_then_exit(body: Callable[[], None]) -> NoReturn:
    try:
        processes.die_with_parent()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        liveness.writing.release()
        with supervisor.faults_reported():
            liveness.start_beating()
            body()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)
