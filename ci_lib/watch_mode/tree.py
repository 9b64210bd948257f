"""The folders that are watched, and the changes in them."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from collections.abc import Collection, Generator, Iterable

import watchfiles

from ci_lib.model.errors import InfrastructureError
from ci_lib.watch_mode.rules import TICK_NANOSECONDS, time_of
from ci_lib.worker.accesses import state_of

# Changes are reported once none has come for one step, so that the parts of one save come together.
_STEP_MILLISECONDS, _MOST_MILLISECONDS, _IDLE_MILLISECONDS = 5, 300, 30
# These files mark a cache, a virtual environment and a conda environment.
_MARKS = {"CACHEDIR.TAG", "pyvenv.cfg", "conda-meta"}
_FILTER = watchfiles.DefaultFilter()

_Event = tuple[watchfiles.Change, str]
_Events = Generator[set[_Event], None, None]


def is_editors(path: str) -> bool:
    """Say whether the name is one of those that editors and other tools give to their own files."""
    name = os.path.basename(path)
    return name.startswith((".", "#")) or not _FILTER(watchfiles.Change.modified, name)


class Tree:
    """Each folder is watched by itself, since a data set or an environment below it may have millions of files."""

    def __init__(self, roots: Iterable[str], skipped: Collection[str]) -> None:
        self._skipped = skipped
        self._folders: set[str] = set()
        self._walked: set[str] = set()  # of those, the project's
        self._events: _Events | None = None
        self._pending: set[_Event] = set()
        self._looked = time.time_ns()
        self.first_files = {file for root in roots for file in self._walk(root)}
        self._renew()

    def add(self, folders: Collection[str]) -> None:
        """Watch these folders too, but not those below them."""
        if new := set(filter(os.path.isdir, set(folders) - self._folders)):
            self._folders |= new
            self._renew()

    def covers(self, file: str) -> bool:
        return os.path.dirname(file) in self._folders

    def is_projects(self, file: str) -> bool:
        return os.path.dirname(file) in self._walked

    def changes(self) -> set[str]:
        """Return the paths that may have changed since the last call. If there are none, this takes a moment."""
        events = self._next() | self._pending
        paths, self._pending = {path for _, path in events}, set()
        added = (path for kind, path in events if kind is watchfiles.Change.added)
        folders = [path for path in added if os.path.isdir(path) and not os.path.islink(path)]
        if new := [folder for folder in folders if self.is_projects(folder) and not self._is_skipped(folder)]:
            for folder in new:
                self._walk(folder)
            self._renew()  # also for a known name, whose folder may be a new one
            known = set(self._folders)
            paths.update(file for folder in new for file in self._walk(folder))
            self._pending.update((watchfiles.Change.added, folder) for folder in self._folders - known)
        return paths

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _walk(self, root: str) -> list[str]:
        found = []
        for folder, below, files in os.walk(root):
            if folder != root or self._folders:
                if self._is_skipped(folder) or not _MARKS.isdisjoint((*files, *below)):
                    below.clear()
                    continue
            self._folders.add(folder)
            self._walked.add(folder)
            found += [os.path.join(folder, file) for file in files]
        return found

    def _is_skipped(self, folder: str) -> bool:
        return folder in self._skipped or is_editors(folder)

    def _next(self) -> set[_Event]:
        assert self._events
        since, self._looked = self._looked - TICK_NANOSECONDS, time.time_ns()
        try:
            return next(self._events)
        except (RuntimeError, FileNotFoundError):  # as for a name that is not UTF-8
            self._events = None
            self._renew()
            paths = (path for folder in self._folders for path in glob.glob(f"{glob.escape(folder)}/*"))
            return {(watchfiles.Change.added, path) for path in paths if time_of(state_of(path)) > since}

    def _renew(self) -> None:
        """The new watch begins before the old one ends, so that no change falls between them."""
        old, self._events = self._events, None
        while self._events is None:
            self._folders = set(filter(_can_be_watched, self._folders))
            events = watchfiles.watch(
                *self._folders,
                watch_filter=None,
                recursive=False,
                step=_STEP_MILLISECONDS,
                debounce=_MOST_MILLISECONDS,
                rust_timeout=_IDLE_MILLISECONDS,
                yield_on_timeout=True,
            )
            try:
                self._pending |= next(events)
                self._events = events
            except (OSError, RuntimeError) as error:
                if all(map(_can_be_watched, self._folders)):  # or else one has just gone
                    raise InfrastructureError(
                        f"cannot watch the project's {len(self._folders)} folders: {error}. Raise the limits in "
                        "/proc/sys/fs/inotify, or set WATCHFILES_FORCE_POLLING=1."
                    ) from None
        if old:
            with contextlib.closing(old), contextlib.suppress(RuntimeError, FileNotFoundError):
                self._pending |= next(old)


def _can_be_watched(folder: str) -> bool:
    is_text = folder == folder.encode(errors="ignore").decode()
    return is_text and os.path.isdir(folder) and os.access(folder, os.R_OK)
