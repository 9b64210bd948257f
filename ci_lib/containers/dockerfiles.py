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
_INSTRUCTION = re.compile(r"[ \t]*#.*\n?|(?:.*\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*)*.*\n?")
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-?["']?([A-Za-z_]\w*)""")
_GAP = r"(?:[ \t]|\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*)+"
_RUN = re.compile(rf"([ \t]*RUN)((?:{_GAP}--[^\s\\]+)*{_GAP})", re.IGNORECASE)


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
            sources += _bind_sources(flags[0])
    return Dockerfile(
        frozenset(word.partition("=")[0] for word in declared),
        frozenset(word.partition("=")[0] for word in declared if "=" in word),
        tuple("." if "$" in source else source for source in sources),  # a variable could name anything
        bool(_BUILDKIT_ONLY.search(text.partition("\n")[0] + "\n" + code)),
    )


def sourcing_secret(text: str, secret: str) -> str:
    """Return a Dockerfile in which each RUN first reads this BuildKit secret, which is a shell script."""
    source = f". /run/secrets/{secret}"

    def rewrite(instruction: str) -> str:
        if not (run := _RUN.match(instruction)):
            return instruction
        command = instruction[run.end() :]
        if re.match(r'\[\s*"', command):
            command = json.dumps(["sh", "-c", f'{source}; exec "$@"', "sh"])[:-1] + ", " + command[1:]
        elif command.startswith("<<"):  # the document is the script, perhaps for another interpreter
            command = re.sub(r"\A(.*\n)(?!#!)", rf"\1{source}\n", command)
        else:
            command = f"{source}; {command}"
        return f"{run[1]} --mount=type=secret,id={secret},mode=0444{run[2]}{command}"

    return "".join(map(rewrite, _instructions(text)))


def _instructions(text: str) -> Iterator[str]:
    """Divide the text into instructions, each with its continued lines and its here-documents."""
    start = 0
    while (found := _INSTRUCTION.match(text, start)) and found[0]:
        end = found.end()
        for word in () if found[0].lstrip().startswith("#") else _HERE_DOCUMENT.findall(found[0]):
            closing = re.compile(rf"^\t*{word}$\n?", re.MULTILINE).search(text, end)
            end = closing.end() if closing else end
        yield text[start:end]
        start = end


def _words(text: str) -> list[str]:
    with contextlib.suppress(ValueError, RecursionError):
        if text.startswith("["):
            return [str(word) for word in json.loads(text)]
    with contextlib.suppress(ValueError):
        return shlex.split(text)
    return text.split()


def _bind_sources(flags: str) -> Iterator[str]:
    for mount in re.findall(r"--mount=(\S+)", flags):
        options = {key: value for key, _, value in (part.partition("=") for part in mount.split(","))}
        if options.get("type", "bind") == "bind" and "from" not in options:
            yield options.get("source") or options.get("src") or "."
