"""Standbys let one process after another use the same warm parents for its children.

A process can adopt only its own descendants, so its warm parents must be below it. To be below the next process as
well, they need that one to exist before them. So a process that is expected to start children first forks an idle
copy of itself, its *standby*. When it needs a warm parent, that copy forks a line of further ones, and the last
of them starts the parent:

    starter ─ process ─ standby ─ standby ─ … ─ warm parents

When the process exits, its starter adopts the first standby, which then becomes the next such process. If any step
of that fails, the line ends with its connections, and the next process forks a new one.

The starter is a test, whose process is a *launcher* such as torchrun, or a keeper, whose process runs a test file.
"""

from __future__ import annotations

import contextlib
import os
import posix
import select
import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ci_lib.linux import processes
from ci_lib.linux.clock import monotonic, sleep
from ci_lib.model.ipc.gang_files import HANDOVER_SIGNAL
from ci_lib.warm import fork_safety, imports, messages, pool
from ci_lib.warm.messages import Inheritance, Message, StartParent, Successor
from ci_lib.warm.pool import Kind, Parent, Traits

MOST_STANDBYS = 16  # in one line. Each costs a fork, and spares an import of torch.
_MOST_LAUNCHERS = 4  # at once. More are the workers of a pool, of which few start children.
_MOST_INHERITED = 12  # snapshots. Each holds memory, and most are of use to only one test file.
_ANSWER_SECONDS, _EXIT_SECONDS = 0.5, 2.0


@dataclass(frozen=True)
class Order:
    """What a standby is to become. The starter waits for an answer on the connection."""

    connection: socket.socket
    message: Message
    fds: list[int]


# A test's side


def connect_launcher(traits: Traits, key: str) -> socket.socket | None:
    """Return the connection on which a new launcher may offer its successor, if this process can hear of that."""
    _adopt_successors()
    if len(pool.of_kind(Kind.LAUNCHER)) >= _MOST_LAUNCHERS:
        return None
    try:
        signal.signal(HANDOVER_SIGNAL, _adopt_successors)
    except ValueError:  # only the main thread may set a handler
        return None
    ours, theirs = messages.pair()
    pool.add(Kind.LAUNCHER, ours, traits, key=key)
    return theirs


def _adopt_successors(*_: object) -> None:
    if not pool.lock.acquire(blocking=False):
        return
    try:
        for launcher in pool.of_kind(Kind.LAUNCHER):
            if not launcher.is_connected or has_message(launcher.connection, 0):
                with contextlib.suppress(OSError, EOFError):
                    if launcher.is_connected:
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
            while not is_own_child(successor.pid) and monotonic() < deadline:
                sleep(0.002)
        if is_own_child(successor.pid):
            pool.add(Kind.STANDBY, connection.dup(), launcher.traits, successor.pid, launcher.key)


def is_own_child(pid: int) -> bool:
    try:
        posix.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def has_message(connection: socket.socket, seconds: float) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


# The standbys' side


def fork_standby(
    count: int, closing: Sequence[int], start_parent: Callable[[socket.socket, StartParent], None]
) -> Order | None:
    """Return nothing in this process. In each of `count` standbys, return its order once it has one.

    They do not hold the descriptors in `closing`. The end of their line calls `start_parent`, which answers.
    """
    above = None if pool.of_kind(Kind.SUCCESSOR) else _fork_below(closing)
    if above is None:
        return None
    try:
        while True:
            message, fds = messages.receive(above)
            if isinstance(message, Inheritance):
                for (kind, traits, key, *limits), fd in zip(message.parents, fds):
                    added = pool.add(kind, socket.socket(fileno=fd), traits, key=key)
                    added.why_last, added.failed_keys = limits
            elif not isinstance(message, StartParent):
                if not count:  # it is the end of the line, and has no standby to keep the parents for
                    break
                return Order(above, message, fds)
            elif not count:
                start_parent(above, message)
            elif not pool.of_kind(Kind.SUCCESSOR) and (own := _fork_below([])):
                above.close()
                above, count = own, count - 1
            else:
                answer, fds = pool.ask(pool.of_kind(Kind.SUCCESSOR)[0], message)
                messages.send(above, answer, fds)
                for fd in fds:
                    os.close(fd)
    except BaseException:  # its connection has ended, most likely
        pass
    posix._exit(1)  # it must not return into the process that it was forked from


def _fork_below(closing: Sequence[int]) -> socket.socket | None:
    """Return only in the fork its connection to this process."""
    below, above = messages.pair()
    if pid := fork_safety.fork():
        above.close()
        pool.add(Kind.SUCCESSOR, below, pool.present_traits({}), pid)
        return None
    for fd in (below.detach(), *closing):
        posix.close(fd)
    pool.step_aside()
    imports.on_parent()
    return above


# The exiting process's side


def hand_over() -> None:
    """As this process's last act, offer its first standby to its starter."""
    starter = next(iter((*pool.of_kind(Kind.STARTER), *pool.of_kind(Kind.KEEPER))), None)
    successor = next(iter(pool.of_kind(Kind.SUCCESSOR)), None)
    if not starter or not successor or not pool.lock.acquire(blocking=False):
        return
    parents = [base for base in pool.of_kind(Kind.BASE) if not base.pid]  # those below the standbys
    parents += pool.of_kind(Kind.SNAPSHOT)[:_MOST_INHERITED]
    if not parents or not all(known.is_connected for known in (starter, successor, *parents)):
        return
    with contextlib.suppress(OSError):
        if starter.kind is Kind.STARTER:
            _end_resource_tracker()
            for own in (*pool.of_kind(Kind.STANDBY), *(base for base in pool.of_kind(Kind.BASE) if base.pid)):
                pool.drop(own)
            if [child.pid for child in processes.children(posix.getpid())] != [successor.pid]:
                return  # the test would adopt the others too
        parents.reverse()
        described = tuple((p.kind, p.traits, p.key, p.why_last, p.failed_keys) for p in parents)
        messages.send(
            successor.connection, Inheritance(described), [parent.connection.fileno() for parent in parents]
        )
        messages.send(starter.connection, Successor(successor.pid), [successor.connection.fileno()])
        # A keeper always adopts orphans. A test must be ready for it.
        if starter.kind is Kind.STARTER and processes.ask(posix.getppid(), HANDOVER_SIGNAL):
            has_message(starter.connection, _ANSWER_SECONDS)


def _end_resource_tracker() -> None:
    """The tracker of `multiprocessing` would end just after this process. Let it end just before."""
    tracker = fork_safety.resource_tracker()
    if (pid := tracker.get("_pid")) and tracker["_fd"] is not None:
        posix.close(tracker["_fd"])
        deadline = monotonic() + _ANSWER_SECONDS
        while not posix.waitpid(pid, os.WNOHANG)[0] and monotonic() < deadline:
            sleep(0.002)
