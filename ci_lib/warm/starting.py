"""Starts this process's Python children from a warm parent, wherever that means what a cold start means.

`subprocess`, `spawn` and `forkserver` all start their programs through one function, which this replaces.
"""

from __future__ import annotations

import contextlib
import os
import posix
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ci_lib.linux import boot, processes
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.import_log import Import
from ci_lib.warm import (
    entry,
    hash_seeds,
    hidden,
    hints,
    imports,
    parent,
    preloading,
    python_command,
    variables,
    watching,
)
from ci_lib.warm.parent import Answer, ProgramStarted, RecordingBegan, Refused, Snapshot
from ci_lib.warm.program import ProgramRequest
from ci_lib.warm.python_command import PythonCommand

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
_MAX_BASES, _MAX_SNAPSHOTS = 6, 24
_IMPORT_SECONDS, _IDLE_SECONDS, _IDLE_TICKS = 120.0, 2.0, 4
_TORCH_NAMESPACES = ("torch", "torch.cuda", "torch.npu", "torch.distributed")
_POPEN = subprocess.Popen  # tests patch the module


@dataclass(eq=False)
class _Parent:
    connection: socket.socket
    inode: int  # of the socket, whose descriptor a test may close and use again
    traits: list[object]
    # A parent that holds only the base is this process's child, and leads a process group. A snapshot has 0.
    pid: int = 0
    key: str = ""  # of a snapshot
    spent: set[str] = field(default_factory=set)  # keys whose recording gave no snapshot

    def close(self) -> None:
        with contextlib.suppress(OSError):
            is_ours = os.fstat(self.connection.fileno()).st_ino == self.inode
            self.connection.close() if is_ours else self.connection.detach()


class _State:
    def __init__(self) -> None:
        self.parents: list[_Parent] = []  # the one that was used last comes first
        self.cold: dict[str, str] = {}  # by key: why the base does not suit the program's first imports
        self.lock = threading.RLock()

    @property
    def own_children(self) -> list[int]:
        return [known.pid for known in self.parents if known.pid]


_state = _State()
plugins_threads: set[threading.Thread] = set()  # they run no code of the tests, and so import nothing


def _forget_parents() -> None:
    global _state
    for known in _state.parents:
        known.close()
    _state = _State()


os.register_at_fork(after_in_child=_forget_parents)


def fork_parent(closing: Sequence[int] = ()) -> None:
    """Call it before any of the user's code has run. `closing` are descriptors that the parent must not hold."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    pid = os.fork()
    if pid == 0:
        for fd in (ours.detach(), *closing):
            os.close(fd)
        parent.serve_for_ever(theirs)
    theirs.close()
    _add_base(ours, pid, imports.START_ENV)


def dismiss_parents() -> None:
    """Later children start from a new interpreter."""
    with _state.lock:
        own = _state.own_children
        _forget_parents()
    for pid in own:
        _end(pid)


def _end(pid: int) -> None:
    """With its snapshots, which are in its group."""
    for kill in (posix.killpg, posix.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        posix.waitpid(pid, 0)


def preload_for_fork() -> None:
    """What `fork` children are expected to import of the base is imported here once, unseen."""
    wanted = preloading.lacking(map(Import, hints.of_forks()))
    is_alone = set(threading.enumerate()) <= {threading.current_thread(), *plugins_threads}
    if wanted and is_alone and not has_patched_torch():
        preloading.preload(wanted)


def has_patched_torch() -> bool:
    """Then an import now might keep what an import later would not find."""
    return bool(hidden.patched(_TORCH_NAMESPACES))


def fork_exec(cold: Callable[..., int], args: Sequence[Any], pickled: bytes | None, may_be_warm: bool) -> int:
    """Takes the arguments of `_posixsubprocess.fork_exec`, and what `multiprocessing` has pickled for the child."""
    try:
        env = variables.current() if args[5] is None else _decoded(args[5])
        folder = os.path.realpath(os.fsdecode(args[4] or "."))
        files = (os.path.join(folder, os.fsdecode(file)) for file in args[1])
        file = next((file for file in files if os.path.isfile(file) and os.access(file, os.X_OK)), "")
        command = python_command.parse(file, list(map(os.fsdecode, args[0])), env) if file else None
    except (OSError, ValueError, TypeError):  # the real call says what is wrong
        command = None
    if command is None:
        _dismiss_before_another_program()
    if command is None or boot.is_ours(command.target):
        return cold(*args)
    is_tracker = "multiprocessing.resource_tracker" in command.target
    chosen = {hash_seeds.CHOSEN: "1"} if is_tracker else hash_seeds.for_child(env)
    own_env = {name: value for name, value in {**env, **chosen}.items() if name != hash_seeds.CHOSEN}
    name, why = hints.name_of(command), ""
    if (
        may_be_warm
        and not is_tracker
        and not (why := _obstacle(command, env, folder, args) or hints.why_cold(name))
    ):
        request, fds = _request(command, name, own_env, folder, args, pickled)
        with _state.lock:
            answer = _start(request, fds)
        if isinstance(answer, ProgramStarted):
            return answer.pid
        why = answer.why
    entries = [os.fsencode(f"{variable}={value}") for variable, value in {**env, **chosen}.items()]
    pid = cold(*args[:5], entries, *args[6:])
    if why:
        imports.log_program(name, pid, os.getpid(), why)
    return pid


def _decoded(entries: Sequence[bytes]) -> dict[str, str]:
    return dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)


def _obstacle(command: PythonCommand, env: Mapping[str, str], folder: str, args: Sequence[Any]) -> str:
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
    if len(args[3]) + 3 > parent.MAX_FDS:
        return "it is given too many descriptors"
    if command.kind == "script" and not _is_source(os.path.join(folder, command.target)):
        return "the program is no Python source file"
    if hints.prepares_for_torch(command, folder):
        return "it seems to set something up before it imports torch"
    return ""


def _has_own_options() -> bool:
    """`multiprocessing` repeats this interpreter's options. Those that come from variables are no obstacle."""
    words = getattr(sys, "orig_argv", None) or processes.command_line(os.getpid()).split()
    return words[1:2] not in (["-c"], ["-m"], ["-u"]) and "".join(words[1:2]).startswith("-")


