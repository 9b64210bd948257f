"""torch's lock on the build of an extension is a bare file, which outlives a killed builder.

So a builder under our watch marks that file, and holds the kernel's lock on it. A marked file that nobody
holds has been abandoned.
"""

from __future__ import annotations

import contextlib
import fcntl
import os

from ci_lib.model.ipc.gang_files import build_locks_file

_MARK = b"Taken under ci-lib. It is stale unless a process holds its flock.\n"


def hold(path: str) -> int:
    """Return the descriptor to give to `release`."""
    file = os.open(path, os.O_WRONLY)
    with contextlib.suppress(OSError):  # on a file system without locks it stays unmarked
        fcntl.flock(file, fcntl.LOCK_EX)
        os.write(file, _MARK)
    return file


def release(file: int) -> None:
    with contextlib.suppress(OSError):
        os.ftruncate(file, 0)
    os.close(file)


def remove_if_abandoned(path: str, wait: bool = False) -> bool:
    """Remove the lock of an abandoned build, and say whether it was one. With `wait`, let a builder finish first."""
    with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        if file.read() == _MARK:
            with contextlib.suppress(FileNotFoundError):  # another process was first
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    os.unlink(path)
            return True
    return False


def remove_abandoned(gang: str) -> None:
    """Remove the gang's abandoned locks, for the sake of later builds that are not under our watch."""
    with contextlib.suppress(OSError), open(build_locks_file(gang), "rb") as file:
        for path in set(file.read().split(b"\0")):
            remove_if_abandoned(os.fsdecode(path))
