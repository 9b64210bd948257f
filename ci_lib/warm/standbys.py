"""Standbys let one launcher after another use the same warm parents for its ranks.

A launcher is a program that is known to start Python programs, such as torchrun. A process can adopt only its own
descendants, so a launcher's warm parents must be below it. The first launcher therefore forks a line of idle copies
of itself, and keeps its warm parents below the last:

    test ─ launcher ─ standby ─ standby ─ … ─ warm parents

When the launcher exits, the test adopts the first standby, which then becomes the test's next launcher. If any step
of that fails, the line ends with its connections, and the next launcher forks a new one.
"""

from __future__ import annotations

import contextlib
import os
import posix
import select
import signal
import socket
from collections.abc import Callable, Sequence
from typing import NoReturn

from ci_lib.linux import processes
from ci_lib.linux.clock import monotonic, sleep
from ci_lib.model.ipc.gang_files import HANDOVER_SIGNAL
from ci_lib.warm import fork_safety, imports, messages, pool
from ci_lib.warm.messages import Inheritance, Successor
from ci_lib.warm.pool import Kind, Parent, Traits

_STANDBYS = 12  # each costs a fork, and spares one import of torch
_ANSWER_SECONDS, _EXIT_SECONDS = 0.5, 2.0

Serve = Callable[[socket.socket], NoReturn]


# The test's side


def connect_launcher(traits: Traits) -> socket.socket | None:
    """Return the connection on which a new launcher may offer its successor, if this process can hear of that."""
    try:
        signal.signal(HANDOVER_SIGNAL, _adopt_successors)
    except ValueError:  # only the main thread may set a handler
        return None
    ours, theirs = messages.pair()
    pool.add(Kind.LAUNCHER, ours, traits)
    return theirs


def _adopt_successors(*_: object) -> None:
    if not pool.lock.acquire(blocking=False):
        return
    try:
        for launcher in pool.of_kind(Kind.LAUNCHER):
            if launcher.is_connected and _has_message(launcher.connection, 0):
                with contextlib.suppress(OSError, EOFError):
                    _adopt_successor_of(launcher)
                pool.forget(launcher)
    finally:
        pool.lock.release()


def _adopt_successor_of(launcher: Parent) -> None:
    """This process adopts orphans only while the launcher exits, or it would get those that the test leaves."""
    successor, (fd,) = messages.receive(launcher.connection)
    assert isinstance(successor, Successor)
    with socket.socket(fileno=fd) as connection:
        with processes.adopting_orphans():
            messages.send(launcher.connection, successor)
            deadline = monotonic() + _EXIT_SECONDS
            while not _is_own_child(successor.pid) and monotonic() < deadline:
                sleep(0.002)
        if _is_own_child(successor.pid):
            pool.add(Kind.STANDBY, connection.dup(), launcher.traits, successor.pid)


def _is_own_child(pid: int) -> bool:
    try:
        posix.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_message(connection: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


# The launcher's side


def fork_line(closing: Sequence[int], serve_as_standby: Serve, serve_as_parent: Serve) -> None:
    """Fork the standbys and a warm parent below them. They do not hold the descriptors in `closing`."""
    traits = pool.present_traits(imports.START_ENV)
    to_parent, of_parent = messages.pair()
    below, above = messages.pair()
    if pid := os.fork():
        of_parent.close()
        above.close()
        pool.add(Kind.BASE, to_parent, traits)
        pool.add(Kind.SUCCESSOR, below, traits, pid)
        return
    try:
        for fd in (to_parent.detach(), below.detach(), *closing):
            os.close(fd)
        for _ in range(_STANDBYS):
            pool.step_aside()
            below, of_next = messages.pair()
            if pid := os.fork():
                of_next.close()
                of_parent.close()
                pool.add(Kind.SUCCESSOR, below, traits, pid)
                _inherit_parents(above)
                serve_as_standby(above)
            above.close()
            below.close()
            above = of_next
        above.close()
        serve_as_parent(of_parent)
    finally:
        os._exit(1)  # it must not return into the launcher


def _inherit_parents(launcher: socket.socket) -> None:
    """Wait until the process above has run as a launcher, and take over its warm parents."""
    inheritance, fds = messages.receive(launcher)
    assert isinstance(inheritance, Inheritance)
    for (kind, traits, key, failed_keys), fd in zip(inheritance.parents, fds):
        pool.add(kind, socket.socket(fileno=fd), traits, key=key).failed_keys = failed_keys


def hand_over() -> None:
    """As a launcher's last act, offer its first standby to the test, and wait until that is ready to adopt it."""
    test = next(iter(pool.of_kind(Kind.STARTER)), None)
    successor = next(iter(pool.of_kind(Kind.SUCCESSOR)), None)
    parents = [*pool.of_kind(Kind.BASE), *pool.of_kind(Kind.SNAPSHOT)][::-1]
    if not test or not successor or not all(known.is_connected for known in (test, successor, *parents)):
        return
    with contextlib.suppress(OSError):
        _end_resource_tracker()
        if [child.pid for child in processes.children(posix.getpid())] != [successor.pid]:
            return  # the test would adopt the others too
        described = tuple((parent.kind, parent.traits, parent.key, parent.failed_keys) for parent in parents)
        messages.send(
            successor.connection, Inheritance(described), [parent.connection.fileno() for parent in parents]
        )
        messages.send(test.connection, Successor(successor.pid), [successor.connection.fileno()])
        if processes.ask(posix.getppid(), HANDOVER_SIGNAL):
            _has_message(test.connection, _ANSWER_SECONDS)


def _end_resource_tracker() -> None:
    """The tracker of `multiprocessing` would end just after this process. Let it end just before."""
    tracker = fork_safety.resource_tracker()
    if (pid := tracker.get("_pid")) and tracker["_fd"] is not None:
        posix.close(tracker["_fd"])
        deadline = monotonic() + _ANSWER_SECONDS
        while not posix.waitpid(pid, os.WNOHANG)[0] and monotonic() < deadline:
            sleep(0.002)
