"""Starts this process's Python children from a warm parent, wherever that means what a cold start means.

`subprocess`, `spawn` and `forkserver` all start their programs through one function, which this replaces.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ci_lib.imports import kinds
from ci_lib.linux import boot, processes
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.import_log import Import
from ci_lib.worker import ledger
from ci_lib.worker.forking import (
    expectations,
    preloaded,
    preloading,
    python_command,
    side_effects,
    variables,
    warm_parent,
)
from ci_lib.worker.forking.preloading import Unsafe
from ci_lib.worker.forking.program import ProgramRequest
from ci_lib.worker.forking.python_command import PythonCommand
from ci_lib.worker.forking.warm_parent import Answer, MissingModules, NewParent, ProgramStarted, Refused
from ci_lib.worker.patches import imports

_INHERITED = (
    "Umask",
    "Uid",
    "Gid",
    "Groups",
    "SigBlk",
    "Cpus_allowed:",
    "NoNewPrivs",
    "Seccomp",
    "Cap",
)
_MAX_PARENTS, _MAX_INTERPRETERS = 16, 4
_IMPORT_SECONDS, _QUICK_SECONDS = 120.0, 0.5
_POPEN = subprocess.Popen  # tests patch the module


@dataclass(frozen=True)
class _Parent:
    connection: socket.socket
    inode: int  # of the socket, whose descriptor a test may close and use again
    traits: list[object]

    def close(self) -> None:
        with contextlib.suppress(OSError):
            is_ours = os.fstat(self.connection.fileno()).st_ino == self.inode
            self.connection.close() if is_ours else self.connection.detach()


class _State:
    def __init__(self) -> None:
        self.parents: list[_Parent] = []  # the newest first
        self.own_children: list[int] = []
        self.interpreters = 0
        self.unsuitable: set[tuple[str, str]] = set()  # by program and module
        self.grown: set[tuple[str, str]] = set()
        self.lock = threading.RLock()


_state = _State()
plugins_threads: set[threading.Thread] = set()  # they run no code of the tests, and so import nothing


def _forget_parents() -> None:
    global _state
    for parent in _state.parents:
        parent.close()
    _state = _State()


os.register_at_fork(after_in_child=_forget_parents)


def fork_parent(closing: Sequence[int] = ()) -> None:
    """Call it before any of the user's code has run. `closing` are descriptors that the parent must not hold."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    pid = os.fork()
    if pid == 0:
        for fd in (ours.detach(), *closing):
            os.close(fd)
        warm_parent.serve_for_ever(theirs)
    theirs.close()
    _add(ours)
    _give_way_to_reaping(pid)


def dismiss_parents() -> None:
    """Later children start cold, or from a new interpreter."""
    own = _state.own_children
    _forget_parents()
    for pid in own:
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def begin_program(request: ProgramRequest) -> None:
    """In a new child of a warm parent."""
    if request.has_children:
        fork_parent([fd for fd in request.fds if fd > 2])
    expectations.begin(request.program, request.parent)
    preloaded.on_conflict = ledger.report_conflict
    preloaded.is_a_guess = request.command.is_multiprocessing
    if request.command.is_fork_server:
        os.register_at_fork(before=preload_for_fork, after_in_child=_reseed_unless_imported)


def _reseed_unless_imported() -> None:
    from ci_lib.worker.forking import program

    if "torch" not in sys.modules:
        program.reseed()


def preload_for_fork(process: object = None) -> None:
    """What `fork` children are expected to import is imported here once, unseen."""
    wanted = preloading.lacking(
        [one for one in expectations.of_forks(process) if kinds.is_trusted(one.module)]
    )
    is_alone = set(threading.enumerate()) <= {threading.current_thread(), *plugins_threads}
    if wanted and is_alone and not side_effects.change_to_torch(preloaded.traces):
        preloading.preload(wanted)


def fork_exec(cold: Callable[..., int], args: Sequence[Any]) -> int:
    """Takes the arguments of `_posixsubprocess.fork_exec`."""
    try:
        env = variables.current() if args[5] is None else _decoded(args[5])
        folder = os.path.realpath(os.fsdecode(args[4] or "."))
        files = (os.path.join(folder, os.fsdecode(file)) for file in args[1])
        file = next((file for file in files if os.path.isfile(file) and os.access(file, os.X_OK)), "")
        command = python_command.parse(file, list(map(os.fsdecode, args[0])), env) if file else None
    except (OSError, ValueError, TypeError):  # the real call says what is wrong
        command = None
    if command is None or boot.is_ours(command.target):
        return cold(*args)
    name = expectations.name_of(command)
    why = _obstacle(command, env, args) or expectations.why_cold(name)
    if not why:
        request, fds = _request(command, name, env, folder, args)
        with _state.lock:
            answer = _start(request, fds)
        if isinstance(answer, ProgramStarted):
            return answer.pid
        why = answer.why
    pid = cold(*args)
    imports.log_program(name, pid, os.getpid(), why)
    return pid


