"""Reads the logs of a gang's ranks, and hands their events to the worlds that they belong to."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import sys
from dataclasses import dataclass, field
from typing import Protocol

from ci_lib.collectives import records
from ci_lib.collectives.records import HEADER_BYTES, Event, Gap, Joined, Left
from ci_lib.collectives.rules.matching import World
from ci_lib.linux import processes
from ci_lib.model.ipc.gang_files import worlds_file


class Log(Protocol):
    joined: Joined
    has_ended: bool

    def new_events(self) -> list[Event]: ...


class LogReader:
    def __init__(self, folder: str, joined: Joined) -> None:
        self.joined, self._path = joined, f"{folder}/{joined.log}"
        self.has_ended = False  # the process has left its world, or has exited
        self._index = self._read_to = 0

    def new_events(self) -> list[Event]:
        if self.has_ended:
            return []
        self.has_ended = not processes.is_alive(self.joined.pid)  # first, so that its last events are read
        events: list[Event] = []
        try:
            while os.path.exists(f"{self._path}.{self._index + 1}"):  # so this one will grow no more
                events += self._read()
                os.unlink(f"{self._path}.{self._index}")
                self._index, self._read_to = self._index + 1, 0
            events += self._read()
        except (OSError, ValueError, EOFError, TypeError, IndexError) as error:
            events.append(Gap(0.0, f"the record of rank {self.joined.rank} was lost ({error})"))
        self.has_ended |= any(isinstance(event, (Left, Gap)) for event in events)
        if self.has_ended:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._path}.{self._index}")
        return events

    def _read(self) -> list[Event]:
        with open(f"{self._path}.{self._index}", "rb", buffering=0) as file:
            header = b""
            while (again := os.pread(file.fileno(), HEADER_BYTES, 0)) != header:  # a read may be torn
                header = again
            size = int.from_bytes(header, sys.byteorder) - self._read_to
            events, size = records.decode(os.pread(file.fileno(), size, HEADER_BYTES + self._read_to))
        self._read_to += size
        return events


@dataclass
class WorldLog:
    store: str
    world: World
    logs: dict[int, Log] = field(default_factory=dict)  # by rank


class CallLogs:
    def __init__(self, folder: str) -> None:
        self._folder, self._read_to = folder, 0
        self.worlds: list[WorldLog] = []

    def newcomers(self) -> list[LogReader]:
        with contextlib.suppress(FileNotFoundError), open(worlds_file(self._folder), "rb") as file:
            file.seek(self._read_to)
            found, size = records.decode(file.read())
            self._read_to += size
            return [LogReader(self._folder, joined) for joined in found]
        return []

    def add(self, log: Log) -> None:
        """Worlds that follow each other at one store are told apart by their order."""
        joined = log.joined
        for known in self.worlds:
            if (known.store, len(known.world.ranks)) == (joined.store, joined.size):
                if known.logs.setdefault(joined.rank, log) is log:
                    return
        self.worlds.append(WorldLog(joined.store, World(joined.size), {joined.rank: log}))

    def update(self) -> None:
        for newcomer in self.newcomers():
            self.add(newcomer)
        for known in self.worlds:
            # In the order of time, or one rank's calls would all be open at once.
            events = [zip(itertools.repeat(rank), log.new_events()) for rank, log in known.logs.items()]
            for rank, event in heapq.merge(*events, key=lambda pair: pair[1].at):
                known.world.record(rank, event)

    def end_test(self) -> None:
        for known in self.worlds:
            known.world.forget_findings()
        self.worlds = [
            known for known in self.worlds if not all(log.has_ended for log in known.logs.values())
        ]
