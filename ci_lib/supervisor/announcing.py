"""Which of the collected tests are this job's, and which of those will run."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ci_lib.devices import gates
from ci_lib.model.events import Collected, Event, Note
from ci_lib.model.ipc.protocol import Test
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Verdict
from ci_lib.model.scheduling import batches
from ci_lib.model.scheduling.batches import Case, Estimates, is_within
from ci_lib.model.suite import JobSpec
from ci_lib.supervisor.context import JobContext
from ci_lib.supervisor.discovery import COLLECTION_CASE, Discovery

if TYPE_CHECKING:
    from ci_lib.selection.selector import Selector


def only_notes(job: JobContext) -> Callable[[Event], None]:
    def emit(event: Event) -> None:
        if isinstance(event, Verdict):
            job.emit(Note(f"{'run ' if event.outcome.is_bad else 'skip'}  {event.test}: {event.message}"))
        elif isinstance(event, Note):
            job.emit(event)

    return emit


def announce(job: JobContext, found: Discovery, selector: Selector | None) -> list[Case]:
    """Says which tests are this job's, settles those that will not run, and returns the others."""
    spec, suite = job.spec, job.suite
    cases = [
        batches.settle(test, suite, len(job.collection.xdist_workers))
        for test in found.tests
        if not _is_excluded(test, spec)
    ]
    cases = [
        replace(case, why_cold=why) if (why := job.learning.why_cold(case.file)) else case for case in cases
    ]
    uncollected = list(found.uncollected.values())
    everything = [*(verdict.test for verdict in uncollected), *(case.id for case in cases)]
    are_files = suite.launch == "script"  # whose tests are not known yet
    mine = set(everything)
    if spec.only:
        mine = _named(job, everything, everything if are_files else [verdict.test for verdict in uncollected])
    elif spec.shard:
        units: tuple[list[list[str]], ...] = ([], [[verdict.test] for verdict in uncollected])
        for batch in batches.group(cases, suite.span_files):
            units[not selector or selector.is_affected_everywhere(batch)].append([case.id for case in batch])
        estimates = Estimates(batches.by_file(spec.durations) if are_files else spec.durations)
        mine = {test for kind in units for test in batches.share_of(spec.shard, kind, estimates)}
    elsewhere = tuple(test for test in everything if test not in mine) if spec.shard else ()
    base = os.path.relpath(job.collection.rootdir or spec.root, spec.root)
    base = "" if base == "." else base
    left_out = [name for name in job.collection.left_out if name not in mine]
    left_out += (test for test in everything if spec.only and test not in mine)
    if are_files:  # a script's arguments may choose among its tests
        job.emit(Collected((), left_out=tuple(everything if suite.pytest_args else left_out)))
    else:
        job.emit(
            Collected(tuple(test for test in everything if test in mine), elsewhere, base, tuple(left_out))
        )

    for doubt in (doubt for case in cases for gate in case.gates for doubt in gates.doubts(gate)):
        job.warn(doubt)
    for override in () if spec.only or are_files else suite.overrides:
        if not any(batches.matches(override, test) for test in everything):
            job.warn(f"the override {override.pattern!r} matches no test")
    for verdict in uncollected:
        if verdict.test in mine:
            job.emit(verdict)
    runnable = []
    for case in (case for case in cases if case.id in mine):
        if reason := gates.skip_reason(case, job.machine):
            if are_files:
                job.emit(Collected((case.id,)))
            job.give(verdicts.skipped(case.id, reason))
        else:
            runnable.append(case)
    return runnable


def _is_excluded(test: Test, spec: JobSpec) -> bool:
    name = test.file + "".join(test.id.partition("::")[1:])
    return any(is_within(name, os.path.join(spec.root, excluded)) for excluded in spec.suite.excluded)


def _named(job: JobContext, tests: Sequence[str], uncollected: Sequence[str]) -> set[str]:
    """The tests that `only` names, by id or by path."""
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