def _decoded(entries: Sequence[bytes]) -> dict[str, str]:
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)


def _obstacle(command: PythonCommand, env: Mapping[str, str], args: Sequence[Any]) -> str:
    implied = {"-u": "PYTHONUNBUFFERED", "-B": "PYTHONDONTWRITEBYTECODE"}
    options = [option for option in command.options if not env.get(implied.get(option, ""))]
    is_own = command.is_multiprocessing and not _has_own_options()
    settings = args[16:21] if sys.version_info < (3, 11) else args[17:22]
    streams = [fd if fd >= 0 else own for own, fd in enumerate((args[6], args[9], args[11]))]
    if options and not is_own:
        return f"the interpreter is given the option {options[0]}"
    if not command.kind:
        return "the program comes from standard input"
    if tuple(settings) != (None, None, None, -1, None) or not args[2]:
        return "it is started with `preexec_fn`, `close_fds=False`, or another user or umask"
    if any(map(os.isatty, streams)):
        return "it has a terminal"
    if not env.get("PYTHONHASHSEED", "").isdecimal():
        return "PYTHONHASHSEED is not set, so each interpreter draws its own"
    if len(args[3]) + 3 > warm_parent.MAX_FDS:
        return "it is given too many descriptors"
    return ""


def _has_own_options() -> bool:
    """`multiprocessing` repeats this interpreter's options. Those that come from variables are no obstacle."""
    words = getattr(sys, "orig_argv", None) or processes.command_line(os.getpid()).split()
    return words[1:2] not in (["-c"], ["-m"], ["-u"]) and "".join(words[1:2]).startswith("-")


def _request(
    command: PythonCommand, name: str, env: dict[str, str], folder: str, args: Sequence[Any]
) -> tuple[ProgramRequest, list[int]]:
    given = {own: fd if fd >= 0 else own for own, fd in enumerate((args[6], args[9], args[11]))}
    given.update({fd: fd for fd in args[3] if fd != args[13] and fd not in given})
    group = args[16] if sys.version_info >= (3, 11) and args[16] >= 0 else os.getpgrp()
    request = ProgramRequest(
        command, env, folder, tuple(given), None if args[15] else group, os.getpid(), name, ()
    )
    request = replace(request, ignored_signals=processes.ignored_signals())
    return expectations.completed(request), list(given.values())


def _start(request: ProgramRequest, fds: list[int]) -> ProgramStarted | Refused:
    if request.command.kind == "script" and not _is_source(
        os.path.join(request.folder, request.command.target)
    ):
        return Refused("the program is no Python source file")
    is_light = not request.certain and not request.learned
    if is_light and not request.command.is_multiprocessing:
        return Refused("its source does not show what it imports; the next one starts warm")
    traits = _traits()
    refusal = Refused("its parent has no warm parent, and it was not known to import anything slow")
    able: list[tuple[int, _Parent]] = []
    for parent in [parent for parent in _state.parents if parent.traits == traits]:
        answer, _ = _ask(parent, _without_unsuitable(request), fds)
        if isinstance(answer, MissingModules):
            able.append((answer.count, parent))
        elif isinstance(answer, ProgramStarted) or (isinstance(answer, Refused) and answer.is_final):
            return answer
        elif isinstance(answer, Refused):
            refusal = answer
    if able:
        return _grow_and_start(min(able, key=lambda pair: pair[0])[1], request, fds)
    if is_light or _state.interpreters >= _MAX_INTERPRETERS:
        return refusal
    return _grow_and_start(_new_interpreter(request), request, fds)


