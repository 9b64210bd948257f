"""What `--failed` runs again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ci_lib.host.job import FALLBACK_CELL
from ci_lib.model import workflows
from ci_lib.model.errors import UsageError
from ci_lib.model.plan import Job, Plan
from ci_lib.model.results.job_record import JobRecord
from ci_lib.model.suite import Shard
from ci_lib.reports import journals, partial_reruns
from ci_lib.reports.failure_text import selector

Tests = dict[tuple[str, str], tuple[str, ...]]  # by suite and cell; none means all of them
_Journals = dict[tuple[str, str], dict[Path, list[Path]]]  # by suite and cell, each with its amendments


def failures(plan: Plan, base: Path) -> tuple[Plan, Tests]:
    """The jobs that failed when they last ran, those that they held up, and the commands that either need."""
    last = _last_journals(base)
    tests: Tests = {}
    chosen: set[str] = set()
    has_results = False
    for one in plan.steps:
        was_held_up = not chosen.isdisjoint(one.step.needs)
        for job in one.jobs if one.step.suite else [None]:
            key = (workflows.suite_of(one.step), job.cell_id if job else "")
            records = [
                partial_reruns.apply(journals.read(path), path.parent, later)
                for path, later in _journals_of(key, job, plan, last).items()
            ]
            has_results = has_results or bool(records)
            if (failed := _failed(records)) is not None or (
                was_held_up and all(map(workflows.why_not_run, records))
            ):
                tests[key] = failed or ()
                chosen.add(one.step.name)
    if not has_results:
        raise UsageError(f"{base} holds no earlier result of these jobs. Run them without --failed.")
    kept = workflows.with_needed_commands([one.step for one in plan.steps], chosen)
    steps = tuple(
        replace(one, jobs=tuple(job for job in one.jobs if (job.suite, job.cell_id) in tests))
        for one in plan.steps
        if one.step.name in kept
    )
    return replace(plan, steps=steps), tests


def _failed(records: Sequence[JobRecord]) -> tuple[str, ...] | None:
    """None if nothing failed. After a fault, the job may not even have known all of its tests."""
    bad = [selector(v.test) for record in records for v in record.verdicts() if v.outcome.is_bad]
    if not bad:
        return None
    return tuple(dict.fromkeys(bad)) if all(bad) and not any(r.all_faults() for r in records) else ()


def _last_journals(base: Path) -> _Journals:
    """For each suite and cell, the last journal of each shard. The newest come first."""
    headers = {path: journals.read_header(path) for path in (journals.find([base]) if base.exists() else ())}
    last: _Journals = {}
    for path, later in reversed(partial_reruns.find(headers).items()):
        header = headers[path]
        newer = last.setdefault((header.suite, header.cell), {})
        if all(_are_siblings(header.shard, headers[other].shard) for other in newer):
            newer[path] = later
    return last


def _are_siblings(one: Shard | None, other: Shard | None) -> bool:
    return bool(one and other and one.count == other.count and one.index != other.index)


def _journals_of(
    key: tuple[str, str], job: Job | None, plan: Plan, last: _Journals
) -> dict[Path, list[Path]]:
    if job is None or job.cell:
        return last.get(key, {})
    # With no cell named it ran on its fallback, in its default image, or as the machine was.
    named = {other.cell_id for other in plan.jobs if other.cell and other.suite == job.suite}
    for (suite, cell), paths in last.items():
        if suite == job.suite and (cell in ("", FALLBACK_CELL) or (job.hosted.default and cell not in named)):
            return paths
    return {}
