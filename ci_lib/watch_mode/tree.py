"""The folders that are watched, and the changes in them."""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Collection, Iterable

from inotify_simple import INotify, flags

from ci_lib.model.errors import InfrastructureError
from ci_lib.watch_mode.rules import TICK_NANOSECONDS, time_of
from ci_lib.worker.accesses import state_of

# The second is for the parts of one save to come together.
_IDLE_MILLISECONDS, _SETTLING_MILLISECONDS = 30, 5
_ARRIVED = flags.CREATE | flags.MOVED_TO
_CHANGED = _ARRIVED | flags.MODIFY | flags.ATTRIB | flags.MOVED_FROM | flags.DELETE
# These files mark a cache, a virtual environment and a conda environment.
_MARKS = {"CACHEDIR.TAG", "pyvenv.cfg", "conda-meta"}
_TOOLS_NAMES = re.compile(
    r"[.#].*|.*~|.*\.(pyc|___jb_\w+___)|flycheck_.*|__pycache__|node_modules", re.DOTALL
)


def is_editors(path: str) -> bool:
    """Say whether the name is one of those that editors and other tools give to their own files."""
    return bool(_TOOLS_NAMES.fullmatch(os.path.basename(path)))


class Tree:
    """Each folder is watched by itself, since a data set or an environment below it may have millions of files."""

    def __init__(self, roots: Collection[str], skipped: Collection[str]) -> None:
        self._roots, self._skipped = roots, skipped
        try:
            self._inotify = INotify()
        except OSError as error:
            raise _cannot_watch(error) from None
        self._by_watch: dict[int, str] = {}
        self._folders: set[str] = set()
        self._walked: set[str] = set()  # of those, the project's
        self._looked = time.time_ns()
        self.first_files = {file for root in roots for file in self._walk(root)}

    def add(self, folders: Iterable[str]) -> None:
        """Watch these folders too, but not those below them."""
        for folder in folders:
            self._watch(folder)

    def covers(self, file: str) -> bool:
        return os.path.dirname(file) in self._folders

    def is_projects(self, file: str) -> bool:
        return os.path.dirname(file) in self._walked

    def changes(self) -> set[str]:
        """Return the paths that may have changed since the last call. If there are none, this takes a moment."""
        since, self._looked = self._looked - TICK_NANOSECONDS, time.time_ns()
        paths: set[str] = set()
        for event in self._inotify.read(_IDLE_MILLISECONDS, _SETTLING_MILLISECONDS):
            if event.mask & flags.Q_OVERFLOW:  # the tests have written more than the kernel can list
                files = (file for root in self._roots for file in self._walk(root))
                paths.update(file for file in files if time_of(state_of(file)) > since)
            elif event.mask & flags.IGNORED:
                self._by_watch.pop(event.wd, None)
            elif event.wd in self._by_watch:
                paths.add(path := os.path.join(self._by_watch[event.wd], event.name))
                if event.mask & flags.ISDIR and event.mask & _ARRIVED and self.is_projects(path):
                    paths.update(self._walk(path))
        return paths

    def close(self) -> None:
        self._inotify.close()

    def _walk(self, folder: str) -> list[str]:
        """Watch the folder and those below it, and return their files. Each is listed only once it is watched."""
        if folder not in self._roots:
            is_marked = any(os.path.lexists(f"{folder}/{mark}") for mark in _MARKS)
            if is_marked or folder in self._skipped or is_editors(folder):
                return []
        if not self._watch(folder):
            return []
        self._walked.add(folder)
        _, below, files = next(os.walk(folder), (folder, [], []))
        folders = (os.path.join(folder, name) for name in below)
        deeper = (file for path in folders if not os.path.islink(path) for file in self._walk(path))
        return [*(os.path.join(folder, name) for name in files), *deeper]

    def _watch(self, folder: str) -> bool:
        try:
            self._by_watch[self._inotify.add_watch(folder, _CHANGED | flags.ONLYDIR)] = folder
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                raise _cannot_watch(error) from None
            return False  # it has gone, or may not be read
        self._folders.add(folder)
        return True


def _cannot_watch(error: OSError) -> InfrastructureError:
    return InfrastructureError(
        f"the kernel will watch no more folders ({error.strerror}). Raise the limits in /proc/sys/fs/inotify, "
        "or run the command in a smaller folder."
    )