def _grow_and_start(parent: _Parent, request: ProgramRequest, fds: list[int]) -> ProgramStarted | Refused:
    """Asks the parent, and then the ones that it forks to import more."""
    while True:
        answer, received = _ask(parent, replace(_without_unsuitable(request), may_grow=True), fds)
        if isinstance(answer, (ProgramStarted, Refused)):
            return answer
        assert isinstance(answer, NewParent)
        grown = _add(socket.socket(fileno=received[0]))
        started, outcome = monotonic(), _await_imports(grown)
        if outcome is None:
            modules, is_quick = (
                {(request.program, one) for one in answer.modules},
                monotonic() - started < _QUICK_SECONDS,
            )
            deeper = _grow_and_start(grown, request, fds)
            if isinstance(deeper, ProgramStarted):
                # They read a variable that each test changes, and a new parent costs more than their import.
                _state.unsuitable |= modules if is_quick and modules <= _state.grown else set()
                _state.grown |= modules
                return deeper
        _drop(grown)
        culprits = answer.modules
        if isinstance(outcome, Unsafe):
            culprits = tuple(one for one in culprits if kinds.unit_of(one) == kinds.unit_of(outcome.module))
        _state.unsuitable.update((request.program, module) for module in culprits)


def _without_unsuitable(request: ProgramRequest) -> ProgramRequest:
    def usable(wanted: Sequence[Import]) -> tuple[Import, ...]:
        return tuple(one for one in wanted if (request.program, one.module) not in _state.unsuitable)

    return replace(request, certain=usable(request.certain), learned=usable(request.learned))


def _ask(parent: _Parent, request: ProgramRequest, fds: list[int]) -> tuple[Answer, list[int]]:
    try:
        if os.fstat(parent.connection.fileno()).st_ino != parent.inode:
            raise EOFError
        with processes.adopting_orphans():
            warm_parent.send(parent.connection, request, fds)
            answer, received = warm_parent.receive(parent.connection)
    except BaseException as error:  # whatever it is, an answer may now be out of turn
        _drop(parent)
        if not isinstance(error, (OSError, EOFError)):
            raise
        return Refused("its warm parent has gone"), []
    assert not isinstance(answer, ProgramRequest)
    return answer, received


def _await_imports(parent: _Parent) -> Unsafe | Refused | None:
    poll = select.poll()
    poll.register(parent.connection, select.POLLIN)
    try:
        if poll.poll(_IMPORT_SECONDS * 1000):
            outcome = warm_parent.receive(parent.connection)[0]
            return outcome if isinstance(outcome, Unsafe) else None
    except BaseException as error:
        _drop(parent)
        if not isinstance(error, (OSError, EOFError)):
            raise
    return Refused("an import crashed or hung")


def _new_interpreter(request: ProgramRequest) -> _Parent:
    """It starts in the child's environment, and inherits this thread's traits."""
    _state.interpreters += 1
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [*boot.command(sys.executable, "ci_lib.worker.forking.warm_parent"), str(theirs.fileno())]
    with theirs:
        process = _POPEN(command, env=request.env, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
    process.returncode = 0  # or the object would complain that it is still running
    _give_way_to_reaping(process.pid)
    return _add(ours)


def _add(connection: socket.socket) -> _Parent:
    connection.setblocking(True)
    connection.set_inheritable(False)
    _state.parents.insert(0, _Parent(connection, os.fstat(connection.fileno()).st_ino, _traits()))
    for oldest in _state.parents[_MAX_PARENTS:-1]:  # the very first holds what most children need
        _drop(oldest)
    return _state.parents[0]


def _drop(parent: _Parent) -> None:
    parent.close()
    _state.parents[:] = [other for other in _state.parents if other is not parent]


def _is_source(file: str) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK) and not file.endswith((".pyc", ".zip", ".pyz"))


def _traits() -> list[object]:
    """What else a child inherits from whoever starts it."""
    with open("/proc/thread-self/status") as status, open("/proc/self/limits") as limits:
        lines = [line for line in status if line.startswith(_INHERITED)]
        namespaces = [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("net", "mnt", "user")]
        return [os.getsid(0), os.nice(0), limits.read(), *namespaces, *lines]


def _give_way_to_reaping(pid: int) -> None:
    """A test that waits for all its children must not wait for a warm parent."""
    _state.own_children.append(pid)
    if hasattr(os.wait, "is_yielding"):
        return

    def yielding(wait: Any, is_for_any: Callable[..., bool]) -> Any:
        def yielding_wait(*args: Any, **kwargs: Any) -> Any:
            if is_for_any(*args) and _state.own_children:
                dismiss_parents()
            return wait(*args, **kwargs)

        yielding_wait.is_yielding = True  # type: ignore[attr-defined]
        return yielding_wait

    os.wait, os.wait3 = (yielding(wait, lambda *_: True) for wait in (os.wait, os.wait3))
    os.waitpid, os.wait4 = (
        yielding(wait, lambda target=0, *_: target == -1) for wait in (os.waitpid, os.wait4)
    )
    os.waitid = yielding(os.waitid, lambda kind, *_: kind == os.P_ALL)
