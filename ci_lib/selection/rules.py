"""Whether a recorded pass still holds, and if it does not, why.

A pass has tables of inputs. Each maps `KIND SUBJECT` to the state that the subject had.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from ci_lib.model.batches import containers
from ci_lib.model.passes import Pass
from ci_lib.selection.blobs import Blobs, Damaged
from ci_lib.selection.outline import TOP, Outline

RULE = 3  # the version of what a pass depends on. A pass that was recorded by another does not hold.

SOURCE = "source"  # its state is the file's digest, and a table with the digests of the parts that count
MODULES = "modules"  # its state is the id of a blob that says what an import of each name finds in the folder
FILE, OUTPUT, PATH, MODE, LISTING, LIBRARY = "file", "output", "path", "mode", "listing", "library"
VARIABLE, PATTERN, COLLECTION = "variable", "pattern", "collection"

_WORDS = {
    FILE: "{} has changed",
    OUTPUT: "{} is no longer as the test left it",
    PATH: "{} was added, removed or changed",
    MODE: "the permissions of {} have changed",
    LISTING: "the folder {} has other entries",
    LIBRARY: "the native library {} has changed",
    VARIABLE: "the variable {} has changed",
    PATTERN: "the input {} has changed",
    COLLECTION: "its process imports all test files, and those are not the same as before",
}
_WALKED = "it goes through all variables, and one has changed"


class CurrentInputs(Protocol):
    """It tells the state that each input has now."""

    def state(self, key: str) -> str | None:
        """Return None if that cannot be known yet."""

    def outline(self, path: str) -> Outline: ...

    def modules(self, folder: str) -> Mapping[str, str]: ...


class Checker:
    """It looks at each input once, so it is of no use after a test has run."""

    def __init__(self, blobs: Blobs, current: CurrentInputs, only_sources: bool = False) -> None:
        """With `only_sources` it ignores all in which two machines with the same commit may differ."""
        self._blobs, self._current, self._only_sources = blobs, current, only_sources
        self._state = functools.cache(current.state)
        self._changes = functools.cache(self._changes_in)
        self._other_setting = functools.cache(self._find_other_setting)

    def why_stale(self, earlier: Pass, settings: str) -> str:
        """Return why the pass no longer holds, or nothing. `settings` is the id of the batch's present ones."""
        if earlier.rule != RULE:
            return "another version of ci-lib recorded its pass"
        try:
            why = earlier.doubt or self._other_setting(earlier.settings, settings)
            why = why or next(filter(None, (self._changes(table)[0] for table in earlier.inputs)), "")
            return why or self._other_module(earlier)
        except Damaged:
            return "its record is damaged"

    def _find_other_setting(self, before: str, now: str) -> str:
        if before == now or self._only_sources:
            return ""
        return f"{_changed(self._blobs.get(before), self._blobs.get(now))[0]} has changed"

    def _changes_in(self, table: str) -> tuple[str, Sequence[tuple[str, str]]]:
        """Return a change that matters in any case, or else the folders and names of the modules that differ."""
        modules: list[tuple[str, str]] = []
        for key, before in self._blobs.get(table).items():
            kind, _, subject = key.partition(" ")
            if self._only_sources and (kind != SOURCE or subject.startswith(("/", "../"))):
                continue
            if kind == SOURCE:
                if why := self._change_in_source(subject, before):
                    return why, ()
            elif kind == MODULES:
                names = _changed(self._blobs.get(before), self._current.modules(subject))
                modules += ((subject, name) for name in names)
            elif self._state(key) not in (before, None):
                return _WALKED if key == f"{VARIABLE} *" else _WORDS[kind].format(subject), ()
        return "", modules

    def _change_in_source(self, path: str, before: Any) -> str:
        content, parts = before
        if self._state(f"{FILE} {path}") == content:
            return ""
        outline = self._current.outline(path)
        for part, digest in sorted(parts.items()):
            if outline.digest(part) != digest:
                outside = f"{path} has changed outside the bodies of its functions"
                return outside if part == TOP else f"{path}: {part}() has changed"
        return ""

    def _other_module(self, earlier: Pass) -> str:
        changed = [module for table in earlier.inputs for module in self._changes(table)[1]]
        sought = {name for names in earlier.uses for name in self._blobs.get(names)} if changed else ()
        for folder, name in changed:
            if name in sought or f"{folder}/{name}" in sought:
                return f"the module {name} was added to {folder}, or removed"
        return ""


def valid_passes(passes: Iterable[Pass], failures: Mapping[str, float]) -> tuple[Pass, ...]:
    """A failure ends the earlier passes of its test, or of all tests in its file or folder."""

    def has_failed_since(earlier: Pass) -> bool:
        names = (name for verdict in earlier.verdicts for name in containers(verdict.test))
        return any(failures.get(name, 0) >= earlier.at for name in (earlier.batch, *names))

    return tuple(earlier for earlier in passes if not (failures and has_failed_since(earlier)))


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return sorted({key for key, _ in before.items() ^ now.items()})
