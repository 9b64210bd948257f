"""A keeper forks on request, reports exits, and leaves nothing behind when the supervisor goes."""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import select
import signal
import socket
from collections.abc import Iterator
from dataclasses import replace

from ci_lib.linux import clock, memory, processes
from ci_lib.linux.channel import Channel
from ci_lib.model.errors import explain
from ci_lib.model.ipc.protocol import Compact, Exited, Finish, Fork, Forked, Ping, Sweep, Swept, Task
from ci_lib.model.text import headline
from ci_lib.warm import warm_start

# Cancelling a CI job signals every process in it. A keeper stays to sweep.
_OUTLIVED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def serve(channel: Channel) -> tuple[Task, Channel] | Finish | None:
    """Return in each forked child with its task, and in the keeper when it is told to finish or is hung up on."""
    standby = warm_start.KeepersStandby()
    served = _KeeperLoop(channel, standby).serve()
    return standby.begin(*served) if isinstance(served, tuple) else served


class _KeeperLoop:
    def __init__(self, channel: Channel, standby: warm_start.KeepersStandby) -> None:
        self._channel, self._standby = channel, standby
        self._serials: dict[int, int] = {}  # of living children, by pid
        self._store_port = 0

    def serve(self) -> tuple[Task, Channel] | Finish | None:
        processes.adopt_orphans()
        processes.die_with_parent(False)
        gc.freeze()
        with _woken_by_children() as wakeups:
            while self._channel.messages or not self._channel.ended:
                if not self._channel.messages:
                    ready, _, _ = select.select([self._channel.fileno(), wakeups], [], [])
                    if wakeups in ready:
                        os.read(wakeups, 4096)
                        self._reap()
                    self._channel.read(wait=False)
                    continue
                message = self._channel.messages.popleft()
                if isinstance(message, Sweep):
                    self._channel.send(
                        self._sweep(tuple(self._serials)) if message.only_orphans else self._sweep_gang()
                    )
                elif isinstance(message, Ping):
                    self._channel.send(Swept())
                elif isinstance(message, Compact):
                    memory.use_huge_pages()
                elif isinstance(message, Fork) and (child := self._fork(message)):
                    return child
                elif isinstance(message, Finish):
                    self._sweep(())
                    return message
            self._sweep(())
        return None

    def _fork(self, order: Fork) -> tuple[Task, Channel] | None:
        keeper = os.getpid()
        try:
            if not self._channel.fds:  # the kernel drops what it cannot hand over
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            fd, task = self._channel.fds.popleft(), self._with_store(order.task)
            pid = self._standby.take_task(task, fd) or os.fork()
        except OSError as error:  # the job ends with this
            self._channel.send(Exited(order.serial, 1, clock.monotonic(), explain(error)))
            return None
        if pid == 0:
            processes.die_with_parent()
            if os.getppid() != keeper:
                os._exit(1)
            # Its own group, so that it may signal its group; not its own session, so that it may make one.
            os.setpgid(0, 0)
            for other in self._channel.fds:
                os.close(other)
            self._channel.close()
            return task, Channel(fd)
        os.close(fd)
        if task.store_fd >= 0:
            os.close(task.store_fd)
        self._serials[pid] = order.serial
        self._channel.send(Forked(order.serial, pid, task.store_port))
        return None

    def _with_store(self, task: Task) -> Task:
        """The store's socket listens before any rank exists, so none finds its port taken or shut."""
        if not task.world_size or task.store_port:
            return task
        if task.rank == 0:
            family = socket.AF_INET6 if ":" in task.store_address else socket.AF_INET
            listener = socket.SocketType(family)  # the bare type, whose `bind` we have not patched
            listener.bind((task.store_address, 0))
            listener.listen(socket.SOMAXCONN)
            self._store_port = listener.getsockname()[1]
            task = replace(task, store_fd=listener.detach())
        return replace(task, store_port=self._store_port)

    def _reap(self) -> bool:
        """Report the exits of children, and say whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._serials:
                code = os.waitstatus_to_exitcode(status)
                self._channel.send(Exited(self._serials.pop(pid), code, clock.monotonic()))

    def _sweep_gang(self) -> Swept:
        """Leave only the standby. A scan may miss a process that is being born, but then finds its parent's zombie."""
        self._standby.adopt()
        spare = (self._standby.pid,) if self._standby.pid else ()
        swept = self._sweep(spare)
        while spare and not swept.survivors and {p.pid for p in processes.children(os.getpid())} - {*spare}:
            swept = replace(self._sweep(spare), leaks=swept.leaks)
        return swept

    def _sweep(self, spare: tuple[int, ...]) -> Swept:
        if not self._reap():
            return Swept()
        found = processes.descendants(os.getpid(), spare)
        others = (p for p in found if p.pid not in self._serials and not processes.is_helper(p))
        leaks = [_name(p) for p in others if processes.command_line(p.pid)]  # one that is exiting has none
        survivors = processes.end_descendants(self._reap, spare)
        return Swept(tuple(leaks), tuple(map(_name, survivors)))


def _name(process: processes.Process) -> str:
    command = " ".join(processes.command_line(process.pid).split())
    # A forked process still shows the command line of the worker that it came from.
    is_fork = "ci_lib.worker" in command or "ci_lib.warm" in command
    return f"{process.name if is_fork else headline(command, 80)} (pid {process.pid})"


@contextlib.contextmanager
def _woken_by_children() -> Iterator[int]:
    """Give a descriptor that is readable after a child's exit. Forked children undo it all too."""
    wakeups, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    handlers = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGCHLD, *_OUTLIVED)}
    earlier = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    try:
        yield wakeups
    finally:
        signal.set_wakeup_fd(earlier)
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        os.close(wakeups)
        os.close(writer)
