"""Whether a recorded pass still holds, and if it does not, why.

A pass has tables of inputs. Each maps `KIND SUBJECT` to the state that the subject had.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Protocol

from ci_lib.decisions.selection.blobs import Blobs, Damaged
from ci_lib.decisions.selection.usage import changed_keys, use_of
from ci_lib.model.passes import Pass

# The state of these two is a digest, a space, and the id of a blob with the digests of their parts.
SOURCE, MODULES = "source", "modules"
FILE, PATH, LISTING, LIBRARY, VARIABLE, PATTERN = "file", "path", "listing", "library", "variable", "pattern"
COLLECTED = "collected"  # a source file that pytest's collection had imported

_WORDS = {
    FILE: "{} has changed",
    PATH: "{} was added, removed or resized",
    LISTING: "the folder {} has other entries",
    LIBRARY: "the native library {} has changed",
    VARIABLE: "the variable {} has changed",
    PATTERN: "the input {} has changed",
    COLLECTED: "the tests no longer import {}",
}


class Present(Protocol):
    """How things are now."""

    collected: Set[str]

    def state(self, key: str) -> str: ...

    def parts(self, key: str) -> Mapping[str, str]: ...

    def acts_on_import(self, path: str) -> bool: ...


class Checker:
    def __init__(self, blobs: Blobs, present: Present, only_the_checkout: bool = False) -> None:
        """`only_the_checkout`: it ignores all in which two machines with the same commit may differ."""
        self._blobs, self._present, self._only_the_checkout = blobs, present, only_the_checkout
        self._changes = functools.cache(self._changes_in)
        self._used_change = functools.cache(self._find_used_change)
        self._other_setting = functools.cache(self._find_other_setting)
        self._changed_parts = functools.cache(self._find_changed_parts)

    def why_stale(self, one: Pass, settings: str) -> str:
        """Empty if it holds. `settings` is the id of the batch's present ones."""
        try:
            why = one.doubt or (
                "" if self._only_the_checkout else self._other_setting(one.settings, settings)
            )
            for inputs in one.inputs:
                why = why or self._changes(inputs)[0]
            for inputs in one.inputs:
                for uses in one.uses if not why and self._changes(inputs)[1] else ():
                    why = why or self._used_change(inputs, uses)
        except Damaged:
            return "its record is damaged"
        return why

    def _find_other_setting(self, before: str, now: str) -> str:
        changed = changed_keys(self._blobs.get(before), self._blobs.get(now)) if before != now else []
        return f"{changed[0]} has changed" if changed else ""

    def _changes_in(self, inputs: str) -> tuple[str, Sequence[tuple[str, str]]]:
        """A change that matters to every test with these inputs, or else the parts that have changed."""
        table: dict[str, str] = self._blobs.get(inputs)
        parts: list[tuple[str, str]] = []
        for key, before in table.items():
            kind, _, subject = key.partition(" ")
            if self._only_the_checkout and (kind == VARIABLE or subject.startswith("/")):
                continue
            state, _, blob = before.partition(" ")
            if state != self._present.state(key):
                if not blob:
                    return _WORDS[kind].format(subject or "anything"), ()
                parts += ((subject, part) for part in self._changed_parts(key, blob))
        return next(self._new_imports(table), ""), parts

    def _new_imports(self, table: Mapping[str, str]) -> Iterator[str]:
        for path in sorted(self._present.collected) if f"{COLLECTED} " in table else ():
            if f"{COLLECTED} {path}" not in table and self._present.acts_on_import(path):
                yield f"the tests now import {path}, which may change other modules"

    def _find_changed_parts(self, key: str, blob: str) -> list[str]:
        return changed_keys(self._blobs.get(blob), self._present.parts(key))

    def _find_used_change(self, inputs: str, uses: str) -> str:
        used = set(self._blobs.get(uses))
        for path, part in self._changes(inputs)[1]:
            if part in used or use_of(path, part) in used:
                return f"{path}: {part} has changed"
        return ""
