"""The reader of each type in `model.keys`. Each reads text, and words its own complaints."""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from pydantic import (
    BeforeValidator,
    GetJsonSchemaHandler,
    GetPydanticSchema,
    ValidationInfo,
)
from pydantic_core import core_schema

from ci_lib.devices import gates, names
from ci_lib.devices.families import BACKENDS, CPU
from ci_lib.model import keys
from ci_lib.model.durations import parse_duration
from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.gates import Gate
from ci_lib.model.hardware.emulation import EMULATED
from ci_lib.model.hardware.versions import COMPONENTS
from ci_lib.model.mounts import Mount
from ci_lib.model.options import AUTO
from ci_lib.model.suite import CLAIMED_AXES
from ci_lib.pipeline import axes
from ci_lib.pipeline.problems import Items, Problems, Section, Unquoted

# An editor's YAML parser turns some of our texts into numbers and booleans.
_SCALAR = {"type": ["string", "number", "boolean"]}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Context:
    """What a value is checked against."""

    root: Path
    names: dict[str, list[str]]  # by kind: suite, matrix, image
    problems: Problems


def reader_of(written: Any) -> GetPydanticSchema | None:
    """Return the reader of a type, or None if the type is made of other types."""
    detail = get_args(written)[1] if get_origin(written) is Annotated else None
    if isinstance(detail, keys.Count):
        return _count(detail)
    if isinstance(detail, keys.Choice):
        return _choice(detail)
    if isinstance(detail, keys.Reference):
        return _reference(detail.kind)
    if isinstance(detail, keys.Version):
        return _scalar(lambda text: axes.spell(detail.component, text))
    return _READERS.get(written)


def one_or_list(item: Any) -> Any:
    """Return the type of a list for which one value may stand."""
    return Annotated[
        tuple[item, ...],
        BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
        GetPydanticSchema(get_pydantic_json_schema=_list_schema),
    ]


def context_of(info: ValidationInfo) -> Context:
    assert isinstance(info.context, Context)
    return info.context


def _reader(read: Callable[[Any, Context], object], schema: dict[str, Any]) -> GetPydanticSchema:
    """Join the function that reads a value with the schema that describes it to an editor."""

    def validate(value: object, info: ValidationInfo) -> object:
        try:
            return read(value, context_of(info))
        except UsageError as error:
            raise ValueError(str(error)) from None

    return GetPydanticSchema(
        lambda *_: core_schema.with_info_plain_validator_function(validate), lambda *_: dict(schema)
    )


def _scalar(read: Callable[[str], object], schema: dict[str, Any] = _SCALAR) -> GetPydanticSchema:
    return _reader(lambda value, _: read(_filled(value)), schema)


def _text(value: object) -> str:
    if isinstance(value, dict):
        raise UsageError("Expected text, found a mapping. Quote text that starts with { or holds `: `.")
    if isinstance(value, list):
        raise UsageError("Expected one value, found a list. Give one, in quotes if it starts with [.")
    if value is None:
        raise UsageError('A value is missing. Give one, or "" for empty text.')
    return str(value)


def _filled(value: object) -> str:
    if value is None or not _text(value).strip():
        raise UsageError("A value is empty. Fill it in or remove it.")
    return _text(value).strip()


def _count(count: keys.Count) -> GetPydanticSchema:
    least, most = count.least, count.most

    def read(text: str) -> int | str:
        if count.or_axis and (found := re.fullmatch(r"\{(\w+)\}", text)):
            return found[1]
        if count.or_auto and text.lower() == "auto":
            return AUTO
        if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
            auto = "auto, or " if count.or_auto else ""
            raise UsageError(f"{text!r} does not fit here. Give {auto}a whole number from {least} to {most}.")
        return int(text)

    return _scalar(read, {"type": ["integer", "string"], "minimum": least, "maximum": most})


def _choice(choice: keys.Choice) -> GetPydanticSchema:
    known, synonyms = choice.known, dict(choice.synonyms)

    def read(text: str) -> str:
        if text.lower() not in (*known, *synonyms):
            raise UsageError(f"Unknown {choice.what} {text!r}. {suggest(text, known)}")
        return synonyms.get(text.lower(), text.lower())

    return _scalar(read, {"enum": [*known, *synonyms]})


def _reference(kind: str) -> GetPydanticSchema:
    def read(value: object, context: Context) -> str:
        name = _filled(value)
        if name not in context.names[kind]:
            raise UsageError(f"Unknown {kind} {name!r}. {suggest(name, context.names[kind])}")
        return name

    return _reader(read, _SCALAR)


