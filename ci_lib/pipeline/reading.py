"""One YAML file to sections, items and text.

Values are built from the parser's events. So no scalar ever becomes a number (2.10 is not 2.1), and
a limit stops the work at the line that passes it.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError

from ci_lib.pipeline.problems import Items, Place, Problems, Section, Unquoted

MAX_BYTES = 512 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded
MAX_CHARACTERS = 8_000_000  # likewise
MAX_FILES_WORTH = 4  # a folder may hold this many times what one file may

_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq"))}
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffe\uffff]")
# The parser looks far ahead over open brackets, and slowly, before it gives the first event.
_MANY_OPENINGS = re.compile(rf"(?:[\[{{] *){{{4 * MAX_DEPTH}}}")
_TOO_DEEP = f"Values nest more than {MAX_DEPTH} deep. Look for an unclosed bracket."
# YAML takes the > of a range for the start of a text block, and its ! for the start of a tag.
_BARE_RANGE = re.compile(r"(?<=:) +((?:>=? ?\d[\w.*+-]*|!= ?\d[\w.*+-]*)(?:, ?[<>!=]+ ?\d[\w.*+-]*)*)")


class _Refused(Exception):
    """Reading cannot go on past this line."""

    def __init__(self, line: int, text: str) -> None:
        super().__init__(text)
        self.line = line


@dataclass
class Totals:
    """What all the files of one pipeline have added up to so far."""

    bytes: int = 0
    values: int = 0
    characters: int = 0

    @property
    def is_too_much(self) -> bool:
        shares = (self.bytes / MAX_BYTES, self.values / MAX_VALUES, self.characters / MAX_CHARACTERS)
        return max(shares) > MAX_FILES_WORTH


def read(path: Path, problems: Problems, totals: Totals) -> Section | None:
    """Return the file's top level, or None if its problems leave nothing to check further."""
    try:
        text = _text(path)
        totals.bytes += len(text.encode())
        document = _parse(text, str(path), problems, totals)
    except _Refused as refusal:
        problems.error(Place(str(path), refusal.line), str(refusal))
        return None
    if document is None:
        return Section(Place(str(path), 1))
    if not isinstance(document, Section):
        problems.error(Place(str(path), 1), "A pipeline is a mapping. Start with the line `version: 1`.")
        return None
    return document


def lines_of(path: Path, problems: Problems) -> list[str]:
    """Return the lines of a file that the pipeline names, under the same rules."""
    try:
        return _text(path).split("\n")
    except _Refused as refusal:
        problems.error(Place(str(path), refusal.line), str(refusal))
        return []


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _Refused(1, f"Cannot read the file: {error.strerror}. Check its permissions.") from None
    if len(data) > MAX_BYTES:
        raise _Refused(1, f"The file is over {MAX_BYTES // 1024} KiB. Split it into a folder of files.")
    try:
        text = io.StringIO(data.decode("utf-8-sig"), newline=None).read()  # which makes every line end \n
    except UnicodeDecodeError as error:
        line = len(error.object[: error.end].splitlines())
        raise _Refused(
            line, "This line is not UTF-8 (UTF-16, GBK or Latin-1?). Save the file as UTF-8."
        ) from None
    if found := _UNPRINTABLE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        remedy = "Remove it, or save the file as UTF-8 if it is in UTF-16."
        raise _Refused(line, f"YAML forbids the character U+{ord(found[0]):04X}. {remedy}")
    if found := _MANY_OPENINGS.search(text):
        raise _Refused(text.count("\n", 0, found.start()) + 1, _TOO_DEEP)
    return text


def _parse(text: str, file: str, problems: Problems, totals: Totals) -> object:
    try:
        return _Builder(text, file, problems, totals).document()
    except (MarkedYAMLError, _Refused) as error:
        lines = text.split("\n")
        refusal = error if isinstance(error, _Refused) else _explain(error, lines)
    if bare := _BARE_RANGE.search(lines[refusal.line - 1]):
        remedy = f'Quote it: "{bare[1]}". Do the same with every range that starts with > or !.'
        raise _Refused(refusal.line, f"YAML cannot read a bare {bare[1]}. {remedy}")
    raise refusal


