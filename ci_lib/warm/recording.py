"""This runs a program's first imports in a process of our own, which then becomes a snapshot.

The process ends before it does anything that shows outside it. So it is as if it had never run, and each
child that is forked from a snapshot goes on from there, in the middle of an import if need be.
"""

from __future__ import annotations

import contextlib
import gc
import os
import posix
import signal
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import NoReturn

from ci_lib.imports import kinds
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.gang_files import LEASE_VARIABLE
from ci_lib.warm import fork_safety, generators, hidden, imports, preloading, program, variables, watching
from ci_lib.warm.inputs import Inputs
from ci_lib.warm.messages import Message, Refused, SafePoint, Snapshot, Stopped
from ci_lib.warm.program import ProgramRequest

_SECONDS = 0.05  # of imports that are worth a snapshot, and from one safe point to the next


class Recording(imports.Observer):
    def __init__(
        self, request: ProgramRequest, report: Callable[[Message], None], serve: Callable[[Recording], bool]
    ) -> None:
        """`serve` returns in each fork of the snapshot, and says whether that is to record further."""
        self._request, self._report, self._serve = request, report, serve
        self._capture_streams()
        self._output: list[bytes] = []
        self._names: list[str] = []  # of the modules that are being imported
        self._steps = 0  # that have been begun, after the first
        self._obstacle = ""  # to a snapshot, at the last look
        self._watching = contextlib.ExitStack()
        self._is_on = True
        self.postponed: list[Callable[[], None]] = []  # to each child of a snapshot
        self._inputs = Inputs(request.env, request.command.arguments, self._stop_import)

    def start(self) -> None:
        request, stack = self._request, self._watching
        stack.enter_context(generators.watched())
        stack.enter_context(watching.replaced(imports, "observer", self))
        stack.enter_context(watching.replaced(hidden, "on_conflict", self._refuse))
        for name in ("name", "authkey"):
            stack.enter_context(
                watching.replaced(BaseProcess, name, self._noting(name, getattr(BaseProcess, name)))
            )
        if request.command.kind == "script":
            self._inputs.note_source(os.path.join(request.folder, request.command.target))
        self._begin_checks()
        stack.enter_context(self._inputs.recording(hides_arguments=not request.spawn))

    def end_step(self) -> None:
        if self._is_on and self._has_passed(self._began) and self._is_safe():
            self._become_snapshot(is_last=False)
        self._steps += 1

    def finish(self) -> None:
        """Call this after the first imports. It returns only in a child."""
        if not self._request.spawn:
            self.end_step()
        self.stop(self._obstacle)

    def stop(self, why: str) -> None:
        """It returns only in a child."""
        if self._is_on:
            self._end(Stopped(why))

    def _stop_import(self, what: str) -> NoReturn:
        self._end(Stopped(f"the import of {watching.importing()} {what}"))

    def _refuse(self, conflict: str) -> NoReturn:
        self._end(Refused(conflict, is_final=True))

    def _end(self, message: Message) -> NoReturn:
        try:
            with self._inputs.switched(False):
                self._report(message)
        finally:
            posix._exit(1)

    # The import system's side

    def begin(self, name: str, is_preloaded: bool) -> None:
        if self._is_on and kinds.is_base(name) and not any(map(kinds.is_base, self._names)):
            self._stop_if_drawn()
        self._names.append(name)

    def end(self, name: str) -> None:
        self._names.pop()
        if not self._is_on or any(map(kinds.is_base, self._names)):
            return
        if kinds.is_base(name):  # the base may draw, since each fork seeds it anew
            generators.forget_draws()
            self._draws = generators.global_states()
        if sys.exc_info()[1] is not None:
            return
        if name == self._request.until and self._is_safe():
            self._become_snapshot(is_last=True)
        elif self._has_passed(self._looked) and self._is_safe():
            with self._inputs.paused():
                self._report(SafePoint(name))

    def _noting(self, name: str, attribute: property) -> property:
        def get(process: BaseProcess) -> object:
            self._inputs.stop_if_unknown(f"reads the process's {name}")
            return attribute.__get__(process)

        return property(get, attribute.fset)

    # Checks

    def _begin_checks(self) -> None:
        self._traits, self._resources = _traits(), fork_safety.Resources()
        self._draws = generators.global_states()
        self._waited = _seconds_waited_for_a_core()
        self._began = self._looked = monotonic() - self._waited
        generators.forget_draws()

    def _has_passed(self, moment: float) -> bool:
        """Waits for a core do not count, or a busy machine would get more snapshots and be busier."""
        if monotonic() - self._waited - moment >= _SECONDS:
            with self._inputs.paused():
                self._waited = _seconds_waited_for_a_core()
        return monotonic() - self._waited - moment >= _SECONDS

    def _stop_if_drawn(self) -> None:
        states = generators.global_states()
        if generators.has_drawn() or any(states[name] != state for name, state in self._draws.items()):
            self._end(Stopped("an import draws random numbers, or sets a seed"))

    def _is_safe(self) -> bool:
        """Say whether a fork would lack nothing now. If that can never be so again, stop."""
        with self._inputs.paused():
            self._stop_if_drawn()
            if hazard := fork_safety.device_hazard():
                self.stop(f"an import has {hazard}")
            if _traits() != self._traits or os.lseek(0, 0, os.SEEK_CUR):
                self.stop("an import uses standard input, or changes a stream, a timer or its process group")
            if self._resources.new_descriptors():
                self._obstacle = "an import leaves a file or socket open"
            else:
                self._obstacle = "an import starts threads" if self._resources.has_new_threads() else ""
            self._draws = generators.global_states()  # that look may have forked
        self._looked = monotonic() - self._waited
        return not self._obstacle

    # Snapshots

    def _capture_streams(self) -> None:
        files = [preloading.nameless_file() for _ in range(2 if self._request.has_one_output else 3)]
        os.pwrite(files[0], b"\n", 0)  # so that a read moves the position
        for fd in range(3):
            os.dup2(files[min(fd, len(files) - 1)], fd)
        for fd in files:
            os.close(fd)

    def _become_snapshot(self, is_last: bool) -> None:
        with self._inputs.paused():
            sys.stdout.flush()
            sys.stderr.flush()
            outputs = (1,) if self._request.has_one_output else (1, 2)
            self._output = [os.pread(fd, os.fstat(fd).st_size, 0) for fd in outputs]
            self._inputs.has_read_arguments |= "argv" in vars(sys) and not self._request.spawn
            self._inputs.note_libraries()
            self._report(Snapshot(self._request.key_of_steps(self._steps), is_last))
        with self._inputs.switched(False):
            gc.freeze()
            self._is_on = False
            self._is_on = self._serve(self)
        if not self._is_on:
            self._watching.close()
            return
        with self._inputs.paused():
            self._capture_streams()
            self.take_over()
            self._begin_checks()

    def difference(self, request: ProgramRequest) -> str:
        for name in (LEASE_VARIABLE, request.env.get(LEASE_VARIABLE, "").partition("=")[0]):
            if request.env.get(name) != self._request.env.get(name):
                return f"{name} was changed"
        return self._inputs.difference(request.env, request.command.arguments)

    def follow(self, request: ProgramRequest) -> None:
        """Take up a request that differs only in what the imports have not read. What they have set stands."""
        for name in set(variables.changed(self._request.env, request.env)) - self._inputs.written:
            if name in request.env:
                os.environ[name] = request.env[name]
            else:
                os.environ.pop(name, None)
        self._request, self._inputs.env = request, request.env
        if program.is_another_gang(request.env):
            program.note_gang()

    def take_over(self) -> None:
        """Call this in a snapshot's fork, once it has its descriptors. It repeats what the imports printed."""
        request = self._request
        if not request.spawn and not self._inputs.has_read_arguments:
            sys.argv[1:] = request.command.arguments
            getattr(sys, "orig_argv", [])[:] = request.command.words
        program.reopen_streams()
        for fd, text in enumerate(self._output, 1):
            with contextlib.suppress(BrokenPipeError):
                while text:
                    text = text[posix.write(fd, text) :]


def in_each_program(call: Callable[[], None]) -> None:
    """Make a call that programs cannot share: now, or else in each child of the snapshots that are being made."""
    if isinstance(imports.observer, Recording):
        imports.observer.postponed.append(call)
    else:
        call()


def _seconds_waited_for_a_core() -> float:
    try:
        with open("/proc/thread-self/schedstat", "rb") as file:
            return int(file.read().split()[1]) / 1e9
    except OSError:  # not every kernel counts that
        return 0.0


def _traits() -> tuple[object, ...]:
    """Return the state that a fork would not inherit, or that its parent sets."""
    timers = [
        signal.getitimer(kind) for kind in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
    ]
    is_open = [not stream.closed for stream in (sys.__stdin__, sys.__stdout__, sys.__stderr__) if stream]
    return posix.getsid(0), posix.getpgrp(), timers, is_open, [posix.fstat(fd).st_ino for fd in range(3)]
