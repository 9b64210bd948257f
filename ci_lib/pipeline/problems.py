"""Data that remembers its lines, and the complaints that point at them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Union

from ci_lib.model.errors import UsageError

Key = Union[str, int]


@dataclass(frozen=True, order=True)
class Place:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Unquoted(str):
    """Text that another reader of YAML might take for a number or a boolean."""


class Section(dict[str, Any]):
    """A YAML mapping. Its values are text, None, sections and items."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.places: dict[Key, Place] = {}

    def put(self, key: str, value: object, place: Place) -> None:
        self[key] = value
        self.places[key] = place


class Items(list[Any]):
    """A YAML sequence."""

    def __init__(self) -> None:
        self.places: dict[Key, Place] = {}

    def put(self, value: object, place: Place) -> None:
        self.places[len(self)] = place
        self.append(value)


def locate(document: Section, path: Iterable[Key]) -> Place:
    """Return the line of the deepest part of `path` that was written. One value stands for a list of one."""
    place = document.place
    value: Any = document
    for key in path:
        if key in getattr(value, "places", ()):
            place, value = value.places[key], value[key]
        elif key != 0:
            break
    return place


class Problems:
    """Gathers complaints, so that the user gets them all at once."""

    def __init__(self) -> None:
        self._errors: list[tuple[Place, str]] = []
        self._warnings: list[tuple[Place, str]] = []

    def error(self, place: Place, text: str) -> None:
        self._errors.append((place, text))

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """Note a UsageError from the block as an error at `place`, and carry on."""
        try:
            yield
        except UsageError as error:
            self.error(place, str(error))

    def warn(self, place: Place, text: str) -> None:
        self._warnings.append((place, text))

    def count(self) -> int:
        return len(self._errors)

    def check(self) -> None:
        if self._errors:
            raise UsageError("\n".join(_lines(self._errors)))

    def warnings(self) -> tuple[str, ...]:
        return _lines(self._warnings)


def _lines(complaints: list[tuple[Place, str]]) -> tuple[str, ...]:
    # A slip under an anchor is met once for each alias.
    distinct = sorted(dict.fromkeys(complaints), key=lambda complaint: complaint[0])
    return tuple(f"{place}: {text}" for place, text in distinct)
