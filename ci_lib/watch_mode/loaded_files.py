"""What a process has loaded from the disk, to tell later whether a new interpreter would load the same."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Collection

from ci_lib.imports import kinds
from ci_lib.warm import hidden, variables
from ci_lib.watch_mode.rules import TICK_NANOSECONDS, time_of
from ci_lib.worker.accesses import state_of


class LoadedFiles:
    def __init__(self, since: int) -> None:
        """`since` is a time before this interpreter started."""
        self._since = since - TICK_NANOSECONDS
        self._states: dict[str, str] = {}
        self._entries: dict[str, set[str]] = {}  # of the folders in which modules are sought
        self._names: set[str] = set()  # of the modules that were sought there, found or not

    def before_imports(self) -> None:
        for folder in sys.path:
            self._entries.setdefault(folder, _entries_of(folder))

    def after_imports(self) -> None:
        modules = {**sys.modules, **hidden.modules}
        self._names = {name.partition(".")[0] for name in (*modules, *hidden.traces)}
        files = {*map(kinds.path_of, modules.values()), *variables.loaded_libraries()}
        files.update(
            f"{folder}/{name}"
            for folder, names in self._entries.items()
            for name in names
            if name.endswith(".pth")
        )
        now = time.time_ns()
        for file in files - self._states.keys():
            if os.path.isfile(file) and (state := state_of(file)):
                # One that has changed meanwhile may have been loaded before that, unless an import has made it.
                is_made = file.startswith(f"{tempfile.gettempdir()}/") and not kinds.is_library(file)
                self._states[file] = "" if self._since < time_of(state) <= now and not is_made else state

    def changed(self) -> str:
        """Return a path that has changed, or nothing."""
        for folder, names in self._entries.items():
            for name in sorted(names ^ _entries_of(folder)):
                if _may_matter(folder, name, self._names):
                    return f"{folder}/{name}"
        return next((file for file, state in self._states.items() if state_of(file) != state), "")


def _entries_of(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder)) - {"__pycache__"}
    except OSError:
        return set()


def _may_matter(folder: str, name: str, modules: Collection[str]) -> bool:
    """A folder of the project matters by the modules that it might hide, and by the packages that it describes."""
    is_metadata = name.endswith((".dist-info", ".egg-info"))
    return (
        kinds.is_library(f"{folder}/") or is_metadata or name.partition(".")[0] in (*modules, "sitecustomize")
    )
