"""Keeps users' text from becoming an expression, which GitHub looks for in every value."""

from __future__ import annotations

import re
import shlex

from ci_lib.model.errors import UsageError
from ci_lib.model.slugs import digest

_OPENING = "${{"


def expression(text: str) -> str:
    return f"{_OPENING} {text} }}}}"


def value(text: str) -> str:
    if _OPENING in text or not text.isprintable():
        raise UsageError(
            f"GitHub would not take {text!r} as text. To use an expression, put it under the step's `github` key."
        )
    return text


def string(text: str) -> str:
    """Return the text as a string within an expression."""
    return "'" + value(text).replace("'", "''") + "'"


def command(line: str) -> str:
    """With `eval`, the failure of `a && b` also ends the script, as it does on GitLab."""
    if _OPENING not in line and ("\n" in line or not re.search(r"&&|^\s*!", line)):
        return line.rstrip("\n")
    return "eval " + shlex.quote(line).replace(_OPENING, "$''{{")


def glob(pattern: str) -> str:
    """Return the pattern as a word of a script, in which only the wildcards are special."""
    parts = re.split(r"(\*+|\?|\[[\w!-]+\])", pattern)
    return "".join(part if index % 2 else shlex.quote(part) for index, part in enumerate(parts) if part)


class Ids:
    """Hands out distinct ids for jobs and files."""

    def __init__(self, *taken: str) -> None:
        self._taken = set(taken)

    def take(self, *parts: str) -> str:
        wanted = "-".join(re.findall(r"[A-Za-z0-9_]+", " ".join(parts))).lower()[:80]
        name = wanted = wanted if re.match("[a-z_]", wanted) else f"_{wanted}"
        while name in self._taken:
            name = f"{wanted}-{digest(name + repr(parts))}"
        self._taken.add(name)
        return name
