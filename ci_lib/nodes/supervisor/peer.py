"""One other node, as node 0's supervisor sees it."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from ci_lib.model.errors import Exit
from ci_lib.model.events import Note
from ci_lib.model.nodes import Node, NodeError, global_pid
from ci_lib.nodes import messages
from ci_lib.nodes.messages import Answer, Clock, Facts, Lost, Order, ReadClock
from ci_lib.nodes.supervisor.connection import Connection

T = TypeVar("T")
_FIRST_READINGS, _READINGS_KEPT = 8, 32


class Peer:
    def __init__(
        self, node: Node, emit: Callable[[Note], None], on_loss: Callable[[NodeError], None]
    ) -> None:
        self.node, self._emit, self._on_loss = node, emit, on_loss
        self.connection = Connection(messages.ORDERS, messages.REPORTS, self._take)
        self.listener: Callable[[int, Any], None] = lambda *_: None  # its part of the present gang
        self.loss: NodeError | None = None
        self._answers: deque[asyncio.Future[Any]] = deque()
        self._readings: deque[tuple[float, float]] = deque(maxlen=_READINGS_KEPT)  # round trip, offset
        self._offset = 0.0
        self.machine_facts: asyncio.Future[Facts | None] = self._expect()

    def ask(self, question: Order) -> asyncio.Future[Any]:
        """The answer is None if the node is lost."""
        self.read_clock()
        self.connection.send(question)
        return self._expect()

    def read_clock(self) -> None:
        self.connection.send(ReadClock(time.monotonic()))

    def _expect(self) -> asyncio.Future[Any]:
        answer = asyncio.get_running_loop().create_future()
        if self.loss:
            answer.set_result(None)
        else:
            self._answers.append(answer)
        return answer

    def _take(self, rank: int, report: object) -> None:
        if self.loss:
            return
        if isinstance(report, Clock):
            self._set_clock(report)
        elif isinstance(report, Note):
            self._emit(dataclasses.replace(report, text=f"{self.node}: {report.text}"))
        elif isinstance(report, get_args(Answer)):
            if self._answers and not (answer := self._answers.popleft()).cancelled():
                answer.set_result(self.translate(report))
        elif report is None or isinstance(report, Lost):
            self._lose(report or Lost(f"the connection to {self.node} has ended", Exit.INFRASTRUCTURE))
        else:
            self.listener(rank, self.translate(report))

    def _set_clock(self, clock: Clock) -> None:
        """The quickest round trip gives the best reading. Old ones are dropped, since clocks drift."""
        now = time.monotonic()
        self._readings.append((now - clock.sent, (now + clock.sent) / 2 - clock.now))
        self._offset = min(self._readings)[1]
        if len(self._readings) < _FIRST_READINGS:
            self.read_clock()

    def _lose(self, lost: Lost) -> None:
        self.loss = NodeError(lost.why, lost.exit_code)
        self.listener(messages.NO_RANK, lost)
        while self._answers:
            if not (answer := self._answers.popleft()).cancelled():
                answer.set_result(None)
        self._on_loss(self.loss)

    def translate(self, record: T) -> T:
        """Return the record with its times on our clock, and its pids told apart from those of other nodes."""
        value: Any = record
        if dataclasses.is_dataclass(record):
            names = (field.name for field in dataclasses.fields(value))
            return dataclasses.replace(value, **self._changes(value, names))  # type: ignore[no-any-return]
        return value._replace(**self._changes(value, value._fields))  # type: ignore[no-any-return]

    def _changes(self, record: Any, names: Any) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for name in names:
            value = getattr(record, name)
            if name == "at":
                changes[name] = value and value + self._offset
            elif name in ("pid", "parent"):
                changes[name] = global_pid(self.node.index, value)
            elif name in ("pids", "ancestors"):
                changes[name] = tuple(global_pid(self.node.index, pid) for pid in value)
            elif name in ("found", "below", "uncollected"):
                changes[name] = tuple(map(self.translate, value))
            elif name == "result" and value:
                changes[name] = self.translate(value)
        return changes
