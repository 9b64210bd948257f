"""The folder that tests run in is the project's own. What they add at its top level goes to the results.

Where the kernel allows it, gangs that run side by side each get a *cover*: a private folder that is mounted
in the project's place, with the project's entries mounted in it. Elsewhere they share the real folder.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path

from ci_lib.linux import locks, namespaces
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.ipc.gang_files import RECORD_VARIABLE
from ci_lib.model.ipc.protocol import Cover
from ci_lib.model.slugs import digest
from ci_lib.model.suite import JobSpec

# pytest and its plugins keep these between runs.
_CACHES = ("__pycache__", ".pytest_cache", "pytest-cache-files-", ".hypothesis", ".benchmarks", ".coverage")
# CANN leaves these wherever it runs, and keeps its processes' parts apart.
_HARMLESS = ("kernel_meta", "fusion_result.json")
_OF_TOOLS = (".git", ".idea", ".vscode", ".#", ".venv", ".nox", ".mypy_cache", ".ruff_cache", "ci-results")
_OF_EDITORS = (".py", ".md", ".toml", ".swp", ".swx", "~")
# Left over from runs outside ci-lib. Inside a cover, they would be shared again.
_LEFT_OUT = frozenset((".torchair_cache", "kernel_meta", "torch_compile_debug", "fusion_result.json"))


class WorkingFolder:
    def __init__(self, spec: JobSpec, scratch: Path, has_devices: bool) -> None:
        self.path = os.path.realpath(os.path.join(spec.root, spec.suite.cwd))
        # Recorded baselines are meant for the project, and may be new at its top.
        self._is_watched = spec.suite.private_folder and os.environ.get(RECORD_VARIABLE, "0") in ("", "0")
        self._has_devices = has_devices
        self._places = (scratch, Path(spec.results))
        self._fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        self._own = set(os.listdir(self.path))  # the project's entries
        self._users = self._arrivals = 0  # gangs that are in the real folder; that have ever entered it
        self.is_contested = False  # gangs were adding entries side by side, so they now take turns
        self.moved: list[str] = []  # out of the real folder
        self.has_other_runs = not self._lock(fcntl.LOCK_EX)
        self._listing: int | None = None
        self._of_other_runs = self._compare_listings()
        self._lock(fcntl.LOCK_SH)

    def close(self) -> None:
        if self._listing is not None:
            self._listing_path.unlink(missing_ok=True)
            os.close(self._listing)
        os.close(self._fd)

    # Covers

    def wants_covers(self, is_side_by_side: bool) -> bool:
        is_needed = is_side_by_side or self.has_other_runs or not os.access(self.path, os.W_OK)
        return self._is_watched and is_needed and not self._has_devices and self._place_of_covers is not None

    @functools.cached_property
    def _place_of_covers(self) -> Path | None:
        """On the project's file system: git stops looking for its repository where that ends."""
        near = [place for place in self._places if place.stat().st_dev == os.fstat(self._fd).st_dev]
        if not near and os.access(self.path, os.W_OK):
            return None
        return (near or self._places)[0] if namespaces.can_cover(self.path) else None

    def new_cover(self, number: int) -> Cover:
        cover = f"{self._place_of_covers}/.cover{number}"
        os.mkdir(cover, stat.S_IMODE(os.fstat(self._fd).st_mode) | stat.S_IRWXU)
        names, left_out = [], {*_LEFT_OUT, *self._of_other_runs, *self.new_entries()}
        for entry in os.scandir(self.path):
            if entry.name not in left_out:
                names.append(entry.name)
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), f"{cover}/{entry.name}")
                elif entry.is_dir():
                    os.mkdir(f"{cover}/{entry.name}")
                else:
                    Path(cover, entry.name).touch()
        return Cover(cover, tuple(names))

    def clear_cover(self, cover: Cover, kept: Path) -> None:
        new = set(os.listdir(cover.path)).difference(cover.names)
        for name in (name for name in new if name.startswith(_CACHES)):
            with contextlib.suppress(OSError):
                shutil.copytree(f"{cover.path}/{name}", f"{self.path}/{name}", dirs_exist_ok=True)
                shutil.rmtree(f"{cover.path}/{name}")
        _move(cover.path, set(os.listdir(cover.path)).difference(cover.names), kept)

    # The real folder

    def enter(self) -> FolderUse:
        self._users += 1
        self._arrivals += 1
        return FolderUse(self, self._users > 1 or self.has_other_runs)

    def leave(self, kept: Path) -> None:
        """New entries may be any running gang's, so the last one to leave takes them."""
        self._users -= 1
        self.clear(kept)

    def clear(self, kept: Path) -> None:
        if not self._users and self._is_watched and (new := self.new_entries()):
            if self._lock(fcntl.LOCK_EX):
                new = {name for name in new if not _holds_source(Path(self.path, name))}
                _move(self.path, new, kept)
                self.moved += sorted(name for name in new if not name.startswith(_HARMLESS))
            self._lock(fcntl.LOCK_SH)

    def new_entries(self) -> set[str]:
        return set(filter(_may_be_a_tests, set(os.listdir(self.path)) - self._own))

    def leave_in_place(self, names: Iterable[str]) -> None:
        """These are no test's: pytest's plugins have made them, as they would without us."""
        if not self.has_other_runs:
            self._own.update(names)

    def link_into(self, folder: Path) -> None:
        for name in self._own - _LEFT_OUT:
            os.symlink(f"{self.path}/{name}", folder / name)

    def _lock(self, kind: int) -> bool:
        try:
            fcntl.flock(self._fd, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # some network file systems have no locks
            pass
        return True

    @property
    def _listing_path(self) -> Path:
        found = os.fstat(self._fd)
        return locks.folder() / f"folder-{found.st_dev}-{found.st_ino}"

    def _compare_listings(self) -> set[str]:
        """The first run in a folder lists it. A later one learns from that what the first one's tests have made."""
        path = self._listing_path
        with contextlib.suppress(OSError, InfrastructureError):
            if not self.has_other_runs:
                draft = path.with_name(f"{path.name}.{os.getpid()}")
                draft.write_text(" ".join(map(digest, self._own)))
                self._listing = locks.try_lock(draft)
                draft.replace(path)
            elif path.exists() and locks.is_locked(path):
                theirs = set(path.read_text().split())
                return {name for name in self._own if digest(name) not in theirs and _may_be_a_tests(name)}
        return set()


class FolderUse:
    """One gang's time in the real folder."""

    def __init__(self, folder: WorkingFolder, has_company: bool) -> None:
        self._folder, self._had_company, self._arrivals = folder, has_company, folder._arrivals
        self._changed, self._entries = os.stat(folder.path).st_mtime_ns, set(os.listdir(folder.path))

    @property
    def had_company(self) -> bool:
        return self._had_company or self._folder._arrivals > self._arrivals

    def disturbance(self) -> str:
        """What this gang and another may have tripped over, or nothing."""
        folder = self._folder
        if not self.had_company or not folder._is_watched:
            return ""
        if new := sorted(name for name in folder.new_entries() if not name.startswith(_HARMLESS)):
            return ", ".join(new[:3]) + (" and more" if len(new) > 3 else "")
        is_touched = os.stat(folder.path).st_mtime_ns != self._changed
        is_unexplained = (
            is_touched and set(os.listdir(folder.path)) == self._entries and not folder._has_devices
        )
        return "files that are gone again" if is_unexplained else ""


def _may_be_a_tests(name: str) -> bool:
    """In the real folder, nothing shows who has made an entry. These are more likely the work of a person."""
    return not (name.startswith((*_CACHES, *_OF_TOOLS)) or name.endswith(_OF_EDITORS))


def _holds_source(entry: Path) -> bool:
    return entry.name not in _LEFT_OUT and entry.is_dir() and any(entry.glob("*.py"))


def _move(folder: str, names: Iterable[str], kept: Path) -> None:
    for name in names:
        with contextlib.suppress(OSError):
            kept.mkdir(parents=True, exist_ok=True)
            shutil.move(f"{folder}/{name}", kept / name)