def _request(
    command: PythonCommand,
    name: str,
    env: dict[str, str],
    folder: str,
    args: Sequence[Any],
    pickled: bytes | None,
) -> tuple[ProgramRequest, list[int]]:
    given = {own: fd if fd >= 0 else own for own, fd in enumerate((args[6], args[9], args[11]))}
    given.update({fd: fd for fd in args[3] if fd != args[13] and fd not in given})
    group = args[16] if sys.version_info >= (3, 11) and args[16] >= 0 else os.getpgrp()
    request = ProgramRequest(
        command, env, folder, tuple(given), None if args[15] else group, os.getpid(), name, ()
    )
    spawn = entry.read_spawn(pickled) if pickled and command.tracker_fd is not None else None
    request, fds = (
        replace(request, ignored_signals=processes.ignored_signals(), spawn=spawn),
        list(given.values()),
    )
    return hints.completed(request, fds), fds


def _start(request: ProgramRequest, fds: list[int]) -> ProgramStarted | Refused:
    if not request.base and not request.key:
        return Refused("it was not known to import anything slow; the next one may start warm")
    if why := _state.cold.get(request.key):
        return Refused(why)
    traits = _traits(request.env)
    fitting = [known for known in _state.parents if known.traits == traits]
    for snapshot in [known for known in fitting if known.key and known.key == request.key]:
        if isinstance(answer := _ask(snapshot, request, fds)[0], ProgramStarted):
            return answer
    for base in [known for known in fitting if known.pid]:
        answer = _start_from(base, request, fds)
        if isinstance(answer, ProgramStarted) or answer.is_final:
            return answer
    return _start_from(_new_interpreter(request), request, fds)


def _start_from(base: _Parent, request: ProgramRequest, fds: list[int]) -> ProgramStarted | Refused:
    if request.key and request.key not in base.spent:
        answer, received = _ask(base, replace(request, records=True), [])
        if isinstance(answer, Refused):
            return answer
        assert isinstance(answer, RecordingBegan)
        with socket.socket(fileno=received[0]) as reports:
            last = _follow(reports, answer.pid, request.key, base.traits)
        if isinstance(last, Refused):
            _state.cold[request.key] = last.why
            return last
        if last and isinstance(answer := _ask(last, request, fds)[0], ProgramStarted):
            return answer
        base.spent.add(request.key)
    answer = _ask(base, request, fds)[0]
    assert isinstance(answer, (ProgramStarted, Refused))
    return answer


