"""Notes the files that a process reads, looks for, lists and makes."""

from __future__ import annotations

import os
import posix  # its functions are those of `os`, which tests patch
from os import PathLike, fsdecode
from types import FrameType

from ci_lib.selection import log
from ci_lib.selection.tracing import callers, writer

_KERNEL = ("/proc/", "/sys/")  # these hold no files, but describe one machine at one moment

worker_pid = 0  # of the process whose pytest session is our own
_resolved: dict[str, str] = {}
_used: set[tuple[str, str]] = set()


def forget() -> None:
    """From now on, a path may lead to another file."""
    _resolved.clear()
    _used.clear()


def traced(path: object) -> str:
    """Return the resolved path, or nothing if it can be no input. It notes each link on the way."""
    absolute = _absolute(path)
    return _if_traced(_resolve(absolute) or "/") if absolute else ""


def use(frame: FrameType | None, kind: str, path: object) -> None:
    absolute = _absolute(path)
    if not absolute or (kind, absolute) in _used:
        return
    caller = callers.of_file_access(frame, kind, absolute)
    if caller == callers.NOBODY or (caller == callers.PYTEST and _is_passing_look(kind, absolute)):
        return
    if not (file := traced(absolute)):
        return
    if caller == callers.IMPORTER:
        if kind == log.READ:
            writer.note(log.SOURCE, file)
    elif caller == callers.METADATA:
        writer.note(log.SEARCHED, file)
        writer.note(log.SOUGHT, log.METADATA)
    elif caller == callers.PYTEST and kind == log.LISTED and posix.getpid() == worker_pid:
        _note_state(log.SCANNED, file)
    else:
        _used.add((kind, absolute))
        _note_state(kind, file)


def opened(frame: FrameType | None, path: object, _mode: object, flags: int) -> None:
    if isinstance(path, int):  # it was noted when the descriptor was opened
        return
    if flags & (os.O_TRUNC | os.O_EXCL):
        _note_made(frame, path, is_written=True)
        return
    if flags & os.O_ACCMODE != os.O_WRONLY:
        use(frame, log.READ, path)
    if flags & os.O_CREAT:
        created(frame, path)


def created(frame: FrameType | None, path: object, *_: object) -> None:
    if (absolute := _absolute(path)) and not posix.access(absolute, os.F_OK):
        _note_made(frame, absolute, is_written=False)


def linked(frame: FrameType | None, _target: object, path: object, *_: object) -> None:
    created(frame, path)
    forget()


def moved(frame: FrameType | None, source: object, path: object, *_: object) -> None:
    """A hard link counts as a move: both give the content another name."""
    use(frame, log.READ, source)
    _note_made(frame, path, is_written=True)
    forget()


def removed(frame: FrameType | None, path: object, folder: int) -> None:
    use(frame, log.CHECKED, within(None if folder < 0 else folder, path))


def within(folder: int | None, path: object) -> object:
    """Return the path that a call with `dir_fd` means."""
    if folder is None or not isinstance(path, (str, bytes, PathLike)):
        return path
    return os.path.join(_absolute(folder), fsdecode(path))


def _note_made(frame: FrameType | None, path: object, is_written: bool) -> None:
    caller = callers.of_file_access(frame, log.MADE, "")
    if caller != callers.NOBODY and (file := traced(path)):
        writer.note(log.MADE, file, log.OUTPUT if is_written and caller == callers.TEST else "")


def _note_state(kind: str, file: str) -> None:
    is_listing = kind in (log.LISTED, log.SCANNED)
    writer.note(kind, file, log.listing_of(file) if is_listing else log.state_of(file, writer.job_began))


def _is_passing_look(kind: str, path: str) -> bool:
    """pytest looks at all that lies beside the tests. What matters, it either misses, imports or reads as data."""
    is_data = kind == log.READ and not path.endswith(".py") and not posix.access(f"{path}/", os.F_OK)
    return kind != log.LISTED and not is_data and posix.access(path, os.F_OK, follow_symlinks=False)


def _absolute(path: object) -> str:
    """Return nothing for an argument that the call itself is about to refuse."""
    try:
        text = posix.readlink(f"/proc/self/fd/{path}") if type(path) is int else fsdecode(path)  # type: ignore[arg-type]
        return "" if "\0" in text else text if text.startswith("/") else f"{posix.getcwd()}/{text}"
    except (OSError, TypeError):
        return ""


def _if_traced(path: str) -> str:
    below = f"{path}/"
    is_bytecode = "/__pycache__/" in below  # its source stands for it
    return "" if is_bytecode or below.startswith(writer.untraced) or below.startswith(_KERNEL) else path


def _resolve(path: str) -> str:
    """The root is the empty string here. `realpath` would not tell which links it has followed."""
    if not path:
        return ""
    if known := _resolved.get(path):
        return known
    head, _, name = path.rpartition("/")
    found = _resolve(head)
    if name == "..":
        found = found.rpartition("/")[0]
    elif name not in ("", "."):
        found = _follow(found, name)
    _resolved[path] = found
    return found


def _follow(folder: str, name: str) -> str:
    path = f"{folder}/{name}"
    try:
        target = posix.readlink(path)
    except OSError:
        return path
    if _if_traced(path):
        _note_state(log.CHECKED, path)
    return _resolve(target if target.startswith("/") else f"{folder}/{target}")
