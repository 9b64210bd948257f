"""Records to JSON lines and back, led by their annotations.

Fields at their default are left out and unknown keys are ignored, so a record can gain a field
without a new format version. For the same reason a stored record's defaults never change.
"""

from __future__ import annotations

import dataclasses
import json
import math
import re
import typing
from enum import Enum
from functools import cache
from typing import Any, Callable, Generic, TypeVar, Union

T = TypeVar("T")


class Codec(Generic[T]):
    """Lines for one union of records, each tagged with the name of its class."""

    def __init__(self, union: object) -> None:
        self._classes = {cls.__name__: cls for cls in typing.get_args(union) or (union,)}

    def prepare(self) -> None:
        """Read the annotations now, so that forked processes need not each do it."""
        for cls in self._classes.values():
            _reader(cls)
            _defaults(cls)

    def encode(self, record: T) -> bytes:
        tagged = {"type": type(record).__name__, **to_plain(record)}
        return json.dumps(tagged, separators=(",", ":")).encode() + b"\n"

    def decode(self, line: bytes) -> T:
        """Raise ValueError for a line that is torn or is none of ours."""
        try:
            plain = json.loads(line)
            return typing.cast(T, from_plain(self._classes[plain["type"]], plain))
        except (AttributeError, KeyError, TypeError, RecursionError, OverflowError) as error:
            raise ValueError(f"not a record: {line[:80]!r}") from error


def replacing_folder(old: str, new: str) -> Callable[[bytes], bytes]:
    """Rewrite encoded records that come from a place where the same files are in another folder."""
    old_text, new_text = (json.dumps(f"{folder}/")[1:-1].encode() for folder in (old, new))
    pattern = re.compile(rb"(?:(?<![\w/.+-])|(?<=\\n))" + re.escape(old_text))
    is_needed = old != new and "/" not in (old, new)
    return lambda data: pattern.sub(lambda _: new_text, data) if is_needed and old_text in data else data


def to_plain(value: Any) -> Any:
    if type(value) in (str, float, int):  # most values, so they are asked for first
        return value
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, (tuple, list)):
        return [to_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        fields = _defaults(typing.cast(Any, type(value)))
        return {name: to_plain(item) for name, default in fields if (item := getattr(value, name)) != default}
    return value


def from_plain(cls: type[T], plain: Any) -> T:
    return typing.cast(T, _reader(typing.cast(Any, cls))(plain))


@cache
def _defaults(cls: Any) -> list[tuple[str, object]]:
    return [
        (
            field.name,
            field.default if field.default_factory is dataclasses.MISSING else field.default_factory(),
        )
        for field in dataclasses.fields(cls)
    ]


@cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Union:
        present = _reader(arguments[0])
        return lambda plain: None if plain is None else present(plain)
    if origin is tuple:
        element = _reader(arguments[0])
        return lambda plain: tuple(map(element, plain))
    if origin is dict:
        value = _reader(arguments[1])
        return lambda plain: {key: value(item) for key, item in plain.items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        fields = {name: _reader(field) for name, field in typing.get_type_hints(hint).items()}
        return lambda plain: hint(**{key: fields[key](item) for key, item in plain.items() if key in fields})
    return _number if hint is float else typing.cast(Callable[[Any], Any], hint)


def _number(plain: Any) -> float:
    if math.isnan(number := float(plain)):
        raise ValueError("NaN is no time")
    return number
