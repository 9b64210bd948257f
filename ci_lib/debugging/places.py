"""A place is a file and a line, as in `tests/test_sum.py:12`. A terminal in the project's root can open it."""

from __future__ import annotations

import contextlib
import functools
import os
import posix  # its functions are those of `os`, which tests patch
from types import FrameType

from ci_lib.imports import kinds
from ci_lib.linux import gang_env
from ci_lib.model.ipc.gang_files import project_file

_MOST_CALLERS = 3
_MOST_FRAMES_SEARCHED = 8  # above a call's own line, since every collective pays for the search
_GIVEN = "_ci_lib_place"
_root = ""


def publish(job_folder: str, root: str) -> None:
    """Tell the job's processes where the project is."""
    with open(project_file(job_folder), "wb") as file:
        file.write(os.fsencode(root))


def start_from(root: str) -> None:
    """Name the root in a process that belongs to no job."""
    global _root
    _root = root


def from_root(file: str, root: str) -> str:
    """Return the path from the root. A file outside it keeps its whole path."""
    file = os.path.normpath(file)
    for folder in (root, os.path.realpath(root)) if root else ():
        if file.startswith(prefix := os.path.join(folder, "")):
            return file[len(prefix) :]
    return file


@functools.cache
def name_of(file: str) -> str:
    """Return the path from the root of this process's project, or nothing if the file is not the user's."""
    return from_root(file, _root or _published_root()) if kinds.is_users(file) else ""


def give(error: BaseException, place: str) -> None:
    """Name the place of an exception that only passes on a failure in another process."""
    vars(error)[_GIVEN] = place


def of_exception(error: BaseException) -> str:
    """Return the user's innermost line. An exception that has none takes that of the one which it wraps."""
    with contextlib.suppress(Exception):  # the test may have mocked anything
        seen: list[BaseException] = []
        current: BaseException | None = error
        while current is not None and all(current is not other for other in seen):
            if place := _own_place(current):
                return place
            seen.append(current)
            current = current.__cause__
    return ""


def of_call(frame: FrameType | None) -> tuple[str, int, tuple[str, ...]]:
    """Return the user's innermost file and line on this stack, and the places of the user's calls that led there."""
    while frame is not None and not name_of(frame.f_code.co_filename):
        frame = frame.f_back
    if frame is None:
        return "", 0, ()
    callers: tuple[str, ...] = ()
    caller, left = frame.f_back, _MOST_FRAMES_SEARCHED
    while caller is not None and left:
        if file := name_of(caller.f_code.co_filename):
            callers += (f"{file}:{caller.f_lineno}",)
            if len(callers) == _MOST_CALLERS:
                break
        caller, left = caller.f_back, left - 1
    return name_of(frame.f_code.co_filename), frame.f_lineno or 0, callers


def _own_place(error: BaseException) -> str:
    if _GIVEN in vars(error):
        return str(vars(error)[_GIVEN])
    if isinstance(error, SyntaxError) and error.lineno and (file := name_of(error.filename or "")):
        return f"{file}:{error.lineno}"
    place, entry = "", error.__traceback__
    while entry is not None:
        if (file := name_of(entry.tb_frame.f_code.co_filename)) and not _is_hidden(entry.tb_frame):
            place = f"{file}:{entry.tb_lineno}"
        entry = entry.tb_next
    return place


def _is_hidden(frame: FrameType) -> bool:
    """A project's own assertion helper asks for that, so that the failure is shown at its caller."""
    return any(names.get("__tracebackhide__") is True for names in (frame.f_locals, frame.f_globals))


def _published_root() -> str:
    with contextlib.suppress(KeyError, OSError):
        file = posix.open(project_file(gang_env.gang()), os.O_RDONLY)
        try:
            return os.fsdecode(posix.read(file, 4096))
        finally:
            posix.close(file)
    return ""
