"""From what processes have logged to the tables that a pass is stored with."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any

from ci_lib.selection import log, rules
from ci_lib.selection.blobs import Blobs
from ci_lib.selection.current import NO_INPUT, CurrentInputs
from ci_lib.selection.outline import TOP
from ci_lib.selection.traces import Entry

_PATTERN = "pattern"  # a further kind of entry, for an input that the user has named
_CODE = (log.SOURCE, log.RAN, log.WHOLE)
_FILES = {log.READ: rules.FILE, log.NATIVE: rules.LIBRARY}


@dataclass(frozen=True)
class Dependencies:
    """This is what some processes depend on, with the processes that they were forked from."""

    entries: Set[Entry] = frozenset()
    sources: Set[str] = frozenset()
    made: Set[str] = frozenset()
    inputs: tuple[str, ...] = ()  # these two are the ids of blobs, the ancestors' first
    sought: tuple[str, ...] = ()
    doubt: str = ""


def extend(base: Dependencies, entries: Set[Entry], current: CurrentInputs, blobs: Blobs) -> Dependencies:
    table = _Table(base, entries, current, blobs)
    for entry in sorted(entries - base.entries):
        table.take(entry)
    needs = (state for key, state in table.inputs.items() if key.startswith(f"{rules.MODULES} "))
    return Dependencies(
        base.entries | entries,
        table.sources,
        table.made,
        (*base.inputs, blobs.put(table.inputs, needs)),
        (*base.sought, blobs.put(sorted(table.sought))),
        base.doubt or min(table.doubts, default=""),
    )


def named_inputs(patterns: Iterable[str]) -> Iterator[Entry]:
    for pattern in (pattern for pattern in patterns if not pattern.startswith(NO_INPUT)):
        yield (
            Entry(log.VARIABLE, pattern.strip("${}")) if pattern.startswith("$") else Entry(_PATTERN, pattern)
        )


class _Table:
    """What the processes have made themselves is no input. Anything else that changed meanwhile is a doubt."""

    def __init__(self, base: Dependencies, entries: Set[Entry], current: CurrentInputs, blobs: Blobs) -> None:
        self._current, self._blobs = current, blobs
        self._made_here = {entry.subject for entry in entries if entry.kind == log.MADE}
        self.made = base.made | self._made_here
        self.sources = base.sources | {entry.subject for entry in entries if entry.kind == log.SOURCE}
        self.inputs: dict[str, Any] = {}
        self.sought: set[str] = set()
        self.doubts: set[str] = set()

    def take(self, entry: Entry) -> None:
        kind, subject, detail = entry
        if kind in _CODE:
            self._take_code(entry)
        elif kind in (log.CHECKED, *_FILES):
            self._take_path(entry)
        elif kind == log.MADE:
            self._take_made(subject, detail == log.OUTPUT)
        elif kind == log.LISTED and not _is_below(subject, self._made_here):
            self._put(rules.LISTING, subject, detail)
        elif kind == log.SEARCHED and not _is_below(subject, self.made):
            self._put(rules.MODULES, subject, self._blobs.put(self._current.modules(subject)))
        elif kind == log.SOUGHT:
            folders = self._current.names_of(detail) if detail else [""]
            self.sought.update(os.path.join(folder, subject) for folder in folders)
        elif kind in (log.VARIABLE, _PATTERN, log.COLLECTED):
            key = f"{rules.COLLECTION if kind == log.COLLECTED else kind} {subject}"
            self.inputs[key] = self._current.state(key)
        elif kind == log.PROGRAM and not self._current.rules_out_program(subject):
            self.doubts.add(f"it starts {subject}, which is not Python")
        elif kind == log.DOUBT:
            self.doubts.add(subject)

    def _take_code(self, entry: Entry) -> None:
        current, path = self._current, entry.subject
        state = current.path_state(path)
        if not log.is_file(state):
            if not _is_below(path, self.made):
                self._take_changed_code(path, state)
        elif entry.kind == log.WHOLE or not path.endswith(".py"):
            self._put_content(rules.FILE, path)
        else:
            outline = current.outline(path)
            # A line at which no function begins holds a lambda or a comprehension, which is a part of TOP.
            part = outline.function_at.get(int(entry.detail), TOP) if entry.kind == log.RAN else TOP
            for name in current.names_of(path):
                key = f"{rules.SOURCE} {name}"
                if key not in self.inputs:
                    self.inputs[key] = [current.state(f"{rules.FILE} {path}"), {}]
                self.inputs[key][1][part] = outline.digest(part)

    def _take_changed_code(self, path: str, state: str) -> None:
        if state == log.NEW:
            self._doubt_change(path)
        else:  # `compile` takes any name
            self._put(rules.PATH, path, state)

    def _take_path(self, entry: Entry) -> None:
        kind, path, state = entry
        if state == log.NEW:
            # Between a parent's making of a file and this reading, another test may have written it.
            if not _is_below(path, self._made_here) and not (
                path in self.sources and _is_below(path, self.made)
            ):
                self._doubt_change(path)
        elif not log.is_file(state):
            is_above_project = self._current.root.startswith(f"{path.rstrip('/')}/")
            was_missed = state == log.ABSENT and self._current.is_in_project(path)
            if not is_above_project and (was_missed or not _is_below(path, self.made)):
                self._put(rules.PATH, path, self._current.without_root(state))
        elif kind in _FILES:
            self._put_content(_FILES[kind], path)
            if not log.is_file(self._current.path_state(path)):
                self._doubt_change(path)
        elif path in self.sources:  # its size changes with every edit, and its content is followed anyway
            self._put(rules.MODE, path, state.rpartition(" ")[2])
        else:
            self._put(rules.PATH, path, state)

    def _take_made(self, path: str, is_output: bool) -> None:
        """A later test or step may need what a test leaves in the project, so that must still be there."""
        current, folder = self._current, os.path.dirname(path)
        if current.is_in_project(path):
            if not _is_below(folder, self.made):
                self._put(rules.PATH, folder, log.FOLDER)
            if is_output and os.path.isfile(path):
                self._put_content(rules.OUTPUT, path)

    def _put_content(self, kind: str, path: str) -> None:
        self._put(kind, path, self._current.state(f"{kind} {path}"))

    def _put(self, kind: str, path: str, state: object) -> None:
        names = self._current.names_of(path)
        for name in names[:1] if state == log.FOLDER else names:  # such as those above the interpreter
            self.inputs.setdefault(f"{kind} {name}", state)

    def _doubt_change(self, path: str) -> None:
        self.doubts.add(f"it uses {self._current.names_of(path)[0]}, which changed while the tests ran")


def _is_below(path: str, places: Set[str]) -> bool:
    while path and path not in places:
        path = path.rpartition("/")[0]
    return bool(path)
