"""The supervisor's end of its conversation with one worker."""

from __future__ import annotations

import asyncio
import itertools
import math
import os
import signal
import time
from collections import deque

from ci_lib.linux.channel import Channel
from ci_lib.linux.liveness import answer_seconds
from ci_lib.linux.processes import KILL_SECONDS
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.ipc.protocol import (
    Collecting,
    Collection,
    Exited,
    Fork,
    Forked,
    Message,
    Ping,
    Ready,
    SessionEnded,
    Sweep,
    Swept,
    Task,
)

_serials = itertools.count()


class Inbox:
    """Messages from a gang's workers, in the order in which they came."""

    def __init__(self) -> None:
        self._letters: deque[tuple[Worker, Message]] = deque()
        self._arrival = asyncio.Event()

    def put(self, worker: Worker, message: Message) -> None:
        self._letters.append((worker, message))
        self._arrival.set()

    def __bool__(self) -> bool:
        return bool(self._letters)

    async def get(self, deadline: float) -> tuple[Worker, Message] | None:
        """Return the next message, or None if none comes by `deadline`, which is on the monotonic clock."""
        if not self._letters:
            self._arrival.clear()
            alarm = asyncio.get_running_loop().call_at(deadline, self._arrival.set)
            try:
                await self._arrival.wait()
            finally:
                alarm.cancel()
        return self._letters.popleft() if self._letters else None


class Worker:
    def __init__(self, task: Task, channel: Channel | None, inbox: Inbox) -> None:
        """A worker on another node has no channel."""
        self.task = task
        self.pid = self.store_port = 0  # until its keeper has said
        self.exit: Exited | None = None
        self.collecting = Collecting()
        self.collection: Collection | None = None
        self.ready: Ready | None = None
        self.ending: SessionEnded | None = None
        self._inbox = inbox
        self._children: dict[int, Worker] = {}
        self._sweeps: deque[asyncio.Future[Swept]] = deque()
        self._is_open = channel is not None
        if channel:
            self._channel = channel
            channel.limit_sending(answer_seconds())
            asyncio.get_running_loop().add_reader(channel.fileno(), self._read)

    @property
    def is_connected(self) -> bool:
        return self._is_open

    def send(self, message: Message) -> None:
        if self._is_open:
            self._channel.send(message)

    def fork(self, task: Task, inbox: Inbox) -> Worker:
        channel, theirs = Channel.pair()
        serial = next(_serials)
        child = self._children[serial] = Worker(task, channel, inbox)
        if self._is_open:
            self._channel.send(Fork(serial, task), [theirs])
        else:
            self._lose_children()
        os.close(theirs)
        return child

    async def sweep(self, only_orphans: bool = False) -> Swept:
        return await self._ask(Sweep(only_orphans), answer_seconds() + KILL_SECONDS)

    async def ping(self) -> None:
        """Ask a keeper for an answer, and raise if it is frozen."""
        await self._ask(Ping(), answer_seconds() + KILL_SECONDS * bool(self._sweeps))

    async def _ask(self, question: Message, seconds: float) -> Swept:
        if not self._is_open:
            return Swept()
        answer: asyncio.Future[Swept] = asyncio.get_running_loop().create_future()
        self._sweeps.append(answer)
        self.send(question)
        for _ in range(math.ceil(seconds)):  # so that a pause of the whole machine counts as one second
            if (await asyncio.wait([answer], timeout=1))[0]:
                return answer.result()
        raise InfrastructureError(
            f"ci-lib's process that starts and ends the tests (pid {self.pid or 'unknown'}) gave no answer for "
            f"{seconds:g} s. Something has stopped it, or the machine is overloaded."
        )

    def rest(self, seconds: float) -> None:
        """Let its messages pile up. Waking this process for each would cost the worker more than a quick test."""
        loop = asyncio.get_running_loop()
        if self._is_open and loop.remove_reader(self._channel.fileno()):
            loop.call_later(
                seconds, lambda: self._is_open and loop.add_reader(self._channel.fileno(), self._read)
            )

    def hang_up(self) -> None:
        """A worker exits when its channel ends."""
        if self._is_open:
            self._is_open = False
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            self._channel.close()
            self._lose_children()
            while self._sweeps:
                self._sweeps.popleft().set_result(Swept())

    def _read(self) -> None:
        while self._is_open and self._channel.read(wait=False):
            pass
        while self._channel.messages:
            self._dispatch(self._channel.messages.popleft())
        if self._channel.ended:
            self.hang_up()

    def _dispatch(self, message: Message) -> None:
        if isinstance(message, Forked):
            child = self._children[message.serial]
            child.pid, child.store_port = message.pid, message.store_port
        elif isinstance(message, Exited):
            self._children.pop(message.serial).ended(message)
        elif isinstance(message, Swept):
            self._sweeps.popleft().set_result(message)
        else:
            self.receive(message)

    def receive(self, message: Message) -> None:
        if isinstance(message, Collecting):
            self.collecting = message
        elif isinstance(message, Collection):
            self.collection = message
        elif isinstance(message, Ready):
            self.ready = message
        elif isinstance(message, SessionEnded):
            self.ending = message
        elif isinstance(message, Exited):
            self.exit = message
        self._inbox.put(self, message)

    def ended(self, exit: Exited) -> None:
        self._read()  # its last words come before its end
        self.hang_up()
        self.receive(exit)

    def _lose_children(self) -> None:
        """The kernel kills a keeper's ranks when the keeper dies."""
        while self._children:
            serial, child = self._children.popitem()
            child.ended(Exited(serial, -signal.SIGKILL, time.monotonic()))
