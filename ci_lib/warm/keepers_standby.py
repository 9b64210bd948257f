"""A keeper's part in `standbys`: one test file after another gets the same warm parents for its children."""

from __future__ import annotations

import contextlib
import os
import posix
import signal
import socket

from ci_lib.linux import processes
from ci_lib.linux.channel import Channel
from ci_lib.model.ipc.protocol import Task
from ci_lib.warm import messages, parent, pool, standbys
from ci_lib.warm.messages import ProgramStarted, Successor
from ci_lib.warm.pool import Kind

_ANSWER_SECONDS = 10.0


class KeepersStandby:
    """The keeper makes it, and each of its forks calls `begin` on its own copy."""

    def __init__(self) -> None:
        self._keeper = posix.getpid()
        self.pid = 0  # of the standby, which a sweep spares with all that is below it
        self._standby: socket.socket | None = None
        self._offers: tuple[socket.socket, socket.socket] | None = (
            None  # from the test process that is running
        )

    def take_task(self, task: Task, channel: int) -> int:
        """Return the pid of the standby if that runs the task. Otherwise the keeper forks a process for it."""
        if not task.standbys:
            return 0
        self._close_offers()
        self._offers = messages.pair()
        standby, pid, self._standby, self.pid = self._standby, self.pid, None, 0
        if not standby:
            return 0
        with standby, contextlib.suppress(OSError, EOFError):
            messages.send(standby, task, [channel, self._offers[1].fileno()])
            if standbys.has_message(standby, _ANSWER_SECONDS):
                messages.receive(standby)
                return pid
        if standbys.is_own_child(pid):
            processes.send(pid, signal.SIGKILL)
        return 0

    def adopt(self) -> None:
        """Call it before a sweep, to keep the standby of a test process that has exited in order."""
        if self._offers and standbys.has_message(self._offers[0], 0):
            successor, (fd,) = messages.receive(self._offers[0])
            assert isinstance(successor, Successor)
            self._standby, self.pid = socket.socket(fileno=fd), successor.pid
        self._close_offers()
        if self._standby and not standbys.is_own_child(self.pid):
            self._standby.close()
            self._standby, self.pid = None, 0

    def begin(self, task: Task, channel: Channel) -> tuple[Task, Channel]:
        """Return in this fork, and later in each of its standbys, with the task that it is to run."""
        if self._standby:
            self._standby.close()
        if not task.standbys or not self._offers:
            self._close_offers()
            return task, channel
        self._offers[0].close()
        offers, fd = self._offers[1], os.dup(channel.fileno())
        channel.close()
        with open("/proc/self/comm") as file:
            name = file.read().rstrip("\n")
        while True:
            pool.add(Kind.KEEPER, offers, pool.present_traits({}))
            count = min(task.standbys, standbys.MOST_STANDBYS)
            if not (order := standbys.fork_standby(count, [fd], parent.start_parent)):
                return task, Channel(fd)
            assert isinstance(order.message, Task)
            task, fd, offers = order.message, order.fds[0], socket.socket(fileno=order.fds[1])
            processes.die_with_parent()
            if posix.getppid() != self._keeper:
                os._exit(1)
            processes.set_name(name)
            with order.connection:
                messages.send(order.connection, ProgramStarted(posix.getpid()))

    def _close_offers(self) -> None:
        for end in self._offers or ():
            end.close()
        self._offers = None
