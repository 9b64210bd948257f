"""Finds the saves among the changes of the project's files, from what the last round has logged."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from ci_lib.host.git import QUICK, GitError, git
from ci_lib.watch_mode import tree
from ci_lib.watch_mode.rules import Change, Decision, Round, Saves
from ci_lib.worker import accesses
from ci_lib.worker.accesses import state_of

_MOST_ASKED = 500  # paths in one command for git


class Changes:
    def __init__(self, root: Path, tests: Iterable[str], own: Collection[Path]) -> None:
        """`own` are the files and folders that this command writes."""
        self._root, self._own = root, set(map(os.path.realpath, own))
        self._own.update(os.path.realpath(f"/proc/self/fd/{fd}") for fd in (1, 2))
        places = [(root / test.partition("::")[0]).resolve() for test in tests]
        outside = (
            place if place.is_dir() else place.parent for place in places if not place.is_relative_to(root)
        )
        self._tree = tree.Tree([str(root), *map(str, outside)], self._own)
        self._saves = Saves(self._tree.first_files)
        self._states: dict[str, str] = {}  # in which files have been judged, or read
        self._is_round_judged = True

    @property
    def shares_files(self) -> bool:
        return self._saves.shares_files

    def end_round(self, log: Path, began: int, ended: int) -> None:
        """Take the round's log, and remove it."""
        read: dict[str, set[str]] = {}
        written, ran_programs, resolve = set(), False, functools.cache(os.path.realpath)
        with contextlib.suppress(OSError):
            entries = set(os.fsdecode(log.read_bytes()).split("\0")[:-1])
            log.unlink()
            for kind, state, path in (entry.split("\t", 2) for entry in entries if entry.count("\t") >= 2):
                if kind == accesses.READ:
                    read.setdefault(resolve(path), set()).add(state)
                elif kind == accesses.WROTE:
                    written.add(resolve(path))
                ran_programs |= kind == accesses.RAN
        # Code may lie anywhere, as that of a package which is installed from its checkout does.
        folders = {os.path.dirname(path) for path in read.keys() - written if path.endswith(".py")}
        self._tree.add([folder for folder in folders if not self._is_cache(folder)])
        read = {
            path: states
            for path, states in read.items()
            if self._tree.covers(path) and not os.path.isdir(path)
        }
        self._saves.end_round(Round(began, ended, read, written, ran_programs))
        self._states.update({path: min(states) for path, states in read.items()})
        self._is_round_judged = False

    def look(self) -> Decision:
        """Judge what has changed since the last look. If nothing has, this waits for a moment."""
        paths = self._tree.changes()
        if not paths and self._is_round_judged:
            return Decision()
        self._is_round_judged = True
        # A file may also change with no event of its own, as when its folder is renamed.
        paths = {*map(os.path.realpath, paths), *filter(self._saves.is_read, self._states)} - self._own
        states = {
            path: state for path in sorted(paths) if (state := state_of(path)) != self._states.get(path)
        }
        self._states.update(states)
        for path in [path for path, state in states.items() if not state and not self._saves.is_read(path)]:
            del self._states[path]
        files = [path for path in states if not os.path.isdir(path)]
        ignored = self._ignored([path for path in files if states[path] and not self._saves.is_read(path)])
        return self._saves.decide(Change(path, states[path], path in ignored) for path in files)

    def close(self) -> None:
        self._tree.close()

    def _is_cache(self, folder: str) -> bool:
        """Compilers keep the code that they generate in hidden folders, such as ~/.cache."""
        return "/." in folder.removeprefix(os.path.commonpath([folder, self._root]).rstrip("/"))

    def _ignored(self, files: Collection[str]) -> set[str]:
        ignored = {file for file in files if tree.is_editors(file)}
        others = [file for file in files if file not in ignored and not file.endswith(".py")]
        ignored.update(file for file in others if not self._tree.is_projects(file))
        if asked := [
            file for file in others if file not in ignored and Path(file).is_relative_to(self._root)
        ]:
            with contextlib.suppress(GitError):  # it ignores none of them, or there is no repository
                words = ("-c", "core.quotePath=false", "check-ignore", "--", *asked[:_MOST_ASKED])
                ignored.update(git(self._root, *words, timeout=QUICK).splitlines())
        return ignored
