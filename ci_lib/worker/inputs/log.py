"""This process's log of inputs. Each entry is written at once, since the process may be killed."""

from __future__ import annotations

import contextlib
import posix  # its functions are those of `os`, which tests patch
from os import fsencode

from ci_lib.linux.clock import monotonic_ns
from ci_lib.model.ipc import input_log
from ci_lib.worker import gang_env

folder = ""  # empty unless this process records
job_began = 0
_name = ""
_size = 0
_seen: set[tuple[str, str]] = set()  # here, or by a process that this one was forked from


def begin(place: str) -> None:
    global folder, job_began
    folder = place
    with contextlib.suppress(OSError):
        job_began = posix.stat(input_log.start_file(folder)).st_ctime_ns
    begin_own()


def begin_own() -> None:
    """Also in a new fork, whose log then continues its parent's."""
    global _name, _size
    parent, parents_size = _name, _size
    _name, _size = f"{posix.getpid()}-{monotonic_ns()}", 0
    write(input_log.FORKED, parent, str(parents_size))
    join_gang()


def join_gang() -> None:
    _append(input_log.members_file(folder, gang_env.gang()), f"{_name}\n".encode())


def has_seen(kind: str, subject: str) -> bool:
    return (kind, subject) in _seen


def is_news(kind: str, subject: str) -> bool:
    """True only the first time."""
    if has_seen(kind, subject):
        return False
    _seen.add((kind, subject))
    return True


def note(kind: str, subject: str, detail: str = "") -> None:
    if is_news(kind + detail, subject):
        write(kind, subject, detail)


def write(kind: str, subject: str, detail: str = "") -> None:
    write_all([(kind, subject, detail)])


def write_all(entries: list[tuple[str, str, str]]) -> None:
    global _size
    if data := b"".join(fsencode(f"{kind}{detail} {subject}\0") for kind, subject, detail in entries):
        _append(f"{folder}/{_name}", data)
        _size += len(data)


def _append(path: str, data: bytes) -> None:
    try:
        gang_env.append(path, data)
    except OSError:
        with contextlib.suppress(OSError):
            posix.unlink(input_log.start_file(folder))
