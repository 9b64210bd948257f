"""A process that holds imported modules and none of a test's state, and forks Python programs on request.

It forks twice for each program, and the process that asked adopts the orphan. The program is then truly
that process's child.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import posix
import signal
import socket
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from subprocess import DEVNULL, Popen  # by name: tests patch the module
from typing import NoReturn

from ci_lib.linux import boot, memory, processes
from ci_lib.linux.clock import thread_time
from ci_lib.model.import_log import Import
from ci_lib.warm import (
    entry,
    fast_exit,
    fork_safety,
    generators,
    hash_seeds,
    hidden,
    hints,
    imports,
    messages,
    pool,
    preloading,
    program,
    standbys,
    variables,
)
from ci_lib.warm.messages import (
    Message,
    ParentStarted,
    ProgramStarted,
    RecordingBegan,
    Refused,
    StartParent,
    receive,
    send,
)
from ci_lib.warm.pool import Kind
from ci_lib.warm.program import ProgramRequest
from ci_lib.warm.recording import Recording

_MANY_REQUESTS = 40


def fork_parent(closing: Sequence[int] = ()) -> None:
    """Fork a warm parent, before any of the user's code has run. It does not hold the descriptors in `closing`."""
    ours, theirs = messages.pair()
    pid = os.fork()
    if pid == 0:
        for fd in (ours.detach(), *closing):
            os.close(fd)
        serve_for_ever(theirs)
    theirs.close()
    pool.add(Kind.BASE, ours, pool.present_traits(imports.START_ENV), pid)


def start_interpreter(env: Mapping[str, str]) -> tuple[socket.socket, int]:
    """Start a warm parent that is a new interpreter, and return the connection to it and its pid."""
    ours, theirs = messages.pair()
    command = [*boot.command(sys.executable, __name__), str(theirs.fileno())]
    env = {**env, hash_seeds.CHOSEN: "1"}
    with theirs:
        process = Popen(
            command, env=env, pass_fds=[theirs.fileno()], stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL
        )
    process.returncode = 0  # or the object would complain that it is still running
    return ours, process.pid


def start_parent(connection: socket.socket, order: StartParent, may_fork: bool = False) -> None:
    """Answer as the end of a line of standbys. It `may_fork` the parent if it has run none of the user's code."""
    program.join_gang(order.env)
    mask = signal.pthread_sigmask(signal.SIG_SETMASK, order.blocked_signals)
    if pool.present_traits(order.env).inherited != order.inherited:
        send(connection, Refused("its standbys have other traits"))
    elif may_fork and not _variables_refusal(order.env):
        ours, theirs = messages.pair()
        if (pid := os.fork()) == 0:
            ours.close()
            connection.close()
            serve_for_ever(theirs)
        with ours, theirs:
            send(connection, ParentStarted(pid, is_interpreter=False), [ours.fileno()])
    else:
        ours, pid = start_interpreter(order.env)
        with ours:
            send(connection, ParentStarted(pid, is_interpreter=True), [ours.fileno()])
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _variables_refusal(env: Mapping[str, str]) -> str:
    if name := variables.changed_since_start(imports.START_ENV, env):
        return f"{name} was changed, and an interpreter reads it when it starts"
    return hidden.changed_variable(hidden.modules_with_effects, env)


def main() -> None:
    """Run as a new interpreter, whose argument is the descriptor of its connection."""
    serve_for_ever(socket.socket(fileno=int(sys.argv[1])))


def serve_for_ever(connection: socket.socket) -> NoReturn:
    """Answer requests until the connection ends. Each fork runs its program from here."""
    pool.step_aside()
    imports.on_parent()
    server = _Server(processes.ignored_signals())
    try:
        server.serve(connection)
    except BaseException:  # it must not return into the process that it was forked from
        traceback.print_exc()
        os._exit(1)
    fast_exit.run_then_exit(server.run_program, is_program=True, at_last=standbys.hand_over)