def _follow(
    reports: socket.socket, recorder: int, key: str, traits: list[object]
) -> _Parent | Refused | None:
    """Returns the last snapshot. An import that waits, perhaps for this very process, ends the recording."""
    last, deadline, ticks = None, monotonic() + _IMPORT_SECONDS, 0
    poll = select.poll()
    poll.register(reports, select.POLLIN)
    try:
        while monotonic() < deadline:
            if not poll.poll(_IDLE_SECONDS * 1000):
                earlier, ticks = ticks, getattr(processes.look_up(recorder), "cpu_ticks", 0)
                if ticks - earlier < _IDLE_TICKS:
                    break
                continue
            message, received = parent.receive(reports)
            if isinstance(message, Refused):
                recorder = 0
                if last:
                    _drop(last)
                return message
            assert isinstance(message, Snapshot)
            if last:
                _drop(last)
            last, recorder, ticks = (
                _add(socket.socket(fileno=received[0]), traits, key=key),
                message.recorder,
                0,
            )
    except (OSError, EOFError):
        recorder = 0  # it has ended
    finally:
        if recorder:
            with contextlib.suppress(ProcessLookupError):
                posix.kill(recorder, signal.SIGKILL)
    return last


def _ask(known: _Parent, request: ProgramRequest, fds: list[int]) -> tuple[Answer, list[int]]:
    try:
        if os.fstat(known.connection.fileno()).st_ino != known.inode:
            raise EOFError
        with processes.adopting_orphans():
            parent.send(known.connection, request, fds)
            answer, received = parent.receive(known.connection)
    except BaseException as error:  # whatever it is, an answer may now be out of turn
        _drop(known)
        if not isinstance(error, (OSError, EOFError)):
            raise
        return Refused("its warm parent has gone"), []
    assert not isinstance(answer, ProgramRequest)
    if not isinstance(answer, Refused):
        _state.parents.sort(key=lambda other: other is not known)
    return answer, received


def _new_interpreter(request: ProgramRequest) -> _Parent:
    """It starts in the child's environment, and inherits this thread's traits."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [*boot.command(sys.executable, "ci_lib.warm.parent"), str(theirs.fileno())]
    env, nothing = {**request.env, hash_seeds.CHOSEN: "1"}, subprocess.DEVNULL
    with theirs:
        process = _POPEN(
            command, env=env, pass_fds=[theirs.fileno()], stdin=nothing, stdout=nothing, stderr=nothing
        )
    process.returncode = 0  # or the object would complain that it is still running
    return _add_base(ours, process.pid, request.env)


def _add_base(connection: socket.socket, pid: int, env: Mapping[str, str]) -> _Parent:
    _give_way_to_looks()
    return _add(connection, _traits(env), pid=pid)


def _add(connection: socket.socket, traits: list[object], pid: int = 0, key: str = "") -> _Parent:
    connection.setblocking(True)
    connection.set_inheritable(False)
    added = _Parent(connection, os.fstat(connection.fileno()).st_ino, traits, pid, key)
    _state.parents.insert(0, added)
    alike = [known for known in _state.parents if bool(known.pid) == bool(pid)]
    for oldest in alike[_MAX_BASES if pid else _MAX_SNAPSHOTS :]:
        _drop(oldest)
    return added


def _drop(known: _Parent) -> None:
    known.close()
    if known in _state.parents:
        _state.parents.remove(known)
        if known.pid:
            _end(known.pid)


def _is_source(file: str) -> bool:
    return os.path.isfile(file) and os.access(file, os.R_OK) and not file.endswith((".pyc", ".zip", ".pyz"))


def _traits(env: Mapping[str, str]) -> list[object]:
    """What else a child inherits from whoever starts it."""
    with open("/proc/thread-self/status") as status, open("/proc/self/limits") as limits:
        lines = [line for line in status if line.startswith(_INHERITED)]
        namespaces = [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("net", "mnt", "user")]
        return [env.get(hash_seeds.VARIABLE), os.getsid(0), os.nice(0), limits.read(), *namespaces, *lines]


def _give_way_to_looks() -> None:
    """A test that lists its children or descriptors, or waits for them all, must not find a warm parent."""
    if hasattr(os.wait, "is_yielding"):
        return
    sys.addaudithook(imports.as_importlibs_own(_dismiss_before_a_listing))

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


def _dismiss_before_a_listing(event: str, args: tuple[Any, ...]) -> None:
    if event in ("os.system", "os.posix_spawn"):
        _dismiss_before_another_program()
    elif event in ("open", "os.listdir", "os.scandir") and _state.own_children:
        path = os.fsdecode(args[0]) if isinstance(args[0], (str, bytes, os.PathLike)) else ""
        is_of_process = path.startswith("/proc/") and path.endswith(("/children", "/fd"))
        is_ours = watching.module_of(sys._getframe(1)).startswith("ci_lib.")
        if (is_of_process or path.rstrip("/") == "/proc") and not is_ours:
            dismiss_parents()


def _dismiss_before_another_program() -> None:
    """We cannot watch a program that is not this Python, so any such program may be listing processes."""
    if _state.own_children and watching.may_act_for_a_test():
        dismiss_parents()
