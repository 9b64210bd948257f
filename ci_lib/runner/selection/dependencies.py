"""From what processes have logged to the inputs and the uses that a pass is stored with."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass, field
from pathlib import PurePath

from ci_lib.decisions.selection import checking, keys
from ci_lib.decisions.selection.blobs import Blobs
from ci_lib.decisions.selection.usage import use_of
from ci_lib.imports import kinds
from ci_lib.model.ipc import input_log
from ci_lib.runner.selection.present import Present, path_state
from ci_lib.runner.selection.traces import Entry

# Further kinds of entry, which come from the job and from no log.
NAMED, OWN_FILE, USE = "named", "own", "use"
_SOURCES = (input_log.IMPORTED, input_log.EXECUTED, input_log.WHOLE, input_log.COLLECTED, OWN_FILE)
_PATHS = {input_log.READ: checking.FILE, input_log.CHECKED: checking.PATH, input_log.LISTED: checking.LISTING}
_VARIABLE = re.compile(r"\.[A-Z][A-Z0-9_]+")


@dataclass(frozen=True)
class Dependencies:
    """Of some processes, with those of the processes that they were forked from."""

    entries: Set[Entry] = frozenset()
    loaded: Set[str] = frozenset()
    used: Set[str] = frozenset()
    keys: Set[str] = frozenset()  # of its inputs
    inputs: tuple[str, ...] = ()  # these two are the ids of blobs, the ancestors' first
    uses: tuple[str, ...] = ()
    doubt: str = ""


@dataclass
class _Found:
    inputs: dict[str, str] = field(default_factory=dict)
    uses: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)
    doubts: set[str] = field(default_factory=set)


class Deriver:
    def __init__(self, present: Present, blobs: Blobs, is_temporary: Callable[[str], bool]) -> None:
        self._present, self._blobs, self._is_temporary = present, blobs, is_temporary
        self._with_parts = functools.cache(self._state_with_parts)

    def extend(self, base: Dependencies, entries: Set[Entry]) -> Dependencies:
        present, found = self._present, _Found()
        made = {entry.subject for entry in (*entries, *base.entries) if entry.kind == input_log.MADE}
        for entry in sorted(entries - base.entries):
            if not entry.subject.startswith("/") or not self._is_temporary(entry.subject):
                self._take(entry, made, found)
        loaded = base.loaded | found.loaded
        used = present.sources.further_uses(found.uses, base.used, loaded, found.loaded - base.loaded)
        # Code may look a variable up in a copy of the environment, or pass its name to native code.
        for name in (use[1:] for use in used if _VARIABLE.fullmatch(use)):
            self._add(found, checking.VARIABLE, name + "*" * name.endswith("_"))
        inputs = {key: state for key, state in found.inputs.items() if key not in base.keys}
        needs = filter(None, (state.partition(" ")[2] for state in inputs.values()))
        return Dependencies(
            base.entries | entries,
            loaded,
            base.used | used,
            base.keys | inputs.keys(),
            (*base.inputs, self._blobs.put(inputs, needs)),
            (*base.uses, self._blobs.put(sorted(used))),
            base.doubt or min(found.doubts, default=""),
        )

    def _take(self, entry: Entry, made: Set[str], found: _Found) -> None:
        kind, path = entry.kind, self._present.relative(entry.subject)
        is_output = bool(made) and not made.isdisjoint(_with_parents(entry.subject))
        if kind in _SOURCES or kind == input_log.RAN:
            if not is_output or self._present.is_as_the_job_found_it(path):
                self._take_source(entry, path, found)
        elif kind in _PATHS:
            self._take_path(entry, path, is_output, found)
        elif kind == input_log.NATIVE and not is_output:
            self._add_file(found, checking.LIBRARY, path)
        elif kind == input_log.SEARCHED and not is_output:
            found.inputs[f"{checking.MODULES} {path}"] = self._with_parts(f"{checking.MODULES} {path}")
        elif kind == input_log.SOUGHT:
            folder, name = os.path.split(entry.subject)
            found.uses.add(
                use_of(self._present.relative(folder), keys.module(name)) if folder else keys.module(name)
            )
        elif kind == input_log.VARIABLE:
            self._add(found, checking.VARIABLE, entry.subject)
        elif kind == NAMED:
            self._add(found, entry.detail, entry.subject)
        elif kind == USE:
            found.uses.add(entry.subject)
        elif kind == input_log.DOUBT:
            found.doubts.add(entry.subject)

    def _take_source(self, entry: Entry, path: str, found: _Found) -> None:
        present, key = self._present, f"{checking.SOURCE} {path}"
        if entry.kind in (input_log.EXECUTED, input_log.WHOLE) and not os.path.exists(entry.subject):
            return  # `compile` takes any name
        if path not in found.loaded:
            found.loaded.add(path)
            found.inputs[key] = self._with_parts(key)
            if not present.is_as_the_job_found_it(path):
                found.doubts.add(f"{path} changed while the tests ran")
        found.uses.update(use_of(path, part) for part in self._parts_used(entry, path))

    def _parts_used(self, entry: Entry, path: str) -> Iterator[str]:
        name = PurePath(path).stem
        if entry.kind == input_log.RAN:
            yield self._present.outline(path).function_at.get(int(entry.detail), keys.EFFECTS)
        elif entry.kind == input_log.WHOLE or not path.endswith(".py"):
            yield keys.FILE
        elif entry.kind == OWN_FILE:
            yield from (keys.TOP, keys.EXAMPLES)
        # Each run's collection shows that the other files can still be imported, whatever has changed in them.
        elif entry.kind == input_log.EXECUTED or name == "conftest" or path not in self._present.collected:
            yield keys.TOP
        else:
            yield from (keys.EFFECTS,) if kinds.is_test(name) else (keys.EFFECTS, keys.REGISTRATIONS)

    def _take_path(self, entry: Entry, path: str, is_output: bool, found: _Found) -> None:
        kind, state = _PATHS[entry.kind], entry.detail
        is_above = self._present.root.startswith(entry.subject.rstrip("/") + "/")
        if is_above or (
            is_output and not state.isdecimal() and (state != input_log.ABSENT or path[0] == "/")
        ):
            return
        key = f"{kind} {path}"
        if state == input_log.NEW:
            found.doubts.add(f"it uses {path}, which changed while the tests ran")
        elif kind == checking.FILE and state.isdecimal():
            self._add_file(found, kind, path)
        elif found.inputs.get(key) != input_log.ABSENT:
            found.inputs[key] = path_state(path, state)

    def _add_file(self, found: _Found, kind: str, path: str) -> None:
        self._add(found, kind, path)
        if not self._present.is_as_the_job_found_it(path):
            found.doubts.add(f"it uses {path}, which changed while the tests ran")

    def _add(self, found: _Found, kind: str, subject: str) -> None:
        found.inputs[f"{kind} {subject}"] = self._present.state(f"{kind} {subject}")

    def _state_with_parts(self, key: str) -> str:
        return f"{self._present.state(key)} {self._blobs.put(self._present.parts(key))}"


def named_inputs(patterns: Iterable[str]) -> Iterator[Entry]:
    for pattern in patterns:
        is_variable = pattern.startswith("$")
        yield Entry(
            NAMED,
            pattern.strip("${}") if is_variable else pattern,
            checking.VARIABLE if is_variable else checking.PATTERN,
        )


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
