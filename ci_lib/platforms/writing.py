"""Plain data to YAML that a CI service reads as we meant it. Tuples and `Inline` are written on one line."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

# GitLab reads YAML 1.1, in which many more texts are numbers, dates, symbols or booleans.
_PLAIN = re.compile(r"(\.?[A-Za-z_]|\$)[^:#,?\[\]{}]*")
_KEYWORDS = {"y", "n", "yes", "no", "on", "off", "true", "false", "null", ".inf", ".nan"}


class Inline(dict[str, object]):
    pass


class Shared(list[object]):
    """A list that is written once, however often it occurs."""


EMPTY = Inline()  # unlike any other empty mapping, it is written


class _Representer(SafeRepresenter):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_data(self, data: Any) -> Any:
        if isinstance(data, str):
            return self.represent_scalar("tag:yaml.org,2002:str", data, style=_style(data))
        if isinstance(data, Shared):  # a node that occurs again becomes an alias
            if id(data) not in self.represented_objects:
                self.represented_objects[id(data)] = self.represent_data(list(data))
            return self.represented_objects[id(data)]
        if isinstance(data, (list, tuple)):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=isinstance(data, tuple))
        if isinstance(data, dict):
            # As pairs, so that they are not sorted.
            pairs = [(key, value) for key, value in data.items() if value is EMPTY or value not in (None, {})]
            return self.represent_mapping("tag:yaml.org,2002:map", pairs, flow_style=isinstance(data, Inline))
        return super().represent_data(data)


def dump(entries: Mapping[str, object]) -> str:
    """Return the entries as YAML, with an empty line between them. Keys with None or an empty mapping are left out."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.width = 1 << 30
    yaml.indent(mapping=2, sequence=4, offset=2)
    stream = io.StringIO()
    yaml.dump(dict(entries), stream)
    return re.sub(r"\n(?=[^\s:])", "\n\n", stream.getvalue())


def merged(ours: Mapping[str, object], theirs: Mapping[str, object]) -> dict[str, object]:
    """Add a user's own keys to a job. Mappings are merged, and any other value replaces ours."""
    result = dict(ours)
    for key, value in theirs.items():
        mine = result.get(key)
        result[key] = merged(mine, value) if isinstance(mine, dict) and isinstance(value, dict) else value
    return result


def _style(text: str) -> str:
    if not text.replace("\n", "").isprintable():
        return '"'
    if "\n" in text:
        return '"' if text.endswith("\n\n") or text[0].isspace() else "|"
    if _PLAIN.fullmatch(text) and text.lower() not in _KEYWORDS:
        return ""
    return '"' if "'" in text else "'"
