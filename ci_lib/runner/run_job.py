"""A job from start to end: describe the machine, collect, gate, shard, schedule."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ci_lib.devices import families, gates, probe
from ci_lib.devices.family import Family
from ci_lib.imports import prediction
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import Collected, Described, Event, Listed, Note
from ci_lib.model.gates import Gate
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.ipc import input_log
from ci_lib.model.ipc.import_log import Import
from ci_lib.model.ipc.protocol import Collection, ImportEffects, Test
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Verdict
from ci_lib.model.scheduling import batches
from ci_lib.model.scheduling.batches import DEFAULT_RANKS, Case, Estimates, is_within
from ci_lib.model.suite import JobSpec, Suite
from ci_lib.runner import last_failed, notices, one_off_gangs, patch_check, repeating
from ci_lib.runner.context import JobContext
from ci_lib.runner.device_pool import DevicePool
from ci_lib.runner.discovery import COLLECTION_CASE, Discovery, discover
from ci_lib.runner.forking.first_session import FirstSession
from ci_lib.runner.forking.keepers import Keepers
from ci_lib.runner.forking.learning import Learning
from ci_lib.runner.forking.root import Root
from ci_lib.runner.forking.warm_parents import WarmParents
from ci_lib.runner.port_leases import Ports
from ci_lib.runner.scheduler import Scheduler
from ci_lib.runner.script_run import find_scripts
from ci_lib.runner.working_folder import WorkingFolder

if TYPE_CHECKING:
    from ci_lib.runner.selection.choosing import Choosing


async def run_job(spec: JobSpec, root: Root, emit: Callable[[Event], None]) -> None:
    claimed = spec.cell.axes.get("device") if spec.cell else None
    family = families.choose(spec.suite.backend, claimed)
    machine = probe.describe(family)
    name = machine.devices[0].name if machine.devices else ""
    if machine.devices or not machine.uses_devices:
        emit(Described(machine.backend, name, len(machine.devices), machine.versions, spec.stands_in_for))
    _check(spec, family, machine)
    if reason := _refusal(spec, machine):
        emit(Collected((spec.suite.name,)))
        emit(verdicts.skipped(spec.suite.name, reason))
        return

    Path(spec.results, "logs").mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        temporary = Path(root.scratch)
        folder = stack.enter_context(
            contextlib.closing(WorkingFolder(spec, temporary, bool(machine.devices)))
        )
        why_cold = "the suite asks for it, with --cold or `cold`" if spec.suite.cold else ""
        ports = Ports(bool(machine.devices))
        job = JobContext(spec, family, machine, emit, temporary, ports, folder, Learning(spec), why_cold)
        parents = stack.enter_context(contextlib.closing(WarmParents(job, root)))
        # Meanwhile the root is starting.
        predicted = prediction.of_suite(spec.files or spec.suite.tests, spec.root, root.env)
        patch_check.of_python(job)
        pool = DevicePool(family, machine.devices, spec.suite, emit)
        choosing = _choosing(job) if spec.suite.records_passes else None
        if choosing and choosing.leaves_out_everything():
            return
        await pool.settle()
        scheduler = Scheduler(job, pool, choosing)
        keepers = Keepers(job, parents, stack.enter_context(scheduler.view()))
        stack.callback(lambda: last_failed.update(job.collection.last_failed_file, job.verdicts.values()))
        await _run(job, scheduler, keepers, predicted, choosing)


def _choosing(job: JobContext) -> Choosing:
    from ci_lib.runner.selection.choosing import Choosing  # other jobs should not pay for the import
    from ci_lib.runner.selection.selector import Selector

    return Choosing(job, Selector(job, input_log.folder_in(str(job.scratch))))


def _check(spec: JobSpec, family: Family, machine: Machine) -> None:
    if why := gates.unfitness(spec.suite, spec.cell, machine):
        raise InfrastructureError(f"{why}. `ci-lib doctor` describes this machine.")
    needed = () if spec.suite.commands else ("torch", "pytest", *family.plugins)
    if missing := [package for package in needed if package not in machine.versions]:
        raise UsageError(
            f"{sys.executable} has no {' and no '.join(missing)}. "
            "Install what is missing there, or name another interpreter with --python."
        )


def _refusal(spec: JobSpec, machine: Machine) -> str | None:
    """Why the suite cannot even be collected here."""
    suite = spec.suite
    ranks = (suite.ranks or DEFAULT_RANKS) if suite.launch == "torchrun" else 0
    return gates.refusal(suite.requires, machine) or gates.refusal(Gate(devices=ranks), machine)


async def _try_fork(job: JobContext, scheduler: Scheduler, keepers: Keepers) -> None:
    if job.machine.devices and not job.why_cold and not job.suite.commands:
        async with scheduler.lease(1, one_off_gangs.TRIAL) as (lease, held):
            await one_off_gangs.try_fork(job, keepers, lease, held)


async def _run(
    job: JobContext,
    scheduler: Scheduler,
    keepers: Keepers,
    predicted: Sequence[Import],
    choosing: Choosing | None,
) -> None:
    suite = job.suite
    await keepers.parents.wait_for_root()
    may_need_no_device = bool(choosing) and suite.launch != "torchrun"
    if not may_need_no_device:
        await _try_fork(job, scheduler, keepers)
    found = await _find_tests(job, scheduler, keepers, predicted)
    patch_check.of_workers(job)
    if found.output or found.is_listing:
        job.emit(Note(found.output.strip()))
        if found.is_listing:
            job.emit(Listed())
        return
    job.coverage_parts.mkdir()
    if choosing and found.gangs:
        choosing.selector.take_collection(found.gangs)
    if choosing and job.spec.explain:
        choosing.explain(
            batches.group(_announce(replace(job, emit=_only_notes(job)), found, choosing), suite.span_files)
        )
        return
    runnable = every_batch = batches.group(_announce(job, found, choosing), suite.span_files)
    settled = [*found.uncollected.values(), *job.verdicts.values()]
    if choosing:
        runnable = choosing.to_run(every_batch)
    if runnable and may_need_no_device:
        await _try_fork(job, scheduler, keepers)
    notices.before_tests(job)
    keepers.parents.expected_gangs = len(runnable) * job.spec.repeat
    first_session = FirstSession(job, keepers, found.session) if found.session else None
    if first_session:
        await first_session.prepare_for(runnable * min(job.spec.repeat, 2))
    if job.spec.repeat > 1:
        await repeating.repeat(job, lambda: scheduler.run(runnable, keepers, first_session))
    else:
        await scheduler.run(runnable, keepers, first_session)
    await keepers.retire_idle()
    has_session_failed = bool(first_session and not await first_session.finish())
    if choosing:
        choosing.finish(every_batch, has_session_failed, settled)
    if job.collection.coverage and runnable:
        await one_off_gangs.report_coverage(job, keepers)
    await keepers.retire_idle()
    notices.after_tests(job, runnable)
    patch_check.of_workers(job)
    if not job.why_children_start_cold and not suite.commands:
        job.emit(job.learning.to_remember())


async def _find_tests(
    job: JobContext, scheduler: Scheduler, keepers: Keepers, predicted: Sequence[Import]
) -> Discovery:
    suite = job.suite
    if suite.commands:
        return Discovery([Test(command, "") for command in dict.fromkeys(suite.commands)])
    if suite.launch == "script":
        job.collection = Collection(effects=ImportEffects(imports=tuple(predicted)))
        return Discovery(find_scripts(job.spec))
    if suite.launch == "torchrun":
        async with scheduler.lease(suite.ranks or DEFAULT_RANKS, COLLECTION_CASE) as (lease, _):
            found = await discover(job, keepers, lease, suite.ranks or DEFAULT_RANKS, predicted)
    else:
        found = await discover(job, keepers, keepers.view, None, predicted)
    if suite.launch and job.collection.xdist_workers:
        raise UsageError("--dist=each and --launch torchrun both start ranks. Remove one of them.")
    if suite.timeout == Suite.timeout and job.collection.timeout > suite.timeout:
        job.spec = replace(job.spec, suite=replace(suite, timeout=job.collection.timeout))
    return found


def _only_notes(job: JobContext) -> Callable[[Event], None]:
    def emit(event: Event) -> None:
        if isinstance(event, Verdict):
            job.emit(Note(f"{'run ' if event.outcome.is_bad else 'skip'}  {event.test}: {event.message}"))
        elif isinstance(event, Note):
            job.emit(event)

    return emit


def _announce(job: JobContext, found: Discovery, choosing: Choosing | None) -> list[Case]:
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
    if job.collection.effects.moves_files and job.folder.wants_covers(is_side_by_side=True):
        moving = job.collection.effects.moves_files
        cases = [replace(case, is_plain=True, alone=True) if case.file in moving else case for case in cases]
    uncollected = list(found.uncollected.values())
    everything = [*(verdict.test for verdict in uncollected), *(case.id for case in cases)]
    are_files = suite.launch == "script"  # whose tests are not known yet
    mine = set(everything)
    if spec.only:
        mine = _named(job, everything, everything if are_files else [verdict.test for verdict in uncollected])
    elif spec.shard:
        units: tuple[list[list[str]], ...] = ([], [[verdict.test] for verdict in uncollected])
        for batch in batches.group(cases, suite.span_files):
            units[not choosing or choosing.is_affected_everywhere(batch)].append([case.id for case in batch])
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
