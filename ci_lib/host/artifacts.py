"""Artifacts on this machine, where all jobs share one working tree."""

from __future__ import annotations

import contextlib
import os
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ci_lib.host.cancellation import Cancellation
from ci_lib.host.executors import Executor
from ci_lib.linux import artifacts
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.events import Event, Note
from ci_lib.model.suite import JobSpec
from ci_lib.platforms.variables import ci_job


def keeping(
    patterns: Sequence[str], is_per_cell: bool, executor: Executor, spec: JobSpec, stop: Cancellation
) -> Iterator[Event]:
    """Runs the job, and leaves its artifacts in its results and in the tree.

    Those of commands that run for each cell leave the tree, where the next cell would find them.
    """
    root, archive = spec.root, Path(spec.results, artifacts.ARCHIVE)
    before = {pattern: artifacts.files(root, pattern) for pattern in patterns}
    yield from executor(spec, stop)
    if not archive.exists():  # a container has packed its own
        artifacts.pack(root, spec.results, patterns)
    with placed([archive], Path(root), is_lasting=True):
        after = {pattern: artifacts.files(root, pattern) for pattern in patterns}
    for pattern in patterns:
        if after[pattern].items() <= before[pattern].items():
            yield Note(f"nothing new is at the artifact path {pattern}", warning=True)
        for name in after[pattern].keys() - before[pattern].keys() if is_per_cell else ():
            Path(root, name).unlink(missing_ok=True)
    if ci_job(os.environ).platform:  # which uploads them from the tree
        archive.unlink(missing_ok=True)


@contextlib.contextmanager
def placed(archives: Iterable[Path], root: Path, is_lasting: bool = False) -> Iterator[None]:
    """Afterwards, the files that were new to the tree are removed again."""
    new: list[Path] = []
    try:
        for path in filter(Path.exists, archives):
            with tarfile.open(path) as archive:
                wanted = [entry for entry in archive if not _is_there(entry, root / entry.name)]
                new += (root / entry.name for entry in wanted if not os.path.lexists(root / entry.name))
                archive.extractall(root, wanted, filter="tar")
    except tarfile.TarError as error:
        raise InfrastructureError(f"cannot unpack the artifacts in {path}: {error}") from None
    try:
        yield
    finally:
        for file in () if is_lasting else new:
            file.unlink(missing_ok=True)


def _is_there(entry: tarfile.TarInfo, path: Path) -> bool:
    with contextlib.suppress(OSError):
        found = path.lstat()
        return abs(found.st_mtime - entry.mtime) < 1e-6 and (entry.issym() or found.st_size == entry.size)
    return False
