"""Carries the history and the record of passes from one CI run to the next.

A run merges all that it can find: the service's cache, and the durable copies that runs of its branch have published.
Nothing is replaced, so runs may overlap, be repeated or miss the cache. Each copy lists the copies that it includes.
So a reader usually downloads only the newest, and still finds any other that the newest one has missed.

A merge request publishes nothing. Passes decide which tests run, and on GitLab a merge request can write to any cache.
So only a merge request takes passes from the cache. Other runs take its failures, which can only make more tests run.
"""

from __future__ import annotations

import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ci_lib.databases import Damaged, Unusable
from ci_lib.host import files, history, results
from ci_lib.model.events import JOURNAL
from ci_lib.model.passes import PASSES
from ci_lib.model.slugs import digest, slug
from ci_lib.platforms.scripts import CARRIED, CARRIED_PASSES, INCLUDES, PREVIOUS
from ci_lib.platforms.storage import Copy, GitLabPackages, Unavailable, storage_for
from ci_lib.platforms.variables import GITLAB, api_of, ci_job
from ci_lib.reports import journals
from ci_lib.selection import store


def _merge_passes(source: Path, target: Path) -> None:
    for problem in store.merge([source], target):
        raise Unusable(problem)


def _keep_only_failures(path: Path) -> None:
    """Copy the failures to a new file. Deleting the passes would not do, since a trigger could keep them."""
    if not path.is_file():
        return
    query = "SELECT suite, cell, batch, at FROM failures WHERE typeof(batch) = 'text' AND typeof(at) = 'real'"
    failures = []
    with contextlib.suppress(Unusable), store.FORMAT.reading(path) as database:
        failures = database.execute(query).fetchall()
    path.unlink()
    with store.FORMAT.writing(path) as database:
        database.executemany("INSERT OR IGNORE INTO failures VALUES (?, ?, ?, ?)", failures)


@dataclass(frozen=True)
class _Store:
    file: str
    name: str  # of its durable copies
    merge: Callable[[Path, Path], None]


class Carrier:
    """Gathers a workflow's stores in a folder, and publishes them from there. Trouble only adds to `notices`."""

    def __init__(self, workflow: str, with_passes: bool, folder: Path, environ: Mapping[str, str]) -> None:
        self.notices: list[str] = []
        self._folder, self._job, self._storage = folder, ci_job(environ), storage_for(environ)
        self._stores = [_Store(history.HISTORY, _name("history", workflow, self._job.branch), history.merge)]
        if with_passes:  # all workflows share them
            self._stores.append(_Store(PASSES, _name("passes", self._job.branch), _merge_passes))
        self._includes: dict[str, set[int]] = {kept.file: set() for kept in self._stores}

    def gather(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as cache:
            restored = map(Path, (*CARRIED, CARRIED_PASSES))  # perhaps to the very folder that we gather in
            for path in filter(Path.is_file, restored):
                shutil.move(path, Path(cache, path.name))
            for kept in self._stores:
                (self._folder / kept.file).unlink(missing_ok=True)  # a runner may have kept another run's
                if kept.file == PASSES and not self._job.is_merge_request:
                    _keep_only_failures(Path(cache, PASSES))
                self._add(kept, Path(cache), "the cache")
                self._add_copies(kept)
        includes = {file: sorted(ids) for file, ids in self._includes.items()}
        files.write_whole(self._folder / INCLUDES, json.dumps(includes).encode())

    def publish(self) -> None:
        if not self._job.is_of_branch:
            return
        for kept in (kept for kept in self._stores if (self._folder / kept.file).is_file()):
            try:
                paths = [self._folder / kept.file, self._folder / INCLUDES]
                self._storage.publish(kept.name, paths, self._includes[kept.file])
            except Unavailable as error:
                self.notices.append(f"Only the cache keeps this run's {kept.file}: {error}.")

    def _add_copies(self, kept: _Store) -> None:
        included = self._includes[kept.file]
        try:
            copies = self._storage.copies(kept.name)
        except Unavailable as error:
            self.notices.append(
                f"The durable copy of {kept.file} cannot be read, so runs may be missing: {error}."
            )
            return
        for copy in copies:
            if copy.id not in included and self._add_copy(kept, copy):
                included.add(copy.id)
        included.intersection_update(copy.id for copy in copies)  # so that the list does not grow for ever

    def _add_copy(self, kept: _Store, copy: Copy) -> bool:
        try:
            contents = self._storage.download(copy)
        except Unavailable as error:
            self.notices.append(f"The {kept.file} of run {copy.run} is missing here: {error}.")
            return False
        with tempfile.TemporaryDirectory() as scratch:
            for name in contents.keys() & {kept.file, INCLUDES}:
                Path(scratch, name).write_bytes(contents[name])
            return self._add(kept, Path(scratch), f"run {copy.run}")

    def _add(self, kept: _Store, folder: Path, origin: str) -> bool:
        """Merge a folder's file into ours. Return false if a later run could get more out of it."""
        if not (folder / kept.file).is_file():
            return True
        try:
            kept.merge(folder / kept.file, self._folder / kept.file)
        except Unusable as problem:
            self.notices.append(f"The {kept.file} from {origin} is left out: {problem}")
            return isinstance(problem, Damaged)
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # it only saves downloads
            self._includes[kept.file].update(files.read_whole(folder / INCLUDES, json.loads)[kept.file])
        return True


def start_run(workflow: str, with_passes: bool, environ: Mapping[str, str]) -> list[str]:
    """Write the durations and passes that all jobs of a run will read, and return notices.

    One job does this for all, since shards that read different files would divide the tests differently.
    """
    folder = Path(PREVIOUS)
    carrier = Carrier(workflow, with_passes, folder, environ)
    carrier.gather()
    results.write_durations(folder / results.DURATIONS, history.durations(folder / history.HISTORY))
    (folder / history.HISTORY).unlink(missing_ok=True)  # it is large, and every shard downloads the folder
    return carrier.notices


def keep_attempt(base: Path, environ: Mapping[str, str]) -> None:
    """Upload the journals of a GitLab job that has failed, in case it is retried. Raises `Unavailable`."""
    job = ci_job(environ)
    run = base / job.pipeline_id
    found = {path.relative_to(run).as_posix(): path for path in journals.find([run] if run.is_dir() else [])}
    if found:
        GitLabPackages(job, api_of(environ)).keep_attempt(found)


def restore_attempts(base: Path, environ: Mapping[str, str]) -> list[str]:
    """Put the journals of this pipeline's replaced attempts among its results, and return notices."""
    job = ci_job(environ)
    if job.platform != GITLAB:  # GitHub passes on the artifacts of every attempt
        return []
    try:
        attempts = GitLabPackages(job, api_of(environ)).attempts()
    except Unavailable as error:
        return [f"If a job was retried, its first attempt is missing here: {error}."]
    present = set()
    for path in journals.find([base]):
        with path.open("rb") as file:
            present.add(file.readline().rstrip())
    for name, content in (entry for attempt in attempts for entry in attempt.items()):
        header = content.partition(b"\n")[0]  # it has the time at which the attempt started
        if header not in present:
            present.add(header)
            folder = results.new_job_folder(base, job.pipeline_id, slug(Path(name).parent.name, 200))
            (folder / JOURNAL).write_bytes(content)
    return []


def _name(*parts: str) -> str:
    """Return a name that both services accept, and that no other parts give."""
    readable = "-".join(re.findall("[A-Za-z0-9]+", " ".join(parts)))[:60].rstrip("-")
    return f"ci-lib-{readable}-{digest(repr(parts))}"
