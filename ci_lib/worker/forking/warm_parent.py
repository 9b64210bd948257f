"""A process that holds imported libraries and none of a test's state, and forks Python programs on request.

It forks twice for each program, and the process that asked adopts the orphan. The program is then truly
that process's child. For more imports it forks another warm parent, so a bad import never spoils it.
"""

from __future__ import annotations

import array
import itertools
import os
import pickle
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn, Union

from ci_lib.imports import kinds
from ci_lib.linux import memory, processes
from ci_lib.model.ipc.import_log import Import
from ci_lib.worker import gang_env
from ci_lib.worker.forking import fast_exit, preloaded, preloading, program, variables
from ci_lib.worker.forking.preloading import Unsafe
from ci_lib.worker.forking.program import ProgramRequest
from ci_lib.worker.patches import import_hook

MAX_FDS = 250  # what one message can carry
MAX_BYTES = 150_000
_MANY_REQUESTS = 40
_ignored_signals: frozenset[int] = frozenset()  # before any import of its own


@dataclass(frozen=True)
class ProgramStarted:
    pid: int


@dataclass(frozen=True)
class Refused:
    why: str
    is_final: bool = False  # no other warm parent would do better


@dataclass(frozen=True)
class MissingModules:
    """It could serve the program after importing so many more modules."""

    count: int


@dataclass(frozen=True)
class NewParent:
    """Comes with a connection to a new warm parent, which is importing these. It sends None or `Unsafe`."""

    modules: tuple[str, ...]


Answer = Union[ProgramStarted, Refused, MissingModules, NewParent, Unsafe, None]


def send(connection: socket.socket, message: ProgramRequest | Answer, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    connection.sendmsg([pickle.dumps(message)], rights, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[ProgramRequest | Answer, list[int]]:
    """Raises EOFError when the other end has gone. Only this process's own forks hold that end."""
    data, fds, _, _ = socket.recv_fds(connection, MAX_BYTES, MAX_FDS)
    return pickle.loads(data), fds


def main() -> None:
    """A new interpreter. Its argument is the descriptor of its connection."""
    serve_for_ever(socket.socket(fileno=int(sys.argv[1])))


def serve_for_ever(connection: socket.socket) -> NoReturn:
    """Until the connection ends."""
    global _ignored_signals
    _ignored_signals = processes.ignored_signals()
    processes.set_name(processes.WARM_PARENT_NAME)
    os.setpgid(0, 0)  # out of the way of a test that signals its own group
    import_hook.stop_recording_stacks()
    if gang_env.recorder:
        gang_env.recorder.run_no_tests()
    with open(os.devnull, "r+") as nothing:  # so that it holds no pipe open
        for fd in (0, 1, 2):
            os.dup2(nothing.fileno(), fd)
    try:
        for count in itertools.count():
            if count == _MANY_REQUESTS:
                memory.use_huge_pages()
            request, fds = receive(connection)
            assert isinstance(request, ProgramRequest)
            connection = _answer(connection, request, fds)
    finally:
        os._exit(0)


def _answer(connection: socket.socket, request: ProgramRequest, fds: list[int]) -> socket.socket:
    """Returns the connection to go on with, which in a new warm parent is its own."""
    if refusal := _refusal(request, {connection.fileno(), *fds}):
        send(connection, refusal)
    elif not request.may_grow and (lacking := preloading.lacking((*request.certain, *request.learned))):
        send(connection, MissingModules(len(lacking)))
    elif layer := _next_layer(request):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork() == 0:
            for fd in (*fds, connection.detach(), ours.detach()):
                os.close(fd)
            _grow(theirs, request, layer)
            return theirs
        with ours, theirs:
            send(connection, NewParent(tuple(one.module for one in layer)), [ours.fileno()])
    else:
        send(connection, _start(connection, request, fds))
    for fd in fds:
        os.close(fd)
    return connection


def _refusal(request: ProgramRequest, own_fds: set[int]) -> Refused | None:
    if name := variables.changed_since_start(import_hook.START_ENV, request.env):
        return Refused(f"{name} was changed, and an interpreter reads it when it starts")
    if name := preloaded.shadowed(request.path):
        return Refused(
            f"the program has a module of its own named {name}", is_final=name not in preloaded.traces
        )
    if why := preloaded.changed_variable(preloaded.noteworthy, _with_own_settings(request)):
        return Refused(why)
    for name in sorted(preloaded.variables_read() & request.per_process):
        return Refused(f"a library reads {name} on import, which differs from rank to rank")
    if file := preloaded.changed_file():
        return Refused(f"{file} has changed")
    for patch in preloaded.patches:
        if not _is_among(patch.by, request.certain) and (
            patch.target not in preloaded.traces
            or _is_among(patch.target, (*request.certain, *request.learned))
        ):
            return Refused(f"importing {patch.by} changes {patch.what}, and the program may not import it")
    if any(fd > 2 and fd not in own_fds and os.path.lexists(f"/proc/self/fd/{fd}") for fd in request.fds):
        return Refused("it is given a descriptor whose number a library has taken")
    return None


def _is_among(module: str, imports: Sequence[Import]) -> bool:
    """The first closures are usually known already, and enough."""
    return any(module in preloaded.closure(one.module) for one in imports)


def _with_own_settings(request: ProgramRequest) -> dict[str, str]:
    """The environment in which the program will import its libraries."""
    env = dict(request.env)
    for one in request.certain:
        env.update(one.env)
    return env


def _next_layer(request: ProgramRequest) -> list[Import]:
    """torch's own modules go first, since a parent that holds only those suits the most programs."""
    wanted = preloading.lacking(request.certain)
    wanted = wanted or sorted(
        preloading.lacking(request.learned), key=lambda one: not kinds.is_trusted(one.module)
    )
    trusted = next((index for index, one in enumerate(wanted) if not kinds.is_trusted(one.module)), 0)
    return wanted[:trusted] or wanted


def _grow(connection: socket.socket, request: ProgramRequest, layer: list[Import]) -> None:
    if gang_env.recorder:
        gang_env.recorder.run_no_tests()
    os.chdir(request.folder)
    variables.replace_all(request.env)
    sys.path[:] = request.path
    unsafe = preloading.preload(layer, request.per_process)
    send(connection, unsafe)
    if unsafe:
        os._exit(0)


def _start(connection: socket.socket, request: ProgramRequest, fds: list[int]) -> Answer:
    ready, tell = os.pipe()
    middle = os.fork()
    if middle == 0:
        middle = os.getpid()
        if os.fork() == 0:
            for fd in (ready, connection.detach()):
                os.close(fd)
            _become(request, fds, tell, middle)
        os._exit(0)
    os.close(tell)
    os.waitpid(middle, 0)
    with open(ready, "rb") as file:
        pid = file.read()
    return ProgramStarted(int(pid)) if pid else Refused("its warm parent could not fork it", is_final=True)


def _become(request: ProgramRequest, fds: list[int], tell: int, middle: int) -> NoReturn:
    from ci_lib.worker.forking import warm_start

    while os.getppid() == middle:  # until it is adopted
        os.sched_yield()
    if request.group is None:
        os.setsid()
    else:
        os.setpgid(0, request.group)
    os.write(tell, str(os.getpid()).encode())
    os.close(tell)
    program.take_descriptors(request.fds, fds)
    program.take_signals(request.ignored_signals, _ignored_signals)
    warm_start.begin_program(request)
    program.prepare(request)
    fast_exit.run_then_exit(lambda: program.run(request.command), is_program=True)
