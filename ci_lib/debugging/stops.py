"""The record of which processes of a gang are stopped in a debugger."""

from __future__ import annotations

import contextlib
import os
import posix  # its functions are those of `os`, which tests patch
from _thread import get_ident
from collections.abc import Iterator

from ci_lib.linux import gang_env, processes
from ci_lib.model.ipc.gang_files import stops_folder


@contextlib.contextmanager
def stopped() -> Iterator[None]:
    """Say that this thread waits for a person. Stops may nest, and the outermost counts."""
    folder, mark = stops_folder(gang_env.gang()), ""
    with contextlib.suppress(OSError):
        posix.mkdir(folder)
    with contextlib.suppress(OSError):
        posix.mkdir(path := f"{folder}/{posix.getpid()}.{get_ident()}")
        mark = path
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            posix.rmdir(mark)


class Stops:
    """The supervisor's view of one gang."""

    def __init__(self, gang: str) -> None:
        self._folder, self._changed_at = stops_folder(gang), 0

    def has_stood_still(self) -> bool:
        """Say whether a process is stopped, or has been since the last call, as when someone steps through code."""
        try:
            changed_at, marks = os.stat(self._folder).st_mtime_ns, os.listdir(self._folder)
        except OSError:
            return False
        earlier, self._changed_at = self._changed_at, changed_at
        return changed_at != earlier or any(processes.is_alive(int(mark.partition(".")[0])) for mark in marks)
