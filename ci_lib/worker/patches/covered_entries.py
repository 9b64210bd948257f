"""Stops a test before it moves or removes a top-level entry of a private folder.

There each entry of the project is a mount point, which the kernel refuses to move. `shutil` would
then empty the real folder and fail, and a test that ignores errors would go on with a stale file.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from typing import Any, Callable

from ci_lib.model.ipc.gang_files import COVER_VARIABLE

# For each function, how many of its first arguments are paths that it takes away or replaces.
_OF_OS = {"rename": 2, "replace": 2, "remove": 1, "unlink": 1, "rmdir": 1}
_KEYWORDS = ("src", "dst", "path")
_is_watching = False


def watch() -> None:
    global _is_watching
    if COVER_VARIABLE in os.environ and not _is_watching:
        import shutil

        _is_watching, folder = True, os.environ[COVER_VARIABLE]
        for name, count in _OF_OS.items():
            original = getattr(os, name)
            setattr(os, name, guarded := _Guarded(original, count, folder))
            if original in os.supports_dir_fd:
                os.supports_dir_fd.add(guarded)
        shutil.rmtree = _Guarded(shutil.rmtree, 1, folder)  # type: ignore[assignment]
        if sys.version_info < (3, 11) and (
            pathlib := sys.modules.get("pathlib")
        ):  # it has kept its own copies
            for name in _OF_OS.keys() & vars(pathlib._NormalAccessor).keys():
                setattr(pathlib._NormalAccessor, name, getattr(os, name))


class _Guarded:
    """Not a function, which would become a method where a class holds it."""

    def __init__(self, original: Callable[..., Any], count: int, folder: str) -> None:
        functools.update_wrapper(self, original)
        self._original, self._count, self._folder = original, count, folder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(key.endswith("dir_fd") and value is not None for key, value in kwargs.items()):
            for path in (*args[: self._count], *(kwargs[key] for key in _KEYWORDS if key in kwargs)):
                self._check(path)
        return self._original(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return _find, (self._original.__module__, self._original.__name__)

    def _check(self, path: Any) -> None:
        try:
            parent, name = os.path.split(os.path.abspath(os.fsdecode(path)))
            if os.path.realpath(parent) != self._folder or not _is_mounted(f"{self._folder}/{name}"):
                return
        except Exception:  # the real call says what is wrong, or a test has mocked what we use
            return
        from ci_lib.worker.ledger import report_conflict

        why = f"it moves or removes {name}, which a private folder does not allow"
        report_conflict(why, needs_real_folder=True)
        raise RuntimeError(f"ci-lib will run this test again, alone: {why}")


def _find(module: str, name: str) -> object:
    return getattr(importlib.import_module("os" if module == "posix" else module), name)


def _is_mounted(path: str) -> bool:
    escaped = b"".join(
        b"\\%03o" % byte if byte in b" \t\n\\" else bytes([byte]) for byte in os.fsencode(path)
    )
    with open("/proc/self/mountinfo", "rb") as file:
        return any(line.split(b" ")[4] == escaped for line in file)
