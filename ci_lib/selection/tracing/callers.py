"""Says on whose behalf a process looks at a file or at its variables.

Every access is an input of the test, unless another part of the record stands for it:

- An import's reads and searches are recorded as the file's outline and as the names that were sought.
- What pytest's collection looks at is recorded as the tests that it has found.
- ci-lib's own work, and pytest's cache, change no result.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from importlib.machinery import FileFinder
from types import FrameType

from ci_lib.selection import log
from ci_lib.selection.tracing import writer

TEST, IMPORTER, PYTEST, NOBODY = "test", "importer", "pytest", "nobody"
METADATA = "metadata"  # the import system's search for installed distributions

_ENVIRON = type(os.environ)
_HAS_STAR_ARGS = 4  # CO_VARARGS
_FINDERS_GLOBALS = FileFinder.find_spec.__globals__
_LOADER_PROTOCOL = ("get_code", "exec_module")


def of_file_access(frame: FrameType | None, kind: str, path: str) -> str:
    if frame and kind == log.LISTED and frame.f_globals is _FINDERS_GLOBALS:
        return IMPORTER
    if frame and kind == log.LISTED and module_of(frame) == "importlib.metadata":
        return METADATA
    if kind == log.READ and path.endswith(".py") and _is_loading(frame):
        return IMPORTER
    for caller in _callers(frame):
        if is_ours(caller):
            if (
                not caller.f_code.co_flags & _HAS_STAR_ARGS
            ):  # or else it is a wrapper, which passes the call on
                return NOBODY
        elif module_of(caller) == "_pytest.cacheprovider":
            return NOBODY
        else:
            return PYTEST if is_pytest(caller) and not _has_projects_code(caller) else TEST
    return TEST


def is_our_walk(frame: FrameType | None) -> bool:
    """Other methods of the environment pass their caller's walk on."""
    for caller in _callers(frame):
        if not is_ours(caller) or type(caller.f_locals.get("self")) is not _ENVIRON:
            return is_ours(caller)
    return False


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_ours(frame: FrameType) -> bool:
    """The kit works for the test."""
    package, _, rest = module_of(frame).partition(".")
    return package == "ci_lib" and rest.partition(".")[0] != "kit"


def is_pytest(frame: FrameType) -> bool:
    return module_of(frame).partition(".")[0] in ("_pytest", "pluggy")


def is_standard(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    is_below = file.startswith(f"{log.STANDARD_LIBRARY}{os.sep}") and "/site-packages/" not in file
    return is_below or file.startswith("<frozen ")


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frames outside the standard library, up to the start of the program or of the child's target."""
    for caller in _stack(frame):
        if not is_standard(caller):
            yield caller
        elif module_of(caller) in ("__main__", "multiprocessing.process"):
            return


def _is_loading(frame: FrameType | None) -> bool:
    """Say whether a loader is at work, and has not yet started the code of its module."""
    for caller in _stack(frame):
        if caller.f_code.co_name == "<module>" or _is_projects(caller):
            break
        if caller.f_code.co_name in _LOADER_PROTOCOL:
            return True
    return False


def _has_projects_code(frame: FrameType) -> bool:
    return any(map(_is_projects, _stack(frame)))


def _is_projects(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith(("<", *writer.untraced)) and not is_standard(frame)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