def _explain(error: MarkedYAMLError, lines: list[str]) -> _Refused:
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
    numbers = [min(line + 1, len(lines)) for line in marks] or [1]
    # A key that lacks a plain colon is noticed only at the next key.
    earlier = [number for number in range(1, numbers[0]) if lines[number - 1].partition("#")[0].strip()]
    for number in (*numbers, *earlier[-1:]):
        line = lines[number - 1].partition(" #")[0]
        if "\t" in line:
            return _Refused(number, "YAML allows no tab here. Use spaces.")
        if found := re.search("[\xa0\u3000\uff1a\uff0c]", line):
            plain = {"\uff1a": "colon and a space", "\uff0c": "comma"}.get(found[0], "space")
            return _Refused(number, f"YAML does not take U+{ord(found[0]):04X} here. Type a plain {plain}.")
    # What was left open is at fault, not the far line on which the parser gave up.
    is_open = bool(re.search("flow|quoted|simple key", error.context or ""))
    remedy = "Check the indentation, and quote text that holds `: ` or any of * & ! % @ { } [ ] > |."
    cause = " ".join(filter(None, (error.problem, error.context)))
    return _Refused(numbers[-1] if is_open else numbers[0], f"This is not valid YAML: {cause}. {remedy}")


class _Builder:
    def __init__(self, text: str, file: str, problems: Problems, totals: Totals) -> None:
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._file = file
        self._problems = problems
        self._anchors: dict[str, tuple[object, int, int, int]] = {}  # each with its two sizes and its height
        self._totals = totals
        self._values = 0
        self._characters = 0
        self._deepest = 0

    def document(self) -> object:
        document = None
        for event in self._events:
            if isinstance(event, events.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if document is not None and value is not None:
                    remedy = "Remove the `---`, or give each document a file of its own."
                    raise _Refused(self._place(event).line, f"A second YAML document starts here. {remedy}")
                document = document if value is None else value
        return document

    def _value(self, event: Any, depth: int) -> object:
        line = self._place(event).line
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                remedy = f"Define &{event.anchor} above, or put the text in quotes."
                raise _Refused(line, f"YAML reads *{event.anchor} as an alias, and finds no anchor. {remedy}")
            value, values, characters, height = self._anchors[event.anchor]
            self._count(line, values, characters, depth + height)
            return value
        if event.tag not in _TAGS:
            raise _Refused(line, f"YAML reads {event.tag} as a tag. Put the text in quotes.")
        values_before, characters_before = self._values, self._characters
        deepest_outside, self._deepest = self._deepest, 0
        self._count(line, 1, len(event.value) if isinstance(event, events.ScalarEvent) else 0, depth)
        if isinstance(event, events.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, events.SequenceStartEvent):
            value = self._items(depth + 1)
        else:
            value = self._section(self._place(event), depth + 1)
        if event.anchor:
            sizes = (self._values - values_before, self._characters - characters_before)
            self._anchors[event.anchor] = (value, *sizes, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_outside)
        return value

    def _count(self, line: int, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._totals.values += values
        self._totals.characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise _Refused(line, _TOO_DEEP)
        if self._values > MAX_VALUES:
            raise _Refused(line, f"The file expands to over {MAX_VALUES:,} values. Nest fewer aliases.")
        if self._characters > MAX_CHARACTERS:
            raise _Refused(
                line, f"The file expands to over {MAX_CHARACTERS:,} characters. Use fewer aliases."
            )
        if self._totals.is_too_much:
            cause = f"The folder's files hold over {MAX_FILES_WORTH} times what one file may."
            raise _Refused(line, f"{cause} Split them into several pipelines.")

    def _scalar(self, event: Any) -> str | None:
        if re.search("[\0\ud800-\udfff]", event.value):
            raise _Refused(self._place(event).line, "An escape here gives NUL or a surrogate. Remove it.")
        if event.style or event.tag:
            return str(event.value)
        return None if event.value in _NULLS else Unquoted(event.value)

    def _items(self, depth: int) -> Items:
        items = Items()
        while not isinstance(event := next(self._events), events.SequenceEndEvent):
            items.put(self._value(event, depth), self._place(event))
        return items

    def _section(self, start: Place, depth: int) -> Section:
        section = Section(start)
        bases: list[Section] = []
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            place = self._place(event)
            key, value = self._value(event, depth), self._value(next(self._events), depth)
            if not isinstance(key, str):
                self._problems.error(place, "A key must be text. Put it in quotes.")
            elif key == "<<":
                bases += self._bases(value, place)
            elif key in section:
                first = section.places[key].line
                self._problems.error(place, f"The key {key!r} is already on line {first}. Keep one of them.")
            else:
                section.put(str(key), value, place)
        for base in bases:
            for key in (key for key in base if key not in section):
                section.put(key, base[key], base.places[key])
        return section

    def _bases(self, value: object, place: Place) -> list[Section]:
        bases = value if isinstance(value, Items) else [value]
        if not all(isinstance(base, Section) for base in bases):
            self._problems.error(place, "Only mappings can be merged. Write `<<: *anchor`.")
        return [base for base in bases if isinstance(base, Section)]

    def _place(self, event: Any) -> Place:
        return Place(self._file, event.start_mark.line + 1)
