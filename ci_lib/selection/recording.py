"""Gives a job the record of passes, and stores what the job adds to it. This runs on the host."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ci_lib.model.events import Event, Note
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.passes import AUDIT_CASE, PASSES, Blob, Passes
from ci_lib.model.results.records import Verdict

_OUTSIDE_TESTS = re.compile(r"(^| )\(\w+\)$")


def with_passes(
    execute: Callable[[JobSpec], Iterator[Event]],
    spec: JobSpec,
    results: Path,
    named: Path | None,
    cell: str,
    is_in_ci: bool,
) -> Iterator[Event]:
    """Every job goes through this, since a failure ends a recorded pass with or without `--affected`.

    Shards must all read the same, so they add to a file in their own folders, which `report` merges.
    """
    shared, is_apart = results / PASSES, named or spec.shard or is_in_ci
    record = _Record((spec.suite.name, cell), [Path(spec.results, PASSES)] if is_apart else [])
    if not spec.suite.records_passes:
        record.targets += filter(Path.exists, [shared])
    elif problem := record.read(named or shared):
        yield Note(f"every test runs: {problem}", warning=True)
    else:
        spec, record.targets = replace(spec, passes=record.earlier), record.targets or [shared]
    for event in execute(spec):
        if news := event if isinstance(event, Passes) else _failure_in(event):
            for problem in record.add(news):
                yield Note(f"the record of passes is not brought up to date: {problem}", warning=True)
        if not isinstance(event, Passes):
            yield event
    if spec.suite.records_passes:
        record.prune()


class _Record:
    """SQLite is slow to import, and most jobs never need it."""

    def __init__(self, job: tuple[str, str], targets: list[Path]) -> None:
        self._job, self.targets, self.earlier = job, targets, Passes()
        self._blobs: dict[str, Blob] = {}

    def read(self, path: Path) -> str:
        """Return what went wrong, if anything did."""
        from ci_lib.selection import store

        try:
            self.earlier = store.read(path, self._job)
        except store.Unusable as problem:
            return str(problem)
        self._blobs.update(self.earlier.blobs)
        return ""

    def add(self, news: Passes) -> Iterator[str]:
        """Yield what goes wrong. A file that cannot be written is not tried again."""
        self._blobs.update(news.blobs)
        for target in list(self.targets):
            from ci_lib.selection import store

            try:
                store.add(target, self._job, _with_its_blobs(news, self._blobs))
            except store.Unusable as problem:
                self.targets.remove(target)
                yield str(problem)

    def prune(self) -> None:
        from ci_lib.selection import store

        for target in self.targets:
            with contextlib.suppress(store.Unusable):
                store.prune(target)


def _failure_in(event: Event) -> Passes | None:
    if not isinstance(event, Verdict) or event.test == AUDIT_CASE:
        return None
    if not event.outcome.is_bad and not event.is_quarantined_failure:
        return None
    # A case such as `a.py (exit)` stands for all tests of that file, and `(session)` for all of the job.
    name = _OUTSIDE_TESTS.sub("", event.test) or "."
    return Passes(failures={name: time.time()})


def _with_its_blobs(news: Passes, blobs: dict[str, Blob]) -> Passes:
    """Another job may have pruned those that were stored before."""
    names = {name for new in news.passes for name in new.blobs if name in blobs}
    names.update(need for name in list(names) for need in blobs[name].needs if need in blobs)
    return replace(news, blobs={name: blobs[name] for name in names})
