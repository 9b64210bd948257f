"""Makes sure that a bisection's trial has tested its own commit, and no other copy of the project."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ci_lib.host.bisect.worktrees import Worktree
from ci_lib.linux import boot
from ci_lib.model.errors import UsageError
from ci_lib.model.ipc.gang_files import ORIGINS_LOG
from ci_lib.model.job_record import JobRecord


@dataclass(frozen=True)
class _Origin:
    """A file of code that a trial ran, from outside its checkout."""

    fingerprint: str  # empty for a compiled module
    changed: float
    module: str  # empty for a script
    path: Path


class Check:
    def __init__(self, tree: Worktree, commits: Sequence[str]) -> None:
        self._tree = tree
        self._began: dict[str, float] = {}  # when each commit was first tried
        self._users_folders = tree.users_folders()
        self._changes = tree.changes(commits[0], commits[-1])

    def refuse_other_code(self, trial: JobRecord) -> None:
        began = self._began.setdefault(self._tree.commit, trial.header.started)
        log = Path(trial.folder, ORIGINS_LOG)
        if not log.exists() and any(trial.attempts.values()):
            raise UsageError(f"The trial left no {log}, so nothing shows which code it has tested.")
        origins = [origin for origin in _read(log) if not origin.path.is_relative_to(self._tree.top)]
        log.unlink(missing_ok=True)
        for origin in self._foreign_origins(origins, began):
            raise UsageError(
                f"The trial of {self._tree.commit[:12]} ran {origin.path}, which is not from that commit. "
                "Put the checkout's folder that holds this code on PYTHONPATH, or name a --suite whose `setup` "
                "installs it. The tests must not name your checkout by its absolute path."
            )

    def _foreign_origins(self, origins: Sequence[_Origin], began: float) -> Iterator[_Origin]:
        """Yield the files of the user's checkout, and the copies of the project's modules that differ."""
        in_checkout = (origin for origin in origins if origin.path.parent in self._users_folders)
        yield from (origin for origin in in_checkout if not origin.path.is_relative_to(boot.PACKAGE))
        modules, copied = _modules(self._tree.files()), set()
        for origin in (origin for origin in origins if origin.fingerprint):
            files = modules.get(origin.module, ())
            same = {file for file in files if _fingerprint(self._tree.top / file) == origin.fingerprint}
            # A library may have the name of one of the project's files. Only a file that changes matters.
            changed = set(filter(self._has_changed, files))
            if changed and changed.isdisjoint(same):
                yield origin
            if same:
                copied.add(origin.module.partition(".")[0])
        # What is compiled cannot be compared. In a copy of our package, it must have been built for the trial.
        for origin in (origin for origin in origins if not origin.fingerprint):
            if origin.module.partition(".")[0] in copied and origin.changed < began:
                yield origin

    def _has_changed(self, file: str) -> bool:
        return not self._changes.isdisjoint((file, *map(str, Path(file).parents)))  # or its submodule


def _read(log: Path) -> Iterator[_Origin]:
    for line in sorted(set(log.read_bytes().split(b"\0")[:-1])) if log.exists() else ():
        fingerprint, changed, module, path = os.fsdecode(line).split("\t", 3)
        yield _Origin(fingerprint, float(changed), module, Path(path))


def _modules(files: Sequence[str]) -> dict[str, list[str]]:
    """Return the files by each name that imports them, if some folder that is no package is on the path."""
    packages = {os.path.dirname(file) for file in files if os.path.basename(file) == "__init__.py"}
    modules: dict[str, list[str]] = {}
    for file in (file for file in files if file.endswith(".py")):
        parts = file.removesuffix(".py").removesuffix("/__init__").split("/")
        for start in range(len(parts)):
            if start and "/".join(parts[:start]) in packages:
                break
            modules.setdefault(".".join(parts[start:]), []).append(file)
    return modules


def _fingerprint(path: Path) -> str:
    return str(zlib.crc32(path.read_bytes())) if path.is_file() else ""
