"""The part of a gang that is on one other node. Its evidence goes where that of local processes is."""

from __future__ import annotations

import base64
import signal
import time
from pathlib import Path
from typing import Any, get_args

from ci_lib.children import entries
from ci_lib.collectives import records
from ci_lib.collectives.records import Event, Joined
from ci_lib.linux.processes import Process
from ci_lib.model.ipc import gang_files
from ci_lib.model.ipc.protocol import Exited, Message, Task
from ci_lib.model.slugs import slug
from ci_lib.model.text import headline
from ci_lib.nodes.messages import (
    Calls,
    DeviceLog,
    FromRank,
    HangUp,
    Lost,
    Output,
    Processes,
    Stack,
)
from ci_lib.nodes.supervisor.peer import Peer
from ci_lib.supervisor.gangs.gang import Gang
from ci_lib.supervisor.gangs.workers import Inbox, Worker


class RemoteWorker(Worker):
    def __init__(self, task: Task, peer: Peer, inbox: Inbox) -> None:
        super().__init__(task, None, inbox)
        self._peer, self._rank, self._is_open = peer, task.rank or 0, True

    def send(self, message: Message) -> None:
        if self._is_open and not self.exit:
            self._peer.connection.send(message, self._rank)

    def hang_up(self) -> None:
        if self._is_open and not self.exit:
            self._peer.connection.send(HangUp(), self._rank)
        self._is_open = False


class _RemoteLog:
    def __init__(self, joined: Joined) -> None:
        self.joined, self.has_ended = joined, False
        self._events: list[Event] = []
        self._will_end = False

    def add(self, events: list[Event], calls: Calls) -> None:
        self._events += events
        self._will_end = calls.has_ended

    def new_events(self) -> list[Event]:
        """`has_ended` changes only in this call, as it does for a log in a file."""
        events, self._events, self.has_ended = self._events, [], self._will_end
        return events


class RemotePart:
    def __init__(self, gang: Gang, peer: Peer, chips: tuple[int, ...]) -> None:
        self._gang, self.peer, self.chips = gang, peer, chips
        self.workers: dict[int, RemoteWorker] = {}
        self.processes: dict[int, Process] = {}
        self._call_logs: dict[str, _RemoteLog] = {}

    def take(self, rank: int, report: Any) -> None:
        scratch = self._gang.scratch
        if isinstance(report, get_args(FromRank)):
            self.workers[rank].receive(report)
        elif isinstance(report, Processes):
            self._take_processes(report)
        elif isinstance(report, Output):
            self._write(self.workers[rank].task.log, "ab", base64.b64decode(report.base64))
        elif isinstance(report, Stack):
            self._write(
                gang_files.stack_file(scratch, report.pid), "wb", report.text.encode(errors="replace")
            )
        elif isinstance(report, Calls):
            self._take_calls(report)
        elif isinstance(report, DeviceLog):
            for name, text in report.files.items():
                path = Path(f"node{self.peer.node.index}", slug(name, 200))
                lines = text.encode(errors="replace").splitlines(keepends=True)
                self._gang.device_logs.from_other_nodes.setdefault(path, []).extend(lines)
        elif isinstance(report, Lost):
            for worker in self.workers.values():
                if not worker.exit:
                    worker.receive(Exited(0, -signal.SIGKILL, time.monotonic(), lost=headline(report.why)))
        else:
            self._write(gang_files.ledger_file(scratch), "ab", entries.ENTRIES.encode(report))

    def _take_processes(self, report: Processes) -> None:
        for worker, pid in zip(self.workers.values(), report.pids):
            worker.pid = pid
        self.processes = {process.pid: process for process in report.found}
        if report.has_lost_evidence:
            self._lose_evidence()

    def _take_calls(self, calls: Calls) -> None:
        events = [self.peer.translate(event) for event in records.from_text(calls.events)]
        if calls.log not in self._call_logs:
            self._call_logs[calls.log] = _RemoteLog(events.pop(0))
            self._gang.call_logs.add(self._call_logs[calls.log])
        self._call_logs[calls.log].add(events, calls)

    def _write(self, path: str, mode: str, content: bytes) -> None:
        try:
            with open(path, mode) as file:
                file.write(content)
        except OSError:
            self._lose_evidence()

    def _lose_evidence(self) -> None:
        Path(gang_files.intact_file(self._gang.scratch)).unlink(missing_ok=True)
