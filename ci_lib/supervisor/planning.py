"""Which of the collected tests are this job's, and which of those will run."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ci_lib.devices import gates
from ci_lib.model import batches
from ci_lib.model.batches import Batch, Case, Estimates, is_within
from ci_lib.model.errors import UsageError
from ci_lib.model.events import Collected
from ci_lib.model.ipc.protocol import Test
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Verdict
from ci_lib.model.showing import Showing
from ci_lib.model.suite import Shard
from ci_lib.supervisor.collect import COLLECTION_CASE
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.rules.reports import Attempt

if TYPE_CHECKING:
    from ci_lib.selection.selector import Selector


@dataclass(frozen=True)
class JobPlan:
    announcement: Collected  # the tests that the job owes a verdict, and those that it leaves out
    uncollected: list[Verdict]  # on the files that have failed or skipped themselves on import
    skipped: list[Attempt]  # by a gate or an override
    batches: list[Batch]  # of the tests that are to run


def plan(job: Job, tests: Sequence[Test], selector: Selector | None) -> JobPlan:
    spec, suite = job.spec, job.suite
    cases = [_case_of(test, job) for test in tests if not _is_excluded(test, spec)]
    uncollected = [verdict.test for verdict in job.uncollected.values()]
    everything = [*uncollected, *(case.id for case in cases)]
    if spec.only:
        mine = _named(job, everything, everything if suite.launch == "script" else uncollected)
    elif spec.shard:
        mine = _share_of(spec.shard, job, cases, uncollected, selector)
    else:
        mine = set(everything)
    if spec.side and len(named := [case.id for case in cases if case.id in mine]) > 1:
        raise UsageError(f"That is {len(named)} tests. Name one to compare, such as {named[0]}.")
    _warn_of_mistakes(job, cases, everything)
    skipped, runnable = [], []
    for case in (case for case in cases if case.id in mine):
        if reason := gates.skip_reason(case, job.machine):
            skipped.append(Attempt(case, verdicts.skipped(case.id, reason)))
        else:
            runnable.append(case)
    return JobPlan(
        _announcement(job, everything, mine, [attempt.case.id for attempt in skipped]),
        [verdict for verdict in job.uncollected.values() if verdict.test in mine],
        skipped,
        batches.group(runnable, suite.span_files),
    )


def _case_of(test: Test, job: Job) -> Case:
    side = job.spec.side
    if side and side.ranks and test.ranks is not None:
        test = replace(test, ranks=side.ranks)
    case = batches.resolve_case(test, job.suite, len(job.collection.xdist_workers))
    if case.likeness or side:
        from ci_lib.supervisor import references  # other jobs should not pay for the import

        case = references.prepared(case, job)
    return replace(case, why_cold=why) if (why := job.import_history.why_cold(case.file)) else case


def _share_of(
    shard: Shard, job: Job, cases: Sequence[Case], uncollected: Sequence[str], selector: Selector | None
) -> set[str]:
    """Share out the affected tests by themselves, so that each shard gets its part of the real work."""
    unchanged, affected = [], [[name] for name in uncollected]
    for batch in batches.group(cases, job.suite.span_files):
        names = [case.id for case in batch]
        if selector and not selector.is_affected_everywhere(batch):
            unchanged.append(names)
        else:
            affected.append(names)
    durations = job.spec.durations
    estimates = Estimates(batches.by_file(durations) if job.suite.launch == "script" else durations)
    return batches.share_of(shard, unchanged, estimates) | batches.share_of(shard, affected, estimates)


def _announcement(job: Job, everything: Sequence[str], mine: set[str], skipped: Sequence[str]) -> Collected:
    spec = job.spec
    others = tuple(test for test in everything if test not in mine)
    left_out = tuple(name for name in job.collection.left_out if name not in mine)
    if spec.only:
        left_out += others
    if (
        job.suite.launch == "script"
    ):  # whose tests are not known yet, and whose arguments may choose among them
        return Collected(tuple(skipped), left_out=tuple(everything) if job.suite.pytest_args else left_out)
    base = os.path.relpath(job.collection.rootdir or spec.root, spec.root)
    own = tuple(test for test in everything if test in mine)
    showing = None if job.collection.showing == Showing() else job.collection.showing
    return Collected(own, others if spec.shard else (), "" if base == "." else base, left_out, showing)


def _warn_of_mistakes(job: Job, cases: Sequence[Case], everything: Sequence[str]) -> None:
    for doubt in dict.fromkeys(
        doubt for case in cases for gate in case.gates for doubt in gates.doubts(gate)
    ):
        job.warn(doubt)
    for override in () if job.spec.only or job.suite.launch == "script" else job.suite.overrides:
        if not any(batches.matches(override, test) for test in everything):
            job.warn(f"the override {override.pattern!r} matches no test")


def _is_excluded(test: Test, spec: JobSpec) -> bool:
    name = test.file + "".join(test.id.partition("::")[1:])
    return any(is_within(name, os.path.join(spec.root, excluded)) for excluded in spec.suite.excluded)


def _named(job: Job, tests: Sequence[str], uncollected: Sequence[str]) -> set[str]:
    """Return the tests that `only` names, by id or by path."""
    root, known = job.spec.root, set(tests)
    wanted = {COLLECTION_CASE, *job.spec.only}
    named = {test for test in tests if test.partition(" (copy ")[0] in wanted}
    for name in (name for name in job.spec.only if name not in known):
        path, colons, rest = name.partition("::")
        as_id = os.path.relpath(os.path.join(root, path), job.collection.rootdir or root) + colons + rest
        found = {test for test in tests if is_within(test, name) or is_within(test, as_id)}
        # A test must not hide behind a file that will not import.
        found.update(file for file in uncollected if is_within(name, file) or is_within(as_id, file))
        if not found and COLLECTION_CASE not in known:
            job.warn(f"no test matches {name!r}. If it has been renamed or removed, run the whole suite.")
        named |= found
    return named
