"""What a Dockerfile asks of a build: arguments, files, and whether it needs BuildKit."""

from __future__ import annotations

import contextlib
import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

_BUILDKIT_ONLY = re.compile(
    r"""^\#\s*syntax\s*=
      | ^\s*RUN\s+--
      | ^\s*(COPY|ADD)\s+(--\S+\s+)*--(?!from|chown)
      | ^\s*(RUN|COPY)\s+(--\S+\s+)*.*(?<![<(])<<-?["']?[A-Za-z_]\w*["']?(\s|$)
      | \$\{?(TARGET|BUILD)(PLATFORM|OS|ARCH|VARIANT)\b""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)


@dataclass(frozen=True)
class Dockerfile:
    arguments: frozenset[str]
    with_default: frozenset[str]
    sources: tuple[str, ...]  # patterns for what it takes from the context
    needs_buildkit: bool


def read(text: str) -> Dockerfile:
    declared: list[str] = []
    sources: list[str] = []
    code = re.sub(r"(?m)^\s*#.*\n", "", text)
    for line in re.sub(r"\\[ \t]*\r?\n", " ", code).splitlines():
        instruction, rest = [*line.split(None, 1), "", ""][:2]
        flags = re.match(r"(--\S+\s+)*", rest)
        assert flags
        if instruction.upper() == "ARG":
            declared += _words(rest)
        elif instruction.upper() in ("COPY", "ADD") and "--from=" not in flags[0]:
            sources += _words(rest[flags.end() :])[:-1]
        elif instruction.upper() == "RUN":
            sources += _bound(flags[0])
    return Dockerfile(
        frozenset(word.partition("=")[0] for word in declared),
        frozenset(word.partition("=")[0] for word in declared if "=" in word),
        tuple("." if "$" in source else source for source in sources),  # a variable could name anything
        bool(_BUILDKIT_ONLY.search(text.partition("\n")[0] + "\n" + code)),
    )


def last_stage(text: str) -> str:
    return re.split(r"(?im)^\s*FROM\s", text)[-1]


def _words(text: str) -> list[str]:
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith("["):
            return [str(word) for word in json.loads(text)]
    with contextlib.suppress(ValueError):
        return shlex.split(text)
    return text.split()


def _bound(flags: str) -> Iterator[str]:
    for mount in re.findall(r"--mount=(\S+)", flags):
        options = {key: value for key, _, value in (part.partition("=") for part in mount.split(","))}
        if options.get("type", "bind") == "bind" and "from" not in options:
            yield options.get("source") or options.get("src") or "."
