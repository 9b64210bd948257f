"""How a field of a record becomes a key of the pipeline file.

One line declares a key:

    wait: Duration = key("How long a job may wait for its nodes.", 3600.0)

`pipeline.schema` makes the validation and the JSON Schema from that line. The field's type says how the value
is written: `str`, `bool`, one of the types below, another record, or a tuple or a dict of those.
`pipeline.fields` has the reader of each type. This module imports neither, so the records cost no time at
start-up, and can be sent to the environment under test.
"""

from __future__ import annotations

import dataclasses
from dataclasses import MISSING, dataclass
from typing import Annotated, Any


@dataclass(frozen=True)
class Key:
    help: str
    name: str = ""  # in the file, if it is not the field's name
    written: object = None  # its type in the file, if the loader turns that into the field's type
    is_required: bool = False
    is_form: bool = False  # a mapping has exactly one of its forms, such as `suite` or `run`
    only_with: str = ""  # the form that this key belongs to


def key(help: str, default: object = MISSING, *, factory: Any = None, **details: Any) -> Any:
    """Declare a field that is a key. It has a default, or else a factory. `Key` lists the details."""
    metadata = {Key: Key(help, **details)}
    if default is MISSING:
        return dataclasses.field(default_factory=factory, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


INLINE = {"inline": True}  # as a field's metadata: the keys of its record stand beside the other keys


@dataclass(frozen=True)
class Count:
    least: int
    most: int
    or_auto: bool = False
    or_axis: bool = False  # a placeholder such as {CHIPS} is read as the name of that axis


@dataclass(frozen=True)
class Choice:
    what: str
    known: tuple[str, ...]
    synonyms: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Reference:
    """The name of another entry of the pipeline."""

    kind: str  # suite, matrix or image


@dataclass(frozen=True)
class Version:
    component: str


AnyText = Annotated[str, "text that is kept as written, and may be empty"]
Arguments = Annotated[tuple[str, ...], "a list of words, or one text that is split as a shell does"]
Axes = Annotated[dict[str, tuple[str, ...]], "one or more values for each of some axes"]
Backend = Annotated[str, "the backend of a device family"]
Cron = Annotated[str, "a schedule of five fields"]
Day = Annotated[str, "a date, as YYYY-MM-DD"]
Duration = Annotated[float, "a time, in seconds once it is read"]
ExistingPath = Annotated[str, "a path that exists"]
Fallback = Annotated[str, "the backend that needs no device, or the word for emulated chips"]
Format = Annotated[int, "the version of the file's format"]
InnerPath = Annotated[str, "a path within the repository"]
Label = Annotated[str, "a label of a merge request"]
Name = Annotated[str, "the name of an entry"]
PassedThrough = Annotated[dict[str, object], "a mapping that another program reads"]
Reason = Annotated[str, "text that is not a boolean"]
Registry = Annotated[str, "a registry of images, with its path"]
Release = Annotated[tuple[int, int], "a major and a minor version"]
Size = Annotated[int, "a size, in bytes once it is read"]
Source = Annotated[str, "what pip installs, with no credential"]
Variable = Annotated[str, "the name of an environment variable"]
