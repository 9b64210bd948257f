"""What `--failed` runs again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ci_lib.host.job import FALLBACK_CELL
from ci_lib.model import workflows
from ci_lib.model.errors import UsageError
from ci_lib.model.hardware.emulation import CHIPS, EMULATED, cell_id
from ci_lib.model.job_record import JobRecord
from ci_lib.model.plan import Plan, PlannedJob
from ci_lib.model.results.records import Verdict
from ci_lib.reports import journals, reruns
from ci_lib.reports.failure_text import selector
from ci_lib.reports.reruns import Reruns


@dataclass(frozen=True)
class Failed:
    only: tuple[str, ...] = ()  # none means all the tests
    verdicts: tuple[Verdict, ...] = ()


Tests = dict[tuple[str, str], Failed]  # by suite and cell
_Journals = dict[tuple[str, str], dict[Path, Reruns]]


def failures(plan: Plan, base: Path) -> tuple[Plan, Tests]:
    """Return the jobs that failed last time, those that they held up, and the commands that either need."""
    last = last_journals(journals.find([base]) if base.exists() else ())
    tests: Tests = {}
    chosen: set[str] = set()
    has_results = False
    for planned in plan.steps:
        was_held_up = not chosen.isdisjoint(planned.step.needs)
        for job in planned.all_jobs:
            key = (job.suite, job.cell_id)
            records = [
                reruns.apply(journals.read(path), path.parent, related)
                for path, related in _journals_of(key, job, plan, last).items()
            ]
            has_results = has_results or bool(records)
            if (failed := _failed(records)) is not None or (
                was_held_up and all(map(workflows.why_not_run, records))
            ):
                tests[key] = failed or Failed()
                chosen.add(planned.step.name)
    if not has_results:
        raise UsageError(f"{base} holds no earlier result of these jobs. Run them without --failed.")
    kept = workflows.with_needed_commands([planned.step for planned in plan.steps], chosen)
    steps = tuple(
        replace(planned, jobs=tuple(job for job in planned.jobs if (job.suite, job.cell_id) in tests))
        for planned in plan.steps
        if planned.step.name in kept
    )
    return replace(plan, steps=steps), tests


def _failed(records: Sequence[JobRecord]) -> Failed | None:
    """Return None if nothing failed. After a fault, the job may not even have known all of its tests."""
    bad = tuple(verdict for record in records for verdict in record.verdicts() if verdict.outcome.is_bad)
    names = tuple(dict.fromkeys(selector(verdict.test) for verdict in bad))
    is_known = all(names) and not any(record.all_faults() for record in records)
    return Failed(names if is_known else (), bad) if bad else None


def last_journals(paths: Iterable[Path]) -> _Journals:
    """Return for each suite and cell, the last journal of each shard. The newest come first."""
    last: _Journals = {}
    for path, related in reversed(reruns.find(paths).items()):
        header = related.header
        newer = last.setdefault((header.suite, header.cell), {})
        if all(reruns.are_siblings(header.shard, other.header.shard) for other in newer.values()):
            newer[path] = related
    return dict(sorted(last.items(), key=lambda job: -max(shard.header.started for shard in job[1].values())))


def _journals_of(key: tuple[str, str], job: PlannedJob, plan: Plan, last: _Journals) -> dict[Path, Reruns]:
    if job.cell_id:
        return last.get(key, {})
    # With no cell named it ran on its fallback, in its default image, or as the machine was.
    named = {other.cell_id for other in plan.jobs if other.cell and other.suite == job.suite}
    for (suite, cell), paths in last.items():
        if any(related.header.emulated for related in paths.values()):
            is_its = EMULATED in job.hosted.suite.fallback and cell in map(cell_id, CHIPS)
        else:
            is_its = cell in ("", FALLBACK_CELL) or bool(job.hosted.default and cell not in named)
        if suite == job.suite and is_its:
            return paths
    return {}
