"""Serves the `spawn` start method from a warm parent, with `spawn`'s meaning intact.

The warm parent is forked before any of the user's code is imported, so it holds none of their
state. It forks twice for each child, and the test process adopts the orphan: the child is then
truly its own, and `multiprocessing` waits for it and signals it as ever. Whenever the result could
differ from a fresh interpreter, it is one.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing import util
from typing import Any

from ci_lib.linux import processes
from ci_lib.worker.forking import fast_exit, fork_safety

_MAX_FDS = 250  # what one message can carry
_MAX_REQUEST = 150_000
_INHERITED = ("Umask", "Uid", "Gid", "Groups", "SigBlk", "SigIgn", "Cpus_allowed", "NoNewPrivs", "Seccomp")


@dataclass(frozen=True)
class _Request:
    code: str
    fds: tuple[int, ...]  # the numbers that the descriptors sent with it must have
    env: dict[str, str]
    folder: str
    group: int


def start_parent() -> None:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    pid = os.fork()
    if pid == 0:
        ours.close()
        processes.die_with_parent()
        os.setpgid(0, 0)  # out of the way of a test that signals its own group
        fast_exit.run_then_exit(functools.partial(_serve, theirs))
    theirs.close()
    util.spawnv_passfds = _Spawner(ours, util.spawnv_passfds)
    _give_way_to_reaping(ours, pid)


def _give_way_to_reaping(parent: socket.socket, pid: int) -> None:
    """A test that waits for all its children must not wait for this one. Later ones then start cold."""
    owner = os.getpid()

    def yielding(wait: Any, is_for_any: Callable[..., bool]) -> Any:
        def yielding_wait(*args: Any, **kwargs: Any) -> Any:
            if is_for_any(*args) and parent.fileno() >= 0 and os.getpid() == owner:
                parent.close()
                with contextlib.suppress(ChildProcessError, ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
            return wait(*args, **kwargs)

        return yielding_wait

    os.wait, os.wait3 = (yielding(wait, lambda *_: True) for wait in (os.wait, os.wait3))
    os.waitpid, os.wait4 = (
        yielding(wait, lambda target=0, *_: target == -1) for wait in (os.waitpid, os.wait4)
    )
    os.waitid = yielding(os.waitid, lambda kind, *_: kind == os.P_ALL)


class _Spawner:
    def __init__(self, parent: socket.socket, cold: Callable[..., int]) -> None:
        self._parent, self._cold, self._lock = parent, cold, threading.Lock()
        self._env, self._traits = _environment(), _traits()
        self._interpreter = [sys.executable, *util._args_from_interpreter_flags()]  # type: ignore[attr-defined]

    def __call__(self, path: Any, args: Sequence[Any], passfds: Sequence[int]) -> int:
        *interpreter, _, code, mode = map(os.fsdecode, args)
        if mode == "--multiprocessing-fork" and interpreter == self._interpreter:
            with contextlib.suppress(OSError, ValueError):
                env, fds = _environment(), tuple({0, 1, 2, *map(int, passfds)})
                is_same = _traits() == self._traits and not fork_safety.is_outdated(self._env, env)
                request = pickle.dumps(_Request(code, fds, env, os.getcwd(), os.getpgrp()))
                if is_same and len(fds) <= _MAX_FDS and len(request) <= _MAX_REQUEST:
                    return self._ask(request, fds)
        return self._cold(path, args, passfds)

    def _ask(self, request: bytes, fds: Sequence[int]) -> int:
        with self._lock:
            processes.adopt_orphans()
            try:
                socket.send_fds(self._parent, [request], fds)
                return int(self._parent.recv(32))
            finally:
                processes.adopt_orphans(False)


def _environment() -> dict[str, str]:
    """As `exec` would pass it on: native code changes it behind the back of `os.environ`."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(processes.libc, "environ")
    found: dict[str, str] = {}
    index = 0
    while entry := entries[index]:
        name, _, value = os.fsdecode(entry).partition("=")
        found[name], index = value, index + 1
    return found


def _traits() -> list[object]:
    """What else a child inherits from whoever starts it."""
    with open("/proc/thread-self/status") as status, open("/proc/self/limits") as limits:
        lines = [line for line in status if line.startswith(_INHERITED)]
        return [
            os.getpid(),
            os.getsid(0),
            os.nice(0),
            os.readlink("/proc/self/ns/net"),
            limits.read(),
            *lines,
        ]


def _serve(connection: socket.socket) -> None:
    processes.set_name(processes.WARM_PARENT_NAME)
    while True:
        data, fds, _, _ = socket.recv_fds(connection, _MAX_REQUEST, _MAX_FDS)
        if not data:
            os._exit(0)
        pids, pid_writer = os.pipe()
        middle = os.fork()
        if middle == 0:
            child = os.fork()
            if child == 0:
                for fd in (pids, pid_writer, connection.detach()):
                    os.close(fd)
                return _become(pickle.loads(data), fds)
            os.write(pid_writer, str(child).encode())
            os._exit(0)
        for fd in (pid_writer, *fds):
            os.close(fd)
        # Only now has the child changed parents. It waits for its orders, so it has noticed nothing.
        os.waitpid(middle, 0)
        connection.send(os.read(pids, 32) or b"failed")
        os.close(pids)


def _become(request: _Request, fds: Sequence[int]) -> None:
    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(*request.fds, *fds) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(out_of_the_way, request.fds):
        os.dup2(fd, number)
        os.close(fd)
    processes.set_name(os.path.basename(sys.executable))
    os.setpgid(0, request.group)
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.env)
    tempfile.tempdir = None
    # Python's own generator is reseeded by any fork.
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed()
    sys.modules["torch"].default_generator.seed()
    sys.argv = ["-c", "--multiprocessing-fork"]
    exec(request.code, {"__name__": "__main__"})