def _arguments(value: object, _: Context) -> tuple[str, ...]:
    if isinstance(value, list):
        return tuple(map(_text, value))
    try:
        return tuple(shlex.split(_text(value)))
    except ValueError as error:
        raise UsageError(f"{error}. Write the arguments as a list.") from None


def _flag(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise UsageError(f"{text!r} does not fit here. Write true or false.")
    return _BOOLEANS[text.lower()]


def _reason(text: str) -> str:
    if text.lower() in _BOOLEANS:  # `disabled: false` must not disable anything
        raise UsageError(f"{text!r} is not a reason. Say why, or remove the key to run these tests.")
    return text


def _format(text: str) -> int:
    if text not in ("1", "1.0"):
        raise UsageError(f"This ci-lib does not read format {text!r}. Write `version: 1`, or upgrade it.")
    return 1


def _name(value: object, _: Context) -> str:
    name = _filled(value)
    if name != value or name.startswith("-") or not name.isprintable() or len(name) > 200:
        remedy = "Use up to 200 printable characters, with no - in front and no space at either end."
        raise UsageError(f"{value!r:.60} cannot be a name. {remedy}")
    return name


def _variable(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", text, re.ASCII):
        raise UsageError(f"{text!r} cannot name a variable. Use letters, digits and _, with no digit first.")
    return text


def _size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([kmgt])i?b?", text.lower())
    if not found or not float(found[1]):
        raise UsageError(f"{text!r} is not a size. Write it like 512m or 16g.")
    return int(float(found[1]) * 1024 ** ("kmgt".index(found[2]) + 1))


def _mount(text: str) -> Mount:
    parts = text.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "rw"
    if len(parts) > 2 or not parts[0] or not parts[-1].startswith("/"):
        raise UsageError(f"{text!r} is not a mount. Write it like /data, ~/models:/models or /data:/data:ro.")
    return Mount(parts[0], parts[-1], read_only=mode == "ro")


def _source(text: str) -> str:
    found = re.search(r"(?:https?://|://[^/@:]*:)(?:[^/@:]*:)?([^/@:]+)@", text)
    if found and not found[1].startswith("$"):
        raise UsageError("This URL holds a credential. Name a variable in its place, like ${CI_JOB_TOKEN}.")
    return text


def _registry(text: str) -> str:
    if not re.fullmatch(r"[\w${}.-]+(:[0-9]+)?(/[a-z0-9_.-]+|/\$\{?\w+\}?)*/?", text, re.ASCII):
        remedy = "Write it like registry.example.com/team, with a lower-case path and no scheme or user."
        raise UsageError(f"This is not a registry. {remedy}")
    return text.rstrip("/")


def why_missing(root: Path, text: str) -> str | None:
    """Return a complaint if there is no such path. It names the nearest path that exists."""
    path = root / text
    if os.path.exists(path):
        return None
    parent = next(folder for folder in path.parents if os.path.isdir(folder))
    wanted = path.relative_to(parent).parts[0]
    advice = suggest(wanted, os.listdir(parent) if os.access(parent, os.R_OK) else ())
    if "*" in text or "\\" in text:
        advice = "Name a file or a folder, with / between its parts and no wildcard."
    elif not advice.startswith("Did"):
        advice = f"Paths start from {root}."
    return f"The path {text!r} does not exist. {advice}"


def _path(value: object, context: Context) -> str:
    if complaint := why_missing(context.root, _filled(value)):
        raise UsageError(complaint)
    return _filled(value)


def _inner_path(text: str) -> str:
    if text.startswith(("/", "~")) or ".." in text.split("/"):
        raise UsageError(f"{text!r} is outside the repository. Give a path from its root.")
    return text.removeprefix("./") or "."


def _label(text: str) -> str:
    if re.search(r"[,${}]", text) or not text.isprintable() or len(text) > 50:
        raise UsageError(f"{text!r:.60} cannot be a label. Use up to 50 characters, and none of , $ {{ }}.")
    return text


def _cron(text: str) -> str:
    if not re.fullmatch(r"[\w*,/-]+( +[\w*,/-]+){4}", text, re.ASCII):
        raise UsageError(f'{text!r} is not a schedule. Give five fields, like "17 18 * * *".')
    return text


def _day(text: str) -> str:
    try:
        return datetime.strptime(text, "%Y-%m-%d").date().isoformat()
    except ValueError:
        raise UsageError(f"{text!r} is not a date. Write it like 2027-01-31.") from None


def _release(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,3})(?:\.([0-9]{1,3}))?(\.[0-9]+)?", text)):
        raise UsageError(f"{text!r} is not a version. Write it like 19.1.")
    return int(found[1]), int(found[2] or 0)


def _passed_through(value: object, _: Context) -> object:
    if not isinstance(value, Section):
        raise UsageError("Expected a mapping of the platform's own keys for a job.")
    return _typed(value)


def _typed(value: object) -> object:
    """Only what cannot be meant as text loses its quotes: 3.10 stays 3.10."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if isinstance(value, Unquoted) and re.fullmatch(r"true|false|0|-?[1-9][0-9]{0,14}", value):
        return json.loads(value)
    return value if value is None else str(value)


def _gate(value: object, context: Context) -> Gate:
    if not isinstance(value, Section):
        raise UsageError('Expected a mapping of gates. Write it like {device: A2, cann: ">=8.5.0"}.')
    sound = {}
    for key, wanted in value.items():  # one by one, since parsing stops at its first complaint
        with context.problems.at(value.places[key]):
            for doubt in gates.doubts(gates.parse_gate({key: "" if wanted is None else wanted})):
                context.problems.warn(value.places[key], doubt)
            sound[key] = wanted
    return gates.parse_gate(sound)


def _axes(value: object, context: Context) -> dict[str, tuple[str, ...]]:
    if not isinstance(value, Section):
        raise UsageError("Expected a mapping of axes. Write it like {cann: [8.5.0, 9.0.0], torch: 2.9.0}.")
    choices = {}
    for axis, written in value.items():
        values = written if isinstance(written, Items) else [written]
        places = written.places if isinstance(written, Items) else {0: value.places[axis]}
        spelled = []
        with context.problems.at(value.places[axis]):
            axes.check_axis(axis)
            if not values:
                raise UsageError(f"The axis {axis!r} has no values. Give it one, or remove it.")
        for index, text in enumerate(values):
            with context.problems.at(places[index]):
                spelled.append(axes.spell(axis, _filled(text) if axis in CLAIMED_AXES else _text(text)))
                if re.search(", |[\uff0c\u3001]", spelled[-1]):
                    context.problems.warn(places[index], f"{text!r} is one value. Write several like [a, b].")
                if axis == "device" and (doubt := names.doubt(spelled[-1])):
                    context.problems.warn(places[index], doubt)
        choices[axis] = tuple(dict.fromkeys(spelled))
    return choices


def _one_or_more(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}


def _list_schema(schema: core_schema.CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
    return _one_or_more(handler(schema)["items"])


_GATE_SCHEMAS = {
    "device": _one_or_more({"type": "string"}),
    "devices": {"type": ["integer", "string"], "minimum": 1},
    "backend": _one_or_more({"enum": list(BACKENDS)}),
    "cann_modules": {"type": "object", "additionalProperties": _SCALAR},
    **dict.fromkeys(COMPONENTS, _SCALAR),
}
_GATE_SCHEMA = {
    "type": "object",
    "properties": {key: _GATE_SCHEMAS.get(key, {}) for key in gates.KEYS},
    "additionalProperties": False,
}
_AXES_SCHEMA = {
    "type": "object",
    "properties": dict.fromkeys(CLAIMED_AXES, _one_or_more(_SCALAR)),
    "additionalProperties": _one_or_more(_SCALAR),
}

_READERS: dict[object, GetPydanticSchema] = {
    str: _scalar(str),
    bool: _scalar(_flag, {"type": "boolean"}),
    Gate: _reader(_gate, _GATE_SCHEMA),
    Mount: _scalar(_mount),
    keys.AnyText: _reader(lambda value, _: _text(value), _SCALAR),
    keys.Arguments: _reader(_arguments, _one_or_more(_SCALAR)),
    keys.Axes: _reader(_axes, _AXES_SCHEMA),
    keys.Backend: _choice(keys.Choice("backend", BACKENDS)),
    keys.Cron: _scalar(_cron),
    keys.Day: _scalar(_day, {"type": "string"}),
    keys.Duration: _scalar(parse_duration, {"type": ["string", "number"]}),
    keys.ExistingPath: _reader(_path, _SCALAR),
    keys.Fallback: _choice(keys.Choice("fallback", (CPU.backend, EMULATED))),
    keys.Format: _scalar(_format, {"enum": [1, "1"]}),
    keys.InnerPath: _scalar(_inner_path),
    keys.Label: _scalar(_label),
    keys.Name: _reader(_name, _SCALAR),
    keys.PassedThrough: _reader(_passed_through, {"type": "object"}),
    keys.Reason: _scalar(_reason, {"type": "string"}),
    keys.Registry: _scalar(_registry),
    keys.Release: _scalar(_release),
    keys.Size: _scalar(_size),
    keys.Source: _scalar(_source),
    keys.Variable: _scalar(_variable, {"type": "string"}),
}
