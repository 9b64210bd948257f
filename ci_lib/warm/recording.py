"""This runs a program's first imports in a process of our own, and leaves snapshots of it on the way.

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
from ci_lib.warm.program import ProgramRequest

# The time from one snapshot to the next. What a fork cannot share is more often in a project than in a library.
_SECONDS_IN_PROJECT, _SECONDS_IN_LIBRARY = 0.05, 0.4


class Recording(imports.Observer):
    def __init__(
        self, request: ProgramRequest, snapshot: Callable[[Recording], bool], stop: Callable[[str], NoReturn]
    ) -> None:
        """`snapshot` returns True in the children of the snapshot, and False in this process."""
        self.request, self._snapshot, self._stop = request, snapshot, stop
        self._streams = [preloading.nameless_file() for _ in range(2 if request.has_one_output else 3)]
        os.pwrite(self._streams[0], b"\n", 0)  # so that a read moves the position
        for fd in range(3):
            os.dup2(self._streams[min(fd, len(self._streams) - 1)], fd)
        for fd in self._streams:
            os.close(fd)
        self._output: list[bytes] = []
        self._names: list[str] = []  # of the modules that are being imported
        self._watching = contextlib.ExitStack()
        self._is_on = True
        self.postponed: list[Callable[[], None]] = []  # to each child of a snapshot
        self.inputs = Inputs(request.env, request.command.arguments, lambda: stop(""))

    def start(self) -> None:
        request, stack = self.request, self._watching
        stack.enter_context(generators.watched())
        stack.enter_context(watching.replaced(imports, "observer", self))
        stack.enter_context(watching.replaced(hidden, "on_conflict", self._stop))
        for name in ("name", "authkey"):
            stack.enter_context(
                watching.replaced(BaseProcess, name, self._noting(getattr(BaseProcess, name)))
            )
        if request.command.kind == "script":
            self.inputs.note_source(os.path.join(request.folder, request.command.target))
        self._traits = _traits()
        self._reset_checks()
        stack.enter_context(self.inputs.recording(hides_arguments=not request.spawn))

    def finish(self) -> None:
        """Call this after the first imports. It returns only in a child."""
        self._try_snapshot(_SECONDS_IN_PROJECT)
        self.give_up()

    def give_up(self) -> None:
        """It returns only in a child."""
        if self._is_on:
            self._stop("")

    # The import system's side

    def begin(self, name: str, is_preloaded: bool) -> None:
        if self._is_outermost_of_base(name):
            self._stop_if_drawn()
        self._names.append(name)

    def end(self, name: str) -> None:
        self._names.pop()
        if not self._is_on or any(map(kinds.is_base, self._names)):
            return
        if kinds.is_base(name):  # the base may draw, since each fork seeds it anew
            generators.forget_draws()
            self._draws = generators.global_states()
        importer = kinds.path_of(sys.modules.get(self._names[-1])) if self._names else ""
        is_in_library = kinds.is_library(importer) or kinds.is_standard(importer)
        if sys.exc_info()[1] is None:
            self._try_snapshot(_SECONDS_IN_LIBRARY if is_in_library else _SECONDS_IN_PROJECT)

    def _is_outermost_of_base(self, name: str) -> bool:
        return self._is_on and kinds.is_base(name) and not any(map(kinds.is_base, self._names))

    def _noting(self, attribute: property) -> property:
        def get(process: BaseProcess) -> object:
            self.inputs.note_unique_if_unknown()
            return attribute.__get__(process)

        return property(get, attribute.fset)

    # Snapshots

    def _reset_checks(self) -> None:
        self._resources = fork_safety.Resources()
        self._draws = generators.global_states()
        self._since, self._waited = monotonic(), _seconds_waited_for_a_core()
        generators.forget_draws()

    def _stop_if_drawn(self) -> None:
        states = generators.global_states()
        if generators.has_drawn() or any(states[name] != state for name, state in self._draws.items()):
            self._stop("")

    def _try_snapshot(self, seconds: float) -> None:
        if not self._is_on or monotonic() - self._since < seconds:
            return
        with self.inputs.paused():
            # On a busy machine, more snapshots would only make it busier.
            waited = _seconds_waited_for_a_core()
            self._since, self._waited = self._since + waited - self._waited, waited
            if monotonic() - self._since < seconds:
                return
            self._stop_if_drawn()
            if _traits() != self._traits or os.lseek(0, 0, os.SEEK_CUR) or fork_safety.device_hazard():
                self._stop("")
            if self._resources.new_descriptors() or self._resources.has_new_threads():  # perhaps not for long
                self._draws = generators.global_states()  # that look may have forked
                return
            sys.stdout.flush()
            sys.stderr.flush()
            self._output = [os.pread(fd, os.fstat(fd).st_size, 0) for fd in range(1, len(self._streams))]
            self.inputs.has_read_arguments |= "argv" in vars(sys) and not self.request.spawn
            self.inputs.note_libraries()
        with self.inputs.switched(False):
            gc.freeze()
            self._is_on = False
            self._is_on = not self._snapshot(self)
            if self._is_on:
                self._reset_checks()
        if not self._is_on:
            self._watching.close()

    def difference(self, request: ProgramRequest) -> str:
        mask = request.env.get(LEASE_VARIABLE, "").partition("=")[0]
        if request.env.get(mask) != self.request.env.get(mask):
            return f"{mask} was changed"
        return self.inputs.difference(request.env, request.command.arguments)

    def take_over(self, request: ProgramRequest) -> None:
        """Call this in a snapshot's child, once it has its descriptors. What the imports set and printed stands."""
        for name in set(variables.changed(self.request.env, request.env)) - self.inputs.written:
            if name in request.env:
                os.environ[name] = request.env[name]
            else:
                os.environ.pop(name, None)
        if not request.spawn and not self.inputs.has_read_arguments:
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