class _Server:
    """The state of a parent, which its forks inherit and change: to a recorder's, a snapshot's or a child's."""

    def __init__(self, ignored_signals: frozenset[int]) -> None:
        self._ignored_signals = ignored_signals
        self._request: ProgramRequest
        self._reports: socket.socket | None = None  # of a recorder
        self._began = 0.0  # a child's CPU time when it took over
        self._hazard = ""
        self._set_by_tests: set[str] = set()  # the gang's variables that had other values during an import

    def serve(self, connection: socket.socket, recording: Recording | None = None) -> None:
        """Return only in a fork: one that is to record, or one that has become the child."""
        pool.close_streams()
        # A handler that an import has set is the program's, and must not run here.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() if recording else ())
        try:
            for count in itertools.count():
                if count == _MANY_REQUESTS:
                    memory.use_huge_pages()
                request, fds = receive(connection)
                assert isinstance(request, ProgramRequest)
                if self._answer(connection, request, fds, recording):
                    break
        except BaseException:
            connection.close()
            with contextlib.suppress(ChildProcessError):
                while True:  # its snapshots must stay below the process that adopts their children
                    posix.wait()
            os._exit(1)
        if not self._request.records:
            self._become_child(fds, recording)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _answer(
        self, connection: socket.socket, request: ProgramRequest, fds: list[int], recording: Recording | None
    ) -> bool:
        """Return True in a fork."""
        self._request = request
        with contextlib.suppress(ChildProcessError):
            while posix.waitpid(-1, os.WNOHANG)[0]:
                pass
        if refusal := self._refusal(request, {connection.fileno(), *fds}, recording):
            send(connection, refusal)
        elif request.records:
            if self._fork_recorder(connection, fds):
                return True
        elif self._fork_child(connection, fds):
            return True
        for fd in fds:
            os.close(fd)
        return False

    def _refusal(
        self, request: ProgramRequest, own_fds: set[int], recording: Recording | None
    ) -> Refused | None:
        if program.is_another_gang(request.env):
            kept = request.gang_variables.items()
            hidden.accepted_variables.update(pair for pair in kept if pair[0] not in self._set_by_tests)
        if not recording:
            program.join_gang(request.env)
        if why := self._hazard or _variables_refusal(request.env):
            return Refused(why)
        lacking = preloading.lacking(map(Import, request.slow_base if recording else request.base))
        if recording:
            if why := "it lacks a part of torch" if lacking else recording.difference(request):
                return Refused(why)
            recording.follow(request)
        elif name := hidden.shadowed(request.path):
            return Refused(f"the program has a module of its own named {name}", is_final=True)
        elif lacking and (why := self._preload(lacking, request)):
            return Refused(why, is_final=True)
        if any(fd > 2 and fd not in own_fds and os.path.lexists(f"/proc/self/fd/{fd}") for fd in request.fds):
            return Refused("it is given a descriptor whose number a library has taken")
        return None

    def _preload(self, lacking: Sequence[Import], request: ProgramRequest) -> str:
        self._set_by_tests.update(name for name, _ in request.gang_variables.items() - request.env.items())
        os.chdir(request.folder)
        variables.replace_all(request.env)
        imports.on_environment(request.env)
        sys.path[:] = request.path
        if why := preloading.preload(lacking):
            self._hazard = f"importing {lacking[0].module} {why}"
        return self._hazard

    # A child

    def _fork_child(self, connection: socket.socket, fds: list[int]) -> bool:
        ready, tell = os.pipe()
        if (middle := fork_safety.fork()) == 0:
            middle = posix.getpid()
            if fork_safety.fork():
                os._exit(0)
            os.close(ready)
            connection.close()
            while posix.getppid() == middle:  # until it is adopted
                os.sched_yield()
            if posix.getppid() != self._request.parent:  # a standby between us has been killed
                os._exit(1)
            os.setsid() if self._request.group is None else os.setpgid(0, self._request.group)
            program.take_name(self._request)
            os.write(tell, str(posix.getpid()).encode())
            os.close(tell)
            return True
        os.close(tell)
        with contextlib.suppress(ChildProcessError):  # an import may have set SIGCHLD to be ignored
            posix.waitpid(middle, 0)
        with open(ready, "rb") as file:
            pid = file.read()
        send(
            connection,
            ProgramStarted(int(pid)) if pid else Refused("its warm parent could not fork it", True),
        )
        return False

    def _become_child(self, fds: list[int], recording: Recording | None) -> None:
        if self._request.is_launcher:
            fds = self._fork_standbys(fds, recording)
        request = self._request
        program.take_descriptors(request.fds, fds)
        if recording:
            recording.take_over()
        else:
            program.take_signals(request.ignored_signals, self._ignored_signals)
            if request.has_children and not request.is_launcher:
                fork_parent([fd for fd in request.fds if fd > 2])
            program.prepare(request)
        program.take_identity(request)
        hints.begin_child(request)
        self._began = thread_time()
        for call in recording.postponed if recording else ():
            call()
        if request.command.is_fork_server:
            os.register_at_fork(before=preloading.preload_for_fork, after_in_child=_reseed_unless_imported)

    def _fork_standbys(self, fds: list[int], recording: Recording | None) -> list[int]:
        """Return in this launcher, and later in each standby that becomes one, with its descriptors."""
        start = functools.partial(start_parent, may_fork=not recording)
        while True:
            pool.add(Kind.STARTER, socket.socket(fileno=fds.pop()), pool.present_traits({}))
            if not (order := standbys.fork_standby(standbys.MOST_STANDBYS, fds, start)):
                return fds
            assert isinstance(order.message, ProgramRequest)
            self._request, fds = order.message, order.fds
            # A standby is the child of the process that asks already, so it runs the program itself.
            with order.connection:
                if refusal := self._refusal(self._request, {order.connection.fileno(), *fds}, recording):
                    send(order.connection, refusal)
                    os._exit(1)
                os.setpgid(0, self._request.group or 0)
                program.take_name(self._request)
                send(order.connection, ProgramStarted(posix.getpid()))

    def run_program(self) -> None:
        request, recording = self._request, None
        hidden.on_conflict = imports.on_late_conflict
        if self._reports:
            recording = Recording(request, self._report, self._serve_as_snapshot)
            program.take_signals(request.ignored_signals, self._ignored_signals)
            program.prepare(request)
            recording.start()
        try:
            rest = entry.begin(request.command, request.spawn, self._steps(recording))
        except BaseException:
            if recording:
                recording.stop("an import fails")  # a child will raise it again
            raise
        if recording:
            recording.finish()
        if why := self._request.why_repeats:
            imports.log_repeated(why, thread_time() - self._began)
        rest(self._request.command)

    def _steps(self, recording: Recording | None) -> Iterator[str]:
        """Before each, this process may become a snapshot, whose forks go on with steps of their own."""
        for count in itertools.count():
            if recording:
                recording.end_step()
            if count == len(self._request.modules):
                return
            yield self._request.modules[count]

    # A recorder, and the snapshot that it becomes

    def _fork_recorder(self, connection: socket.socket, fds: list[int]) -> bool:
        ours, theirs = messages.pair()
        if (pid := fork_safety.fork()) == 0:
            for fd in (*fds, connection.detach(), theirs.detach()):
                os.close(fd)
            self._reports = ours
            return True
        with ours, theirs:
            send(connection, RecordingBegan(pid), [theirs.fileno()])
        return False

    def _report(self, message: Message) -> None:
        assert self._reports
        send(self._reports, message)

    def _serve_as_snapshot(self, recording: Recording) -> bool:
        """Return in each fork, and say whether that is another recorder."""
        assert self._reports
        connection, self._reports = self._reports, None
        imports.on_parent()
        self.serve(connection, recording)
        return self._request.records


def _reseed_unless_imported() -> None:
    if "torch" not in sys.modules:
        generators.reseed_all()
