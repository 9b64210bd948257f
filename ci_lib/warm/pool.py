"""The warm parents that this process can ask for children. They end before a test could find them."""

from __future__ import annotations

import contextlib
import enum
import fcntl
import os
import posix
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ci_lib.linux import processes
from ci_lib.warm import hash_seeds, imports, messages, watching
from ci_lib.warm.messages import Message, Refused, Stopped

_INHERITED = ("Umask", "Uid", "Gid", "Groups", "SigBlk", "Cpus_allowed:", "NoNewPrivs", "Seccomp", "Cap")
_MAX_SNAPSHOTS, _MAX_OF_OTHER_KINDS = 24, 6
LOW_DESCRIPTORS = 100  # a child's own are likely to be among these


class Kind(enum.Enum):
    BASE = "has imported only modules of the base"
    SNAPSHOT = "has run a program's first imports"
    # The others are connections that `standbys` keeps.
    STANDBY = "will itself become the next launcher that this process starts"
    LAUNCHER = "is a running child, which may offer a standby when it exits"
    STARTER = "has started this launcher"
    KEEPER = "has started this test process"
    SUCCESSOR = "is this process's first standby"


@dataclass(frozen=True)
class Traits:
    """What a process passes on to its children, and a fork of a warm parent cannot take on later."""

    hash_seed: str | None
    inherited: tuple[object, ...]


@dataclass(eq=False)
class Parent:
    kind: Kind
    connection: socket.socket
    inode: int  # of the socket, whose descriptor a test may close and use again
    traits: Traits
    pid: int = 0  # if it is this process's own child; it then leads a process group
    key: str = ""  # of what a snapshot has done, or of the launchers that a standby can become
    why_last: str = ""  # why nothing can be recorded beyond this snapshot
    failed_keys: dict[str, str] = field(default_factory=dict)  # why their recording gave no snapshot

    @property
    def is_connected(self) -> bool:
        try:
            return os.fstat(self.connection.fileno()).st_ino == self.inode
        except OSError:
            return False


_parents: list[Parent] = []  # the one that was used last comes first
cold_keys: dict[str, str] = {}  # why the base does not suit the first imports that have this key
stops: dict[str, Stopped] = {}  # where an earlier recording of each key has ended
lock = threading.RLock()
why_dismissed = ""
_has_had_launchers = False


def present_traits(env: Mapping[str, str]) -> Traits:
    """Return the traits of a child that this thread would start now."""
    with open("/proc/thread-self/status") as status, open("/proc/self/limits") as limits:
        lines = [line for line in status if line.startswith(_INHERITED)]
        namespaces = [os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("net", "mnt", "user")]
        inherited = (os.getsid(0), os.nice(0), limits.read(), *namespaces, *lines)
    return Traits(env.get(hash_seeds.VARIABLE), inherited)


def of_kind(kind: Kind, traits: Traits | None = None) -> list[Parent]:
    return [parent for parent in _parents if parent.kind is kind and traits in (None, parent.traits)]


def add(kind: Kind, connection: socket.socket, traits: Traits, pid: int = 0, key: str = "") -> Parent:
    global _has_had_launchers
    _has_had_launchers |= kind is Kind.LAUNCHER
    _hide_from_tests()
    with contextlib.suppress(OSError):  # a standby's numbers must be free for the program that it becomes
        moved = fcntl.fcntl(connection.fileno(), fcntl.F_DUPFD_CLOEXEC, LOW_DESCRIPTORS)
        connection.close()
        connection = socket.socket(fileno=moved)
    connection.setblocking(True)
    connection.set_inheritable(False)
    added = Parent(kind, connection, os.fstat(connection.fileno()).st_ino, traits, pid, key)
    _parents.insert(0, added)
    for oldest in of_kind(kind)[_MAX_SNAPSHOTS if kind is Kind.SNAPSHOT else _MAX_OF_OTHER_KINDS :]:
        drop(oldest)
    return added


def ask(parent: Parent, request: Message, fds: Sequence[int] = ()) -> tuple[Message, list[int]]:
    """Return the parent's answer. If it forks a child meanwhile, this process adopts that."""
    try:
        if not parent.is_connected:
            raise EOFError
        with processes.adopting_orphans():
            messages.send(parent.connection, request, fds)
            answer, received = messages.receive(parent.connection)
    except BaseException as error:  # whatever it is, an answer may now be out of turn
        drop(parent)
        if not isinstance(error, (OSError, EOFError)):
            raise
        return Refused("its warm parent has gone"), []
    if not isinstance(answer, Refused) and parent in _parents:
        _parents.remove(parent)
        _parents.insert(0, parent)
    return answer, received


