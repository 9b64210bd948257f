"""Reads the rings of a gang's ranks, and hands their events to the worlds that they belong to."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from typing import Protocol

from ci_lib.decisions.collectives.matching import World
from ci_lib.linux import processes
from ci_lib.model.ipc import call_log
from ci_lib.model.ipc.call_log import HEADER_BYTES, IS_INSIDE, RING_BYTES, WRITTEN, Event, Gap, Joined, Left
from ci_lib.model.ipc.gang_files import worlds_file

_MARGIN = 1 << 16  # for the event that is being written


class Ring(Protocol):
    joined: Joined
    is_inside: bool
    has_ended: bool

    def new_events(self) -> list[Event]: ...


class RingReader:
    def __init__(self, folder: str, joined: Joined) -> None:
        self.joined, self._path = joined, f"{folder}/{joined.ring}"
        self.is_inside = False
        self.has_ended = False  # the process has left its world, or has exited
        self._read_to = 0

    def new_events(self) -> list[Event]:
        if self.has_ended:
            return []
        self.has_ended = not processes.is_alive(self.joined.pid)  # first, so that its last events are read
        try:
            events = self._read()
        except (OSError, ValueError, EOFError, TypeError, IndexError) as error:
            events = [Gap(0.0, f"the record of rank {self.joined.rank} was lost ({error})")]
        self.has_ended |= bool(events) and isinstance(events[-1], (Left, Gap))
        if self.has_ended:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        return events

    def _read(self) -> list[Event]:
        with open(self._path, "rb", buffering=0) as file:

            def header() -> list[int]:
                earlier = b""
                while (now := os.pread(file.fileno(), HEADER_BYTES, 0)) != earlier:  # a read may be torn
                    earlier = now
                return memoryview(now).cast("Q").tolist()

            before = header()
            start, size = self._read_to % RING_BYTES, min(before[WRITTEN] - self._read_to, RING_BYTES)
            data = os.pread(file.fileno(), size, HEADER_BYTES + start)
            data += os.pread(file.fileno(), size - len(data), HEADER_BYTES)
            if header()[WRITTEN] - self._read_to > RING_BYTES - _MARGIN:
                raise ValueError("calls came faster than they could be read")
        events, size = call_log.decode(data)
        self._read_to, self.is_inside = self._read_to + size, bool(before[IS_INSIDE])
        return events


@dataclass
class WorldLog:
    store: str
    world: World
    rings: dict[int, Ring] = field(default_factory=dict)  # by rank


class CallLogs:
    def __init__(self, folder: str) -> None:
        self._folder, self._read_to = folder, 0
        self.worlds: list[WorldLog] = []

    def newcomers(self) -> list[RingReader]:
        with contextlib.suppress(FileNotFoundError), open(worlds_file(self._folder), "rb") as file:
            file.seek(self._read_to)
            records, size = call_log.decode(file.read())
            self._read_to += size
            return [RingReader(self._folder, joined) for joined in records]
        return []

    def add(self, ring: Ring) -> None:
        self._world_for(ring.joined).rings[ring.joined.rank] = ring

    def update(self) -> None:
        for newcomer in self.newcomers():
            self.add(newcomer)
        for log in self.worlds:
            # In turns, or one rank's calls would all be open at once.
            events = [(ring.new_events(), rank) for rank, ring in log.rings.items()]
            for index in range(max(len(some) for some, _ in events)):
                for some, rank in events:
                    if index < len(some):
                        log.world.record(rank, some[index])

    def end_test(self) -> None:
        for log in self.worlds:
            log.world.forget_findings()
        self.worlds = [log for log in self.worlds if not all(ring.has_ended for ring in log.rings.values())]

    def _world_for(self, joined: Joined) -> WorldLog:
        """Worlds that follow each other at one store are told apart by their order."""
        for log in self.worlds:
            if (log.store, len(log.world.ranks)) == (
                joined.store,
                joined.size,
            ) and joined.rank not in log.rings:
                return log
        self.worlds.append(WorldLog(joined.store, World(joined.size)))
        return self.worlds[-1]
