"""Validation and the JSON Schema. pydantic's models for both are made from the keys that the records declare."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, ClassVar, Optional, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, create_model, model_validator
from pydantic.json_schema import GenerateJsonSchema

from ci_lib.model.errors import suggest
from ci_lib.model.keys import INLINE, Key, Name
from ci_lib.model.pipeline import Image, Pipeline
from ci_lib.pipeline import fields
from ci_lib.pipeline.fields import Context
from ci_lib.pipeline.problems import Section

ANCHOR_PREFIXES = (".", "x-")  # of top-level keys that only hold anchors

Values = dict[str, Any]  # the keys that were written, by the names of their fields


@cache
def keys_of(record: type) -> dict[str, Key]:
    """Return the keys that a record declares, by field. Each has its name and its written type."""
    hints = get_type_hints(record, include_extras=True)
    keys: dict[str, Key] = {}
    for field in dataclasses.fields(record):
        if field.metadata == INLINE:
            keys |= keys_of(hints[field.name])
        elif key := field.metadata.get(Key):
            keys[field.name] = replace(
                key, name=key.name or field.name, written=key.written or hints[field.name]
            )
    return keys


# These hold named entries. Several files may add to each, and each entry is validated apart.
SECTIONS = tuple(key.name for key in keys_of(Pipeline).values() if get_origin(key.written) is dict)


def validate(record: type, data: object, context: Context) -> Values:
    """Return the values of a mapping that has the record's keys. Raises pydantic's ValidationError.

    A mapping within it becomes its record. If that record has fields that are not keys, it stays `Values`,
    for the loader to complete.
    """
    return _model(record).model_validate(data, context=context).written_values()


def json_schema() -> dict[str, Any]:
    return {
        "$schema": _WithoutDefaults.schema_dialect,
        **_model(Pipeline, with_entries=True).model_json_schema(schema_generator=_WithoutDefaults),
        "title": "ci-lib pipeline",
        "patternProperties": {"^" + prefix.replace(".", r"\."): {} for prefix in ANCHOR_PREFIXES},
    }


class _WithoutDefaults(GenerateJsonSchema):
    """The records have the defaults, and the models have none worth showing."""

    def default_schema(self, schema: Any) -> dict[str, Any]:
        return self.generate_inner(schema["schema"])


class _Keys(BaseModel):
    # Most files use few of the models, and every run pays for those that are built.
    model_config = ConfigDict(defer_build=True, extra="forbid")

    record: ClassVar[type]

    def written_values(self) -> Values:
        keys = keys_of(self.record).items()
        return {
            field: _plain(getattr(self, key.name)) for field, key in keys if key.name in self.model_fields_set
        }

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: object, info: ValidationInfo) -> object:
        """Complain without raising, so that the entry's other checks run too. A key without a value is absent."""
        if not isinstance(data, Section):
            if data is None and (forms := _forms(cls.record)):
                raise ValueError(f"This is empty. Give it {' or '.join(f'`{form}`' for form in forms)}.")
            return {} if data is None else data
        problems = fields.context_of(info).problems
        unknown = [name for name in data if name not in cls.model_fields]
        for name in unknown:
            problems.error(data.places[name], f"Unknown key {name!r}. {suggest(name, cls.model_fields)}")
        known = {name: value for name, value in data.items() if name not in unknown and value is not None}
        filled = [name for name, value in known.items() if value != []]
        for name, text in _form_errors(cls.record, filled, has_unknown=bool(unknown)):
            problems.error(data.places.get(name, data.place), text)
        return known


@cache
def _model(record: type, with_entries: bool = False) -> type[_Keys]:
    definitions: dict[str, Any] = {}
    for key in keys_of(record).values():
        is_opaque = record is Pipeline and key.name in SECTIONS and not with_entries
        annotation = _annotation(dict[Name, Any] if is_opaque else key.written)
        definitions[key.name] = (annotation, Field(... if key.is_required else None, description=key.help))
    model = create_model(record.__name__, __base__=_Keys, **definitions)
    model.record = record
    return model


def _annotation(written: Any) -> Any:
    """Return the type with which pydantic reads a value that is written like this."""
    origin, arguments = get_origin(written), get_args(written)
    if written is Any:
        return Any
    if reader := fields.reader_of(written):
        return Annotated[Any, reader]
    if origin is Union:
        return Optional[_annotation(arguments[0])]
    if origin is tuple:
        return fields.one_or_list(_annotation(arguments[0]))
    if origin is dict:
        return dict[_annotation(arguments[0]), _annotation(arguments[1])]  # type: ignore[misc]
    return _model(written)  # what has no reader must be a record


def _plain(value: object) -> object:
    if isinstance(value, _Keys):
        is_complete = all(Key in field.metadata for field in dataclasses.fields(value.record))
        return value.record(**value.written_values()) if is_complete else value.written_values()
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return value


def _forms(record: type) -> list[str]:
    return [key.name for key in keys_of(record).values() if key.is_form]


def _form_errors(record: type, names: list[str], has_unknown: bool) -> Iterator[tuple[str, str]]:
    """Yield each complaint about which keys stand together, after the key to blame."""
    forms = _forms(record)
    written = [name for name in names if name in forms]
    if len(written) > 1:
        yield written[1], f"`{written[0]}` and `{written[1]}` rule each other out. Keep one of them."
    elif forms and not written and record is not Image:  # a shipped image needs no form
        if not has_unknown:  # which is probably the missing key, misspelled
            yield "", f"This has neither {' nor '.join(f'`{form}`' for form in forms)}. Add one."
    else:
        for key in keys_of(record).values():
            if key.name in names and key.only_with and key.only_with not in written:
                yield key.name, f"`{key.name}` goes only with `{key.only_with}`. Remove it."
