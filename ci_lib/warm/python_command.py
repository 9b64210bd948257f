"""This reads a command line that starts this very interpreter."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

TORCH_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch")
_WITH_VALUE = ("-W", "-X", "--check-hash-based-pycs")


@dataclass(frozen=True)
class PythonCommand:
    executable: str
    options: tuple[str, ...]
    kind: str  # "-c", "-m", "script", or nothing for standard input
    target: str  # the code, the module or the file
    arguments: tuple[str, ...]
    words: tuple[str, ...]  # all of it, as the kernel would show it

    @property
    def is_multiprocessing(self) -> bool:
        """Say whether it starts a `spawn` child, or the server of `forkserver`."""
        starts = ("from multiprocessing.spawn import", "from multiprocessing.forkserver import")
        return self.kind == "-c" and self.target.removeprefix("import sys; ").startswith(starts)

    @property
    def is_launched_rank(self) -> bool:
        """Say whether it starts a rank of `kit.launch`."""
        return self.kind == "script" and self.target.endswith("/ci_lib/launching/program/launched_rank.py")

    @property
    def is_torchrun(self) -> bool:
        if self.kind == "script":
            return self.target == os.path.join(os.path.dirname(self.executable), "torchrun")
        return self.kind == "-m" and self.target in TORCH_LAUNCHERS

    @property
    def is_fork_server(self) -> bool:
        return self.is_multiprocessing and "multiprocessing.forkserver" in self.target

    def first_path_entry(self, folder: str) -> str:
        if self.kind == "script":
            return os.path.dirname(os.path.realpath(os.path.join(folder, self.target)))
        return folder if self.kind == "-m" else ""

    @property
    def tracker_fd(self) -> int | None:
        """Return the descriptor through which a `spawn` child reaches the resource tracker."""
        found = re.search(r"tracker_fd=(\d+)", self.target) if self.is_multiprocessing else None
        return int(found[1]) if found else None

    @property
    def argv(self) -> list[str]:
        return [self.target if self.kind == "script" else self.kind, *self.arguments]


def parse(file: str, words: Sequence[str], env: Mapping[str, str]) -> PythonCommand | None:
    """`file` is what would be executed: an interpreter, or a script that names one in its first line."""
    if not _is_this_interpreter(file):
        interpreter = _interpreter_of(file, env)
        if not interpreter or not _is_this_interpreter(interpreter[0]):
            return None
        file, words = interpreter[0], [*interpreter, file, *words[1:]]
    options, rest = [], list(words[1:])
    while rest and rest[0].startswith("-") and rest[0] not in ("-c", "-m", "-"):
        taken = 2 if rest[0] in _WITH_VALUE else 1
        options += rest[:taken]
        del rest[:taken]
    if rest[:1] in (["-c"], ["-m"]) and len(rest) > 1:
        kind, rest = rest[0], rest[1:]
    else:
        kind = "script" if rest and not rest[0].startswith("-") else ""
    target = rest[0] if rest else ""
    return PythonCommand(os.path.abspath(file), tuple(options), kind, target, tuple(rest[1:]), tuple(words))


def _is_this_interpreter(file: str) -> bool:
    """The folder counts too, since it decides the virtual environment."""
    is_beside = os.path.dirname(os.path.abspath(file)) == os.path.dirname(sys.executable)
    return is_beside and os.path.realpath(file) == os.path.realpath(sys.executable)


def _interpreter_of(script: str, env: Mapping[str, str]) -> list[str]:
    with open(script, "rb") as file:
        line = os.fsdecode(file.readline(256))
    words = line[2:].strip().split(maxsplit=1) if line.startswith("#!") else []
    if len(words) == 2 and words[0] == "/usr/bin/env":
        return [shutil.which(words[1], path=env.get("PATH", os.defpath)) or ""]
    return words
