"""This process's log. Each entry is written at once, since the process may be killed."""

from __future__ import annotations

import contextlib
import posix  # its functions are those of `os`, which tests patch
from collections.abc import Iterable
from os import fsdecode, fsencode

from ci_lib.linux import gang_env
from ci_lib.linux.clock import monotonic_ns
from ci_lib.selection import log

job_began = 0
untraced: tuple[str, ...] = ()  # folders, each with a slash at the end
_folder = _gang = _name = ""
_size_at_fork = 0
_noted: set[tuple[str, str, str]] = set()  # here, or by a process of this gang that this one was forked from


def begin(folder: str, gang: str) -> None:
    global _folder, _gang
    _folder, _gang = folder, gang
    read_start()
    begin_own()


def read_start() -> None:
    global job_began, untraced
    with contextlib.suppress(OSError), open(log.start_file(_folder), "rb") as file:
        job_began, untraced = posix.fstat(file.fileno()).st_ctime_ns, tuple(fsdecode(file.read()).split("\0"))


def begin_own() -> None:
    """A new fork calls this too, and its log then continues its parent's."""
    global _name
    parent, _name = _name, f"{posix.getpid()}-{monotonic_ns()}"
    write([(log.FORKED, parent, str(_size_at_fork))])
    _add_to_members()


def before_fork() -> None:
    global _size_at_fork
    with contextlib.suppress(OSError):  # then the job's record is void already
        _size_at_fork = posix.stat(gang_env.InheritedLog(f"{_folder}/{_name}")).st_size


def join_gang(gang: str) -> None:
    global _gang
    _gang = gang
    _noted.clear()
    _add_to_members()


def note(kind: str, subject: str, detail: str = "") -> None:
    entry = kind, subject, detail
    if entry not in _noted:
        _noted.add(entry)
        write([entry])


def write(entries: Iterable[tuple[str, str, str]]) -> None:
    if text := "".join(f"{field}\0" for entry in entries for field in entry):
        _append(f"{_folder}/{_name}", fsencode(text))


def _add_to_members() -> None:
    _append(log.members_file(_folder, _gang), f"{_name}\n".encode())


def _append(path: str, data: bytes) -> None:
    try:
        gang_env.append(gang_env.InheritedLog(path), data)
    except OSError:
        with contextlib.suppress(OSError):
            posix.unlink(log.start_file(_folder))
