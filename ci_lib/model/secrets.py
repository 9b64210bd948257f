"""Keeps the values of the variables that a pipeline names out of what ci-lib writes.

A value becomes the reference {env:NAME}. So two tests never come to share an id, and an id from a report
can be turned back into the one that pytest knows.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any, Callable, TypeVar
from urllib.parse import quote

from ci_lib.model.references import CALLERS_PREFIX

T = TypeVar("T")

SHORTEST = 6  # a shorter text, such as `1` or `true`, stands everywhere by chance
# Where we or pytest have shortened a text.
_CUT = re.compile(r"(\n\[\.\.\. [^\n]* \.\.\.\]\n|\.\.\.)")
# These fields are names that ci-lib has found by itself, and by which reports find runs, hosts and files.
_OUR_FIELDS = frozenset(("run", "passed_in", "host", "log", "blobs"))


class Secrets:
    def __init__(self, names: Iterable[str], environ: Mapping[str, str]) -> None:
        self._values: dict[str, str] = {}  # by reference
        self._references: dict[str, str] = {}  # by spelling
        for name in names:
            for value in (environ.get(name, ""), environ.get(CALLERS_PREFIX + name, "")):
                for spelling in _spellings(value):
                    self._values.setdefault(f"{{env:{name}}}", value)
                    self._references.setdefault(spelling, f"{{env:{name}}}")
        # A reference is matched too, so that hiding a text twice changes nothing.
        texts = [*self._values, *sorted(self._references, key=len, reverse=True)]
        self._pattern = re.compile("|".join(map(re.escape, texts)))
        self.longest = max(map(len, texts), default=0)

    def __bool__(self) -> bool:
        return bool(self._values)

    def hide(self, record: T) -> T:
        """Take a text, or a record with texts at any depth."""
        return _map_texts(self._hide_text, record) if self else record

    def hide_bytes(self, data: bytes) -> bytes:
        return os.fsencode(self._hide_text(os.fsdecode(data))) if self else data

    def reveal(self, record: T) -> T:
        """Undo `hide`, for the ids that an earlier run has written."""
        return _map_texts(self._reveal_text, record) if self else record

    def _hide_text(self, text: str) -> str:
        parts = _CUT.split(self._pattern.sub(lambda found: self._references.get(found[0], found[0]), text))
        for cut in range(1, len(parts), 2):
            before, after = parts[cut - 1], parts[cut + 1]
            start = max(_overlap(before, spelling) for spelling in self._references)
            end = max(_overlap(spelling, after) for spelling in self._references)
            parts[cut - 1], parts[cut + 1] = (
                before[: len(before) - start] + "*" * start,
                "*" * end + after[end:],
            )
        return "".join(parts)

    def _reveal_text(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._values.get(found[0], found[0]), text)


def _spellings(value: str) -> list[str]:
    """Tracebacks quote a value, and indent each of its lines."""
    if len(value) < SHORTEST:
        return []
    quoted = (repr(value)[1:-1], json.dumps(value)[1:-1], repr(os.fsencode(value))[2:-1])
    encoded = (quote(os.fsencode(value), safe=""), value.replace("'", shlex.quote("'")[1:-1]))
    lines = (line.strip() for text in (value, *quoted, *encoded) for line in text.splitlines())
    return [line for line in dict.fromkeys(lines) if len(line) >= SHORTEST]


def _overlap(left: str, right: str) -> int:
    """Return the length of the longest end of `left` that begins `right`, or 0 if that is short."""
    at = max(0, len(left) - len(right)) - 1
    while len(right) >= SHORTEST and (at := left.find(right[:SHORTEST], at + 1)) >= 0:
        if right.startswith(left[at:]):
            return len(left) - at
    return 0


def _map_texts(change: Callable[[str], str], record: T) -> T:
    def visit(value: Any) -> Any:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, tuple):
            return tuple(map(visit, value))
        if isinstance(value, dict):
            return {visit(key): visit(item) for key, item in value.items()}
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            names = (field.name for field in dataclasses.fields(value) if field.name not in _OUR_FIELDS)
            return dataclasses.replace(value, **{name: visit(getattr(value, name)) for name in names})
        return value

    changed: T = visit(record)
    return changed
