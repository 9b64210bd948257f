"""Passes on to node 0 what the ranks of this node say, each time after the evidence that came before it."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import os
from collections.abc import Iterable

from ci_lib.children.entries import Born, Entry
from ci_lib.children.reader import LedgerFiles
from ci_lib.collectives import records
from ci_lib.collectives.reader import LogReader
from ci_lib.judging import stacks
from ci_lib.linux import processes
from ci_lib.linux.processes import Process
from ci_lib.model.ipc import gang_files
from ci_lib.model.ipc.protocol import Exited, Failing, Finished, Message, Raising
from ci_lib.model.results.records import Fate
from ci_lib.nodes.messages import Calls, DeviceLog, Output, Processes, Stack
from ci_lib.nodes.supervisor.connection import Connection
from ci_lib.supervisor.gangs.gang import Gang
from ci_lib.supervisor.gangs.logs import Log
from ci_lib.supervisor.gangs.workers import Inbox, Worker

_MOST_OUTPUT = 8 << 20  # of all its ranks at once, or a flood would hold up the news of a failure
_MOST_STACK, _MOST_DEVICE_LOG, _MOST_ANCESTORS = 1 << 16, 1 << 20, 8


class Forwarder(Inbox):
    def __init__(self, gang: Gang, connection: Connection) -> None:
        super().__init__()
        self._gang, self._connection, self._ledger = gang, connection, LedgerFiles(gang.scratch)
        self._sent: dict[Worker, int] = {}  # bytes of its log
        self._cut: set[Worker] = set()
        self._stacks: dict[str, tuple[int, int]] = {}  # size and time
        self._call_logs: list[LogReader] = []
        self._children: set[int] = set()
        self._is_closed = False
        self.processes: dict[int, Process] = {}

    def put(self, worker: Worker, message: Message) -> None:
        if not self._letters:
            asyncio.get_running_loop().call_soon(self.forward)
        self._letters.append((worker, message))

    def forward(self, with_device_logs: bool = False) -> None:
        if self._is_closed:
            return
        self._send_processes()
        self._send_calls()
        self._send_stacks()
        for worker in self._gang.workers:
            self._send_output(worker)
        if self._gang.lease.devices and (
            with_device_logs or any(_is_bad(message) for _, message in self._letters)
        ):
            logs = self._gang.device_logs.take().items()
            texts = {
                str(name): b"".join(lines)[:_MOST_DEVICE_LOG].decode(errors="replace") for name, lines in logs
            }
            self._connection.send(DeviceLog(texts))
        while self._letters:
            worker, message = self._letters.popleft()
            self._connection.send(message, worker.task.rank or 0)
        self._connection.flush()

    def close(self) -> None:
        """A log stays on this node only if node 0 lacks a part of it."""
        self.forward()
        self._is_closed = True
        for worker in set(self._gang.workers) - self._cut:
            with contextlib.suppress(OSError):
                os.unlink(worker.task.log)

    def _send_processes(self) -> None:
        # What a child says of its own end is in the ledger by the time it is a zombie.
        entries, pids = self._new_entries(), tuple(worker.pid for worker in self._gang.workers)
        self.processes = self._look_up([*pids, *self._children, *(log.joined.pid for log in self._call_logs)])
        self._children &= self.processes.keys()
        for entry in (*entries, *self._new_entries()):
            self._connection.send(entry)
        self._connection.send(
            Processes(pids, tuple(self.processes.values()), self._ledger.has_lost_evidence())
        )

    def _new_entries(self) -> list[Entry]:
        entries = self._ledger.new_entries()
        self._children.update(entry.pid for entry in entries if isinstance(entry, Born))
        return entries

    def _look_up(self, pids: Iterable[int]) -> dict[int, Process]:
        """Return these processes and their ancestors, as far as those are the gang's."""
        found: dict[int, Process] = {}
        for pid in pids:
            for _ in range(_MOST_ANCESTORS):
                if (
                    pid in found
                    or pid in (0, 1, self._gang.keeper.pid)
                    or not (process := processes.look_up(pid))
                ):
                    break
                found[pid], pid = process, process.parent
        return found

    def _send_calls(self) -> None:
        newcomers = self._gang.call_logs.newcomers()
        for log in (*self._call_logs, *newcomers):
            events = [log.joined, *log.new_events()] if log in newcomers else log.new_events()
            if events or log.has_ended:
                self._connection.send(Calls(log.joined.log, records.as_text(events), log.has_ended))
        self._call_logs = [log for log in (*self._call_logs, *newcomers) if not log.has_ended]

    def _send_stacks(self) -> None:
        stem = gang_files.stack_file(self._gang.scratch, 0).removesuffix("0")
        for entry in list(os.scandir(self._gang.scratch)):
            if entry.path.startswith(stem):
                found = entry.stat()
                size, changed = self._stacks.get(entry.path, (0, 0))
                if (found.st_size or size) and (found.st_size, found.st_mtime_ns) != (size, changed):
                    self._stacks[entry.path] = found.st_size, found.st_mtime_ns
                    pid = int(entry.path.removeprefix(stem))
                    dump = Log(entry.path).excerpt(_MOST_STACK)
                    self._connection.send(Stack(pid, stacks.from_root(dump, self._gang.job.spec.root)))

    def _send_output(self, worker: Worker) -> None:
        start, end = self._sent.get(worker, 0), self._gang.logs[worker].size()
        if end <= start:
            return
        half, self._sent[worker] = _MOST_OUTPUT // len(self._gang.workers) // 2, end
        with open(worker.task.log, "rb") as file:
            content = os.pread(
                file.fileno(), min(half * (1 if end - start > 2 * half else 2), end - start), start
            )
            if end - start > 2 * half:
                self._cut.add(worker)
                gap = f"\n[... {end - start - 2 * half} bytes are only on that node, in {worker.task.log} ...]\n"
                content += os.fsencode(gap) + os.pread(file.fileno(), half, end - half)
        content = self._connection.secrets.hide_bytes(content)
        self._connection.send(Output(base64.b64encode(content).decode()), worker.task.rank or 0)


def _is_bad(message: Message) -> bool:
    if isinstance(message, Finished):
        return message.result.fate not in (Fate.PASSED, Fate.SKIPPED)
    return isinstance(message, (Raising, Failing)) or (isinstance(message, Exited) and message.code != 0)