def forget(parent: Parent) -> None:
    """Close the connection to the parent, and leave its process alone."""
    with contextlib.suppress(OSError):
        parent.connection.close() if parent.is_connected else parent.connection.detach()
    if parent in _parents:
        _parents.remove(parent)


def drop(parent: Parent) -> None:
    """End the parent. One that is not our own child ends when its connection does."""
    is_own_child = parent.pid and parent in _parents
    forget(parent)
    if is_own_child:
        _end(parent.pid)


def _end(child: int) -> None:
    for kill in (posix.killpg, posix.kill):  # its snapshots are in its group
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        posix.waitpid(child, 0)


def dismiss_parents(why: str = "") -> None:
    """End them all. Later children start from a new interpreter, for this reason."""
    global why_dismissed
    with lock:
        if any(parent.kind in (Kind.BASE, Kind.STANDBY) for parent in _parents):
            why_dismissed = why
        for parent in list(_parents):
            drop(parent)


def _dismiss_and_leave_no_trace(why: str) -> None:
    """This process may also have adopted the standby of a launcher that ended while it was asking for a child."""
    with lock:
        dismiss_parents(why)
        for child in processes.children(posix.getpid()) if _has_had_launchers else ():
            if child.name == processes.WARM_PARENT_NAME:
                _end(child.pid)


def _forget_all() -> None:
    global lock, why_dismissed
    lock, why_dismissed = threading.RLock(), ""
    cold_keys.clear()
    stops.clear()
    for parent in list(_parents):
        forget(parent)


os.register_at_fork(after_in_child=_forget_all)


def step_aside() -> None:
    """Call this in a new warm parent or standby, so that it holds no pipe open and gets no test's signals."""
    os.setpgid(0, 0)
    processes.set_name(processes.WARM_PARENT_NAME)
    close_streams()


def close_streams() -> None:
    with open(os.devnull, "r+") as nothing:
        for fd in (0, 1, 2):
            os.dup2(nothing.fileno(), fd)


def _hide_from_tests() -> None:
    """A test that lists its children or descriptors, or waits for any child, must not find a warm parent."""
    if hasattr(os.wait, "dismisses_parents"):
        return
    sys.addaudithook(imports.as_importlibs_own(_dismiss_before_a_listing))

    def dismissing(wait: Any, is_for_any_child: Callable[..., bool]) -> Any:
        def dismiss_and_wait(*args: Any, **kwargs: Any) -> Any:
            if is_for_any_child(*args) and _parents:
                _dismiss_and_leave_no_trace("a test waited for any child")
            return wait(*args, **kwargs)

        dismiss_and_wait.dismisses_parents = True  # type: ignore[attr-defined]
        return dismiss_and_wait

    os.wait = dismissing(os.wait, lambda *_: True)
    os.wait3 = dismissing(os.wait3, lambda *_: True)
    os.wait4 = dismissing(os.wait4, lambda target=0, *_: target == -1)
    os.waitpid = dismissing(os.waitpid, lambda target=0, *_: target == -1)
    os.waitid = dismissing(os.waitid, lambda kind, *_: kind == os.P_ALL)


def _dismiss_before_a_listing(event: str, args: tuple[Any, ...]) -> None:
    if event in ("os.system", "os.posix_spawn"):
        dismiss_before_another_program()
    elif event in ("open", "os.listdir", "os.scandir") and _parents:
        path = os.fsdecode(args[0]) if isinstance(args[0], (str, bytes, os.PathLike)) else ""
        is_of_process = path.startswith("/proc/") and path.endswith(("/children", "/fd"))
        is_ours = watching.module_of(sys._getframe(1)).startswith("ci_lib.")
        if (is_of_process or path.rstrip("/") == "/proc") and not is_ours:
            _dismiss_and_leave_no_trace("a test listed processes or descriptors")


def dismiss_before_another_program() -> None:
    """We cannot watch a program that is not this Python, so any such program may be listing processes."""
    if _parents and watching.may_act_for_a_test():
        _dismiss_and_leave_no_trace("a test started a program that is not this Python")
