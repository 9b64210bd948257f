"""Reads the logs of a gang's processes, with what they have inherited from the processes that forked them."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ci_lib.model.ipc import input_log


class Entry(NamedTuple):
    kind: str
    subject: str
    detail: str = ""


Ancestry = tuple[str, int]  # a log, and how much of it had been written at a fork
_CUT_SHORT = Entry(input_log.DOUBT, "its record was cut short")
_SOURCES = (input_log.IMPORTED, input_log.EXECUTED)
_ABOUT_THE_LOG = (input_log.FORKED, input_log.BEGAN, input_log.STARTED, input_log.COMPLETE)


@dataclass(frozen=True)
class Trace:
    entries: frozenset[Entry]
    ancestors: frozenset[Ancestry]  # outside its gangs


class Traces:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.inherited = functools.lru_cache(maxsize=64)(self._inherited)

    def of_gangs(self, gangs: Iterable[str], is_over: bool = True) -> Trace:
        """`is_over`: their processes have ended, so one whose log has no end was killed."""
        logs = {name: self._read(name) for gang in gangs for name in self._members(gang)}
        entries = {entry for log in logs.values() for entry in log}
        began = {entry.subject for entry in entries if entry.kind == input_log.BEGAN}
        doubts = [
            Entry(
                input_log.DOUBT, f"it starts {os.path.basename(entry.subject)} in a way that hides its inputs"
            )
            for entry in entries
            if entry.kind == input_log.STARTED and entry.detail not in began and is_over
        ]
        if not logs or not os.path.exists(input_log.start_file(self._folder)):
            doubts.append(_CUT_SHORT)
        for name, log in logs.items() if is_over else ():
            if not any(entry.kind == input_log.COMPLETE for entry in log):
                loaded = (entry for entry in self.inherited((name, -1)) if entry.kind in _SOURCES)
                entries.update(Entry(input_log.WHOLE, entry.subject) for entry in loaded)
        ancestors = {parent for log in logs.values() if (parent := _parent(log)) and parent[0] not in logs}
        return Trace(frozenset((*_inputs(entries), *doubts)), frozenset(ancestors))

    def _inherited(self, ancestry: Ancestry) -> frozenset[Entry]:
        log = self._read(*ancestry)
        parent = _parent(log)
        return frozenset(_inputs(log)) | (self.inherited(parent) if parent else frozenset())

    def _members(self, gang: str) -> list[str]:
        try:
            return Path(input_log.members_file(self._folder, gang)).read_text().split()
        except OSError:
            return []

    def _read(self, name: str, size: int = -1) -> list[Entry]:
        try:
            with open(f"{self._folder}/{name}", "rb") as file:
                *lines, rest = os.fsdecode(file.read(size)).split("\0")
        except OSError:
            return [_CUT_SHORT]
        words = (line.partition(" ") for line in lines)
        return [
            *(Entry(head[0], subject, head[1:]) for head, _, subject in words),
            *[_CUT_SHORT] * bool(rest),
        ]


def _parent(log: list[Entry]) -> Ancestry | None:
    is_forked = log and log[0].kind == input_log.FORKED and log[0].subject
    return (log[0].subject, int(log[0].detail)) if is_forked else None


def _inputs(entries: Iterable[Entry]) -> Iterator[Entry]:
    return (entry for entry in entries if entry.kind not in _ABOUT_THE_LOG)
