"""Under `ci-lib bisect`, this logs the code that a process runs from outside the project's folder.

Every Python process of a trial imports this at its start, so it imports next to nothing.
"""

from __future__ import annotations

import contextlib
import os
import posix
import sys
import zlib

from ci_lib.linux import gang_env
from ci_lib.model.ipc.gang_files import ORIGINS_VARIABLE

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

_STANDARD = os.path.join(os.path.dirname(os.__file__), "")


def watch() -> None:
    """Each line has a file's fingerprint, the time of its last change, its module and its real path."""
    root, _, log_path = os.environ[ORIGINS_VARIABLE].partition("\n")
    log = gang_env.InheritedLog(log_path)
    root, seen = os.path.join(os.path.realpath(root), ""), set[str]()

    def note(path: str, compiled: str = "") -> None:
        if path in seen or path.startswith("<") or (path.startswith(_STANDARD) and "-packages/" not in path):
            return
        seen.add(path)
        real = os.path.realpath(path)
        if not real.startswith(root):
            fingerprint = "" if compiled else _fingerprint(real)
            line = (fingerprint, str(posix.stat(real).st_ctime), compiled or _module_of(path), real)
            gang_env.append(log, os.fsencode("\t".join(line)) + b"\0")

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("exec", "import"):
            # Code may name a file that does not exist, and an error here would be the program's.
            with contextlib.suppress(Exception):
                if event == "exec":
                    note(arguments[0].co_filename)
                elif arguments[1]:  # only a compiled module has its file here
                    note(arguments[1], arguments[0])

    with contextlib.suppress(OSError):  # the host refuses a trial that has no log
        gang_env.append(log, b"")
    sys.addaudithook(hear)


def _module_of(path: str) -> str:
    """A module is registered just before its code runs, so the search starts from the end."""
    for name, module in reversed(list(sys.modules.items())):
        # A lazy module would load itself if it were asked in the usual way.
        if (
            issubclass(type(module), type(sys))
            and object.__getattribute__(module, "__dict__").get("__file__") == path
        ):
            return name
    return ""


def _fingerprint(path: str) -> str:
    file = posix.open(path, os.O_RDONLY | os.O_CLOEXEC)
    try:
        return str(zlib.crc32(posix.read(file, posix.fstat(file).st_size)))
    finally:
        posix.close(file)
