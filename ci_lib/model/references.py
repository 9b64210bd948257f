"""References to other variables in the values of `env`: {env:NAME}, or {env:NAME:DEFAULT}.

They are resolved only where the value is used, so that no file of ours holds the result.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping

# A container gets its caller's variable under this prefix, since the image's own value comes first.
CALLERS_PREFIX = "CI_LIB_CALLER_"
_REFERENCE = re.compile(r"\{env:([A-Za-z_]\w*)(?::([^{}]*))?\}", re.ASCII)


def names_in(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(found[1] for value in values for found in _REFERENCE.finditer(value)))


def resolve(value: str, environ: Mapping[str, str]) -> str:
    def look_up(found: re.Match[str]) -> str:
        return environ.get(found[1]) or environ.get(CALLERS_PREFIX + found[1]) or found[2] or ""

    return _REFERENCE.sub(look_up, value)


def as_export(env: Mapping[str, str]) -> str:
    """Return a shell command that does the same, for those values that have a reference."""
    settings = [f"{name}={as_word(value)}" for name, value in env.items() if names_in([value])]
    return f"export {' '.join(settings)}" if settings else ":"


def as_word(value: str) -> str:
    text, *rest = _REFERENCE.split(value)
    word = shlex.quote(text)
    for name, default, text in zip(rest[::3], rest[1::3], rest[2::3]):
        fallback = f"$(printf %s {shlex.quote(default)})" if default else ""
        word += f'"${{{name}:-${{{CALLERS_PREFIX}{name}:-{fallback}}}}}"{shlex.quote(text)}'
    return word
