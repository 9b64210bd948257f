"""Gives a job the record of passes, and stores what the job adds to it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from ci_lib.databases import Unusable
from ci_lib.host import passes
from ci_lib.host.cancellation import Cancellation
from ci_lib.model.events import Event, Note
from ci_lib.model.passes import PASSES, Blob, Passes
from ci_lib.model.suite import JobSpec
from ci_lib.platforms.variables import ci_job


def with_passes(
    executor: Callable[[JobSpec, Cancellation], Iterator[Event]],
    spec: JobSpec,
    stop: Cancellation,
    results: Path,
    named: Path | None,
    cell: str,
) -> Iterator[Event]:
    """Shards must all read the same, so they add to a file in their own folders, which `report` merges."""
    job, is_apart = (spec.suite.name, cell), named or spec.shard or ci_job(os.environ).platform
    target: Path | None = Path(spec.results, PASSES) if is_apart else results / PASSES
    try:
        spec = replace(spec, passes=passes.read(named or results / PASSES, job))
    except Unusable as problem:
        yield Note(f"every test runs: {problem}", warning=True)
        target = target if is_apart else None
    blobs = dict(spec.passes.blobs)
    for event in executor(spec, stop):
        if not isinstance(event, Passes):
            yield event
        elif target:
            blobs.update(event.blobs)
            try:
                passes.add(target, job, _with_its_blobs(event, blobs))
            except Unusable as problem:
                yield Note(f"passes are not recorded: {problem}", warning=True)
                target = None
    if target:
        with contextlib.suppress(Unusable):
            passes.prune(target)


def _with_its_blobs(news: Passes, blobs: dict[str, Blob]) -> Passes:
    """Another job may have pruned those that were stored before."""
    names = {name for one in news.passes for name in one.blobs if name in blobs}
    names.update(need for name in list(names) for need in blobs[name].needs if need in blobs)
    return replace(news, blobs={name: blobs[name] for name in names})
