"""Whether the machine has run out of disk space, open files or processes."""

from __future__ import annotations

import contextlib
import os
import resource
from collections.abc import Iterable

_LEAST_BYTES, _LEAST_INODES = 1 << 16, 4
# Below the usual defaults. A test that reaches one of those is likely to leak.
_LOW_FILES, _LOW_PROCESSES, _VERY_LOW_PROCESSES = 1024, 1024, 128
_NO_FILES = ("Too many open files", "too many open files", "Error 24")
_NO_PROCESSES = (
    "Resource temporarily unavailable",
    "can't start new thread",
    "annot fork",
    "hread creation failed",
)


def full_folder(folders: Iterable[str]) -> str:
    """Return a sentence about the first folder that has no room, or nothing."""
    for folder in folders:
        with contextlib.suppress(OSError):
            disk = os.statvfs(folder)
            blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
            has_no_bytes = disk.f_blocks and blocks * disk.f_frsize < _LEAST_BYTES
            if has_no_bytes or (disk.f_files and disk.f_favail < _LEAST_INODES):
                return f"The disk that holds {folder} is full."
    return ""


def low_limit(text: str) -> str:
    """Return a sentence about the limit that this error text is due to, or nothing."""
    files, processes = resource.getrlimit(resource.RLIMIT_NOFILE)[0], _process_limit()
    if 0 <= files < _LOW_FILES and any(sign in text for sign in _NO_FILES):
        return f"The limit on open files is only {files}. Raise it with `ulimit -n`."
    # C++ aborts with these words when it cannot start a thread, but also for many a real bug.
    signs = (*_NO_PROCESSES, "terminate called") if processes < _VERY_LOW_PROCESSES else _NO_PROCESSES
    if processes < _LOW_PROCESSES and any(sign in text for sign in signs):
        return f"The limit on processes and threads is only {processes}. Raise `ulimit -u`, or the container's limit."
    return ""


def shared_memory_size() -> str:
    with contextlib.suppress(OSError):
        disk = os.statvfs("/dev/shm")
        return f"{disk.f_blocks * disk.f_frsize >> 20} MiB"
    return "no room"


def _process_limit() -> int:
    limits = [resource.getrlimit(resource.RLIMIT_NPROC)[0]]
    for file in ("/sys/fs/cgroup/pids.max", "/sys/fs/cgroup/pids/pids.max"):  # a container's own
        with contextlib.suppress(OSError, ValueError), open(file) as text:
            limits.append(int(text.read()))
    return min((limit for limit in limits if limit >= 0), default=_LOW_PROCESSES)
