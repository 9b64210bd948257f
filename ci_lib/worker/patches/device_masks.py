"""Keeps every mask of visible devices that a test writes within its gang's lease.

`os.environ` shows what the test wrote. Native code and other programs get the mapped mask.
"""

from __future__ import annotations

import contextlib
import functools
import os
import posix
from collections.abc import Mapping
from typing import Any

from ci_lib.model.hardware import masks
from ci_lib.model.ipc.gang_files import LEASE_VARIABLE

_WRITTEN_VARIABLE = "CI_LIB_MASK"  # tells a new interpreter what the test wrote
_SHELLS = ("sh", "bash", "dash", "zsh")

_name = ""
_lease: tuple[int | str, ...] = ()


def take_lease(env: Mapping[str, str]) -> None:
    """Call it before a new gang's variables are set."""
    global _name, _lease
    if not _name:
        os.putenv, os.unsetenv, os.system = _putenv, _unsetenv, _system
    _name, _, ids = env[LEASE_VARIABLE].partition("=")
    _lease = masks.parse_lease(ids)


def begin_program(env: Mapping[str, str]) -> None:
    """`env` is the one that it was started with. A shell may have changed the mask since we mapped it."""
    take_lease(env)
    given, written = env.get(_name), env.get(_WRITTEN_VARIABLE)
    os.environ.pop(_WRITTEN_VARIABLE, None)
    if written is not None and masks.confine(written, _lease)[0] == given:
        given = written
    if given is None:
        _set(None)
    else:
        os.environ[_name] = given


def apply_again() -> None:
    """Map a mask that was written before this test, or under another lease."""
    if _name:
        _set(os.environ.get(_name))


def for_program(env: Mapping[str, Any]) -> dict[str, str]:
    """Return what must be set in a program's environment."""
    if not _name:
        return {}
    written = None if _name not in env else os.fsdecode(env[_name])
    mapped = _confined(written)
    if mapped == written:
        return {}
    return {_name: mapped} if written is None else {_name: mapped, _WRITTEN_VARIABLE: written}


def in_command(command: Any, is_shell_line: bool) -> Any:
    """Return the command as `subprocess` takes it, with the masks that it sets mapped."""
    if not _name:
        return command
    if is_shell_line and isinstance(command, str):
        return masks.in_shell_line(command, _name, _assignments)
    if not isinstance(command, (list, tuple)) or not any(isinstance(w, str) and _name in w for w in command):
        return command
    words, program = list(map(os.fsdecode, command)), os.path.basename(os.fsdecode(command[0]))
    if program == "env":
        end = next((at for at, word in enumerate(words) if at and "=" not in word and word[:1] != "-"), 0)
        return [part for word in words[:end] for part in _in_setting(word)] + words[end:]
    options = (at for at, word in enumerate(words) if word[:1] == "-" and word[1:2] != "-" and "c" in word)
    at = 0 if is_shell_line else next(options, len(words)) + 1 if program in _SHELLS else len(words)
    return [in_command(word, is_shell_line=True) if place == at else word for place, word in enumerate(words)]


def _in_setting(word: str) -> list[str]:
    name, _, written = word.partition("=")
    return [f"{_WRITTEN_VARIABLE}={written}", f"{name}={_confined(written)}"] if name == _name else [word]


def _assignments(written: str) -> str:
    return f"{_WRITTEN_VARIABLE}={written} {_name}={_confined(written)}"


def _confined(written: str | None) -> str:
    mapped, needed = masks.confine(written, _lease)
    if needed:
        from ci_lib.children import ledger

        ledger.report_mask(f"{_name}={written}", needed)
    return mapped


def _set(written: str | None) -> None:
    mapped = _confined(written)
    posix.putenv(_name, mapped)
    if written in (None, mapped):
        posix.unsetenv(_WRITTEN_VARIABLE)
    else:
        posix.putenv(_WRITTEN_VARIABLE, str(written))


def _is_mask(name: Any) -> bool:
    with contextlib.suppress(TypeError):
        return os.fsdecode(name) == _name
    return False


@functools.wraps(posix.putenv)
def _putenv(name: Any, value: Any) -> None:
    _set(os.fsdecode(value)) if _is_mask(name) else posix.putenv(name, value)


@functools.wraps(posix.unsetenv)
def _unsetenv(name: Any) -> None:
    _set(None) if _is_mask(name) else posix.unsetenv(name)


@functools.wraps(posix.system)
def _system(command: Any) -> int:
    return posix.system(in_command(command, is_shell_line=True))


for _patch in (_putenv, _unsetenv, _system):
    _patch.__module__ = "os"  # where pickle must find it
