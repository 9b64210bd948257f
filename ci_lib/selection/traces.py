"""Reads the logs of a gang's processes, with what they have inherited from the processes that forked them."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ci_lib.selection import log


class Entry(NamedTuple):
    kind: str
    subject: str
    detail: str = ""


Ancestry = tuple[str, int]  # a log, and how much of it had been written at a fork
_CUT_SHORT = Entry(log.DOUBT, "its record was cut short")
_ABOUT_THE_LOG = (log.FORKED, log.BEGAN, log.STARTED, log.HELPER, log.COMPLETE)


@dataclass(frozen=True)
class Trace:
    entries: frozenset[Entry]
    ancestors: frozenset[Ancestry]  # outside its gangs


class Traces:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._inherited = functools.lru_cache(maxsize=64)(self._up_to)

    def of_gangs(self, gangs: Iterable[str], is_over: bool = True) -> Trace:
        """`is_over` says that their processes have ended, so one whose log has no end was killed."""
        logs = {name: self._read(name) for gang in gangs for name in self._members(gang)}
        entries = {entry for own in logs.values() for entry in own}
        if not logs or not os.path.exists(log.start_file(self._folder)):
            entries.add(_CUT_SHORT)
        if is_over:
            entries.update([*_untraced_programs(entries), *self._gaps(logs)])
        ancestors = {parent for own in logs.values() if (parent := _parent(own)) and parent[0] not in logs}
        return Trace(frozenset(_inputs(entries)), frozenset(ancestors))

    def inherited(self, ancestors: Iterable[Ancestry]) -> frozenset[Entry]:
        return frozenset[Entry]().union(*map(self._inherited, ancestors))

    def _gaps(self, logs: dict[str, list[Entry]]) -> Iterator[Entry]:
        """A process that was killed has not told which functions it ran."""
        for name, own in logs.items():
            marks = [entry.kind for entry in own if entry.kind in (log.BEGAN, log.HELPER, log.COMPLETE)]
            if not marks or marks[-1] == log.BEGAN:
                loaded = (entry for entry in self._inherited((name, -1)) if entry.kind == log.SOURCE)
                yield from (Entry(log.WHOLE, entry.subject) for entry in loaded)

    def _up_to(self, ancestry: Ancestry) -> frozenset[Entry]:
        own = self._read(*ancestry)
        parent = _parent(own)
        return frozenset(_inputs(own)) | (self._inherited(parent) if parent else frozenset())

    def _members(self, gang: str) -> list[str]:
        try:
            return Path(log.members_file(self._folder, gang)).read_text().split()
        except OSError:
            return []

    def _read(self, name: str, size: int = -1) -> list[Entry]:
        try:
            with open(f"{self._folder}/{name}", "rb") as file:
                *fields, rest = os.fsdecode(file.read(size)).split("\0")
        except OSError:
            return [_CUT_SHORT]
        entries = list(map(Entry, fields[::3], fields[1::3], fields[2::3]))
        return [*entries, _CUT_SHORT] if rest or len(fields) % 3 else entries


def _untraced_programs(entries: set[Entry]) -> Iterator[Entry]:
    began = {entry.subject for entry in entries if entry.kind == log.BEGAN}
    for entry in entries:
        if entry.kind == log.STARTED and entry.detail not in began:
            yield Entry(log.DOUBT, f"it starts {entry.subject} in a way that hides its inputs")


def _parent(own: list[Entry]) -> Ancestry | None:
    is_forked = own and own[0].kind == log.FORKED and own[0].subject
    return (own[0].subject, int(own[0].detail)) if is_forked else None


def _inputs(entries: Iterable[Entry]) -> Iterator[Entry]:
    return (entry for entry in entries if entry.kind not in _ABOUT_THE_LOG)
