"""Artifacts on this machine, where all jobs share one working tree."""

from __future__ import annotations

import contextlib
import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ci_lib.execution import Executor
from ci_lib.execution.cancellation import Cancellation
from ci_lib.linux import artifacts
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.events import Event, Note
from ci_lib.model.job_spec import JobSpec
from ci_lib.platforms.variables import ci_job

_DISPLACED = "displaced"


def run_and_keep(
    patterns: Sequence[str], is_per_cell: bool, executor: Executor, spec: JobSpec, stop: Cancellation
) -> Iterator[Event]:
    """Run the job, and leave its artifacts in its results and in the tree.

    Those of commands that run for each cell leave the tree, where the next cell would find them.
    """
    root, path = Path(spec.root), Path(spec.results, artifacts.ARCHIVE)

    def listing() -> dict[str, dict[str, int]]:
        return {pattern: artifacts.files(spec.root, pattern) for pattern in patterns}

    before = listing()
    yield from executor(spec, stop)
    if not path.exists():  # a container has packed its own
        artifacts.pack(spec.root, spec.results, patterns)
    # A file that differs from the job's, and has changed here meanwhile, was saved by somebody else.
    saved = {name for pattern, now in listing().items() for name, _ in now.items() - before[pattern].items()}
    entries, spared = {}, []
    if path.exists():
        with _opened(path) as archive:
            entries = {entry.name: entry for entry in archive}
            differing = [entry for entry in entries.values() if not _is_there(entry, root / entry.name)]
            spared = [entry.name for entry in differing if entry.name in saved]
            archive.extractall(root, [entry for entry in differing if entry.name not in saved], filter="tar")
    for name in spared:
        yield Note(f"{name} has changed during the job, so it stays. The job's is in {path}", warning=True)
    for pattern, after in listing().items():
        if after.items() <= before[pattern].items():
            yield Note(f"nothing new is at the artifact path {pattern}", warning=True)
    if is_per_cell:
        for name, entry in entries.items():
            if not any(name in earlier for earlier in before.values()) and _is_there(entry, root / name):
                (root / name).unlink()
    elif ci_job(os.environ).platform and not spared:  # it uploads them from the tree
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def unpacked(archives: Iterable[Path], root: Path) -> Iterator[None]:
    """Unpack the archives into the tree for a while. The files that they displace wait beside them, and return."""
    with contextlib.ExitStack() as undo:
        for path in filter(Path.exists, archives):
            with _opened(path) as archive:
                wanted = [entry for entry in archive if not _is_there(entry, root / entry.name)]
                for entry in wanted:
                    file, copy = root / entry.name, path.with_name(_DISPLACED) / entry.name
                    if file.is_file() or file.is_symlink():
                        copy.parent.mkdir(parents=True, exist_ok=True)
                        shutil.move(file, copy)
                        undo.callback(shutil.move, copy, file)
                        undo.callback(file.parent.mkdir, parents=True, exist_ok=True)  # the job may remove it
                    if not file.exists():
                        undo.callback(file.unlink, missing_ok=True)
                archive.extractall(root, wanted, filter="tar")
        yield


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path) as archive:
            yield archive
    except tarfile.TarError as error:
        raise InfrastructureError(f"cannot unpack the artifacts in {path}: {error}") from None


def _is_there(entry: tarfile.TarInfo, path: Path) -> bool:
    with contextlib.suppress(OSError):
        found = path.lstat()
        return abs(found.st_mtime - entry.mtime) < 1e-6 and (entry.issym() or found.st_size == entry.size)
    return False
