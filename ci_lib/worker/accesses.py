"""Under `--watch`, this logs the files that a process reads and writes, and keeps it from stale bytecode.

Every Python process of a round imports this at its start, so it imports next to nothing.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from os import fsdecode, fsencode  # by name: tests patch the modules
from posix import access, getcwd, readlink, stat

from ci_lib.imports import kinds
from ci_lib.linux import gang_env

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

# An entry of the log is one of these kinds, a file's state and its path, with tabs between them and a NUL at the end.
READ, WROTE, RAN = "read", "wrote", "ran"  # the last is for a program that is not Python
# The audit events that change a path, with the places of that path and of its `dir_fd` among their arguments.
_CHANGES = {
    "os.rename": ((0, 2), (1, 3)),
    "os.link": ((1, 3),),
    "os.symlink": ((1, 2),),
    "os.remove": ((0, 1),),
    "os.mkdir": ((0, 2),),
    "os.chmod": ((0, 2),),
    "os.utime": ((0, 3),),
    "os.truncate": ((0, None),),
    "sqlite3.connect": ((0, None),),
}
_STARTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.exec")
_EVENTS = frozenset(("open", *_CHANGES, *_STARTS))
_BYTECODE_READERS = ("get_data", "_read_pyc")  # importlib's and pytest's
_SETTLED_NANOSECONDS = 2_000_000_000


def state_of(path: str) -> str:
    """Return a text that any change of the file changes. It begins with the time, and is empty for no file."""
    try:
        found = stat(path)
    except (OSError, ValueError):
        return ""
    return f"{found.st_ctime_ns} {found.st_ino} {found.st_size}"


def watch(log_path: str) -> None:
    log, seen = gang_env.InheritedLog(log_path), set[str]()

    def note(kind: str, path: str) -> None:
        if kind != RAN and not _may_be_saved(path):
            return
        entry = f"{kind}\t{state_of(path) if kind == READ else ''}\t{path}\0"
        if entry not in seen:
            seen.add(entry)
            gang_env.append(log, fsencode(entry))

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _EVENTS or isinstance(arguments[0], (int, gang_env.InheritedLog)):
            return
        stale = ""
        with contextlib.suppress(Exception):  # an error here would be the program's
            if event in _STARTS:
                if not fsdecode(arguments[0]).rpartition("/")[2].startswith("python"):
                    note(RAN, "")
            elif event in _CHANGES:
                for path, folder in _CHANGES[event]:
                    file = _absolute(arguments[path], arguments[folder] if folder else -1)
                    if not access(f"{file}/", os.F_OK):  # a folder counts only if it is new
                        note(WROTE, file)
            elif arguments[2] & (os.O_ACCMODE | os.O_CREAT):
                note(WROTE, _absolute(arguments[0]))
            elif source := _source_of(file := _absolute(arguments[0])):
                note(READ, source)
                if sys._getframe(1).f_code.co_name in _BYTECODE_READERS and _may_be_stale(file, source):
                    stale = file
            else:
                note(READ, file)
        if stale:  # its reader then compiles the source, and writes it anew
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), stale)

    sys.addaudithook(hear)


def _absolute(path: Any, folder: int = -1) -> str:
    text = fsdecode(path)
    if text.startswith("/"):
        return text
    return f"{getcwd() if folder < 0 else readlink(f'/proc/self/fd/{folder}')}/{text}"


def _may_be_saved(path: str) -> bool:
    is_ours = f"{path}/".startswith(("/proc/", "/sys/", "/dev/null", f"{gang_env.gang()}/"))
    return kinds.is_users(path) and not is_ours and "/__pycache__" not in path


def _source_of(path: str) -> str:
    """Return the source file whose cached bytecode this is, or nothing."""
    folder, _, name = path.rpartition("/")
    stem, tag, _ = name.rpartition(f".{sys.implementation.cache_tag}")
    if not tag or not name.endswith(".pyc"):
        return ""
    prefix = _absolute(sys.pycache_prefix).rstrip("/") if sys.pycache_prefix else ""
    return f"{folder.removeprefix(prefix).removesuffix('/__pycache__')}/{stem}.py"


def _may_be_stale(bytecode: str, source: str) -> bool:
    """Bytecode knows only its source's size and second. Two saves within one second may agree in both."""
    return (
        kinds.is_users(source)
        and stat(bytecode).st_mtime_ns < stat(source).st_ctime_ns + _SETTLED_NANOSECONDS
    )
