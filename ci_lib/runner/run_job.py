"""A job from start to end: describe the machine, collect, gate, shard, schedule."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from ci_lib.model import batches, device_names, gates
from ci_lib.model.batches import DEFAULT_RANKS, Case, Estimates, Style, is_within
from ci_lib.model.devices import Machine
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import Collected, Described, Event
from ci_lib.model.protocol import Test
from ci_lib.model.results import Outcome, Verdict
from ci_lib.model.suite import JobSpec
from ci_lib.runner import environment, families, one_off_gangs, probe
from ci_lib.runner.context import Job
from ci_lib.runner.discovery import COLLECTION_CASE, Found, discover
from ci_lib.runner.keepers import Keepers
from ci_lib.runner.port_leases import Ports
from ci_lib.runner.scheduler import Scheduler

_MANY_TESTS = 30


async def run_job(spec: JobSpec, emit: Callable[[Event], None]) -> None:
    os.environ.update(environment.stated(spec))
    claimed = spec.cell.axes.get("device") if spec.cell else None
    family = families.choose(spec.suite.backend or (claimed and device_names.backend_of(claimed)))
    machine = probe.describe(family)
    name = machine.devices[0].name if machine.devices else ""
    if machine.devices or machine.backend == "gloo":
        emit(Described(machine.backend, name, len(machine.devices), machine.versions, spec.stands_in_for))
    _check(spec, machine)
    if reason := _refusal(spec, machine):
        emit(Collected((spec.suite.name,)))
        emit(Verdict(spec.suite.name, Outcome.SKIPPED, reason))
        return

    Path(spec.results, "logs").mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="ci-lib-"))
    try:
        job = Job(spec, family, machine, emit, scratch, Ports(bool(machine.devices)), spec.suite.cold)
        keepers = Keepers(job, environment.for_job(spec, os.environ, machine))
        try:
            await _run(job, keepers)
        finally:
            keepers.close()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _check(spec: JobSpec, machine: Machine) -> None:
    suite = spec.suite
    if spec.cell and (claims := gates.false_claims(spec.cell.axes, machine)):
        raise InfrastructureError(f"this is not cell {spec.cell.id}: {'; '.join(claims)}")
    if machine.backend != "gloo" and not machine.devices:
        raise InfrastructureError(
            f"backend {machine.backend} needs devices, and there are none here. `ci-lib doctor` says more."
        )
    wanted = max(suite.ranks or 0, suite.requires.devices)
    if spec.cell and machine.devices and wanted > len(machine.devices):
        raise InfrastructureError(
            f"cell {spec.cell.id} needs {wanted} devices for {suite.name}, found {len(machine.devices)}"
        )
    needed = [] if suite.commands else ["torch", "pytest", *(["torch_npu"] * (machine.backend == "hccl"))]
    if missing := [package for package in needed if package not in machine.versions]:
        raise UsageError(
            f"{sys.executable} has no {' and no '.join(missing)}. "
            "Install what is missing there, or name another interpreter with --python."
        )


def _refusal(spec: JobSpec, machine: Machine) -> str | None:
    """Why the suite cannot even be collected here."""
    suite = spec.suite
    ranks = (suite.ranks or DEFAULT_RANKS) if suite.launch else 0
    return gates.refusal(suite.requires, machine) or gates.refusal(gates.Gate(devices=ranks), machine)


async def _run(job: Job, keepers: Keepers) -> None:
    suite, scheduler = job.suite, Scheduler(job, keepers)
    await keepers.wait_until_warm()
    if job.machine.devices and not job.cold and not suite.commands:
        async with scheduler.lease(1) as lease:
            await one_off_gangs.try_fork(job, keepers, lease)

    if suite.commands:
        found = Found([Test(command, "") for command in dict.fromkeys(suite.commands)])
    elif suite.launch:
        async with scheduler.lease(suite.ranks or DEFAULT_RANKS) as lease:
            found = await discover(job, keepers, lease, suite.ranks or DEFAULT_RANKS)
    else:
        with scheduler.view() as lease:
            found = await discover(job, keepers, lease, None)

    job.coverage_parts.mkdir()
    runnable = _announce(job, found)
    if sum(case.style in (Style.FRESH, Style.FILE) for case in runnable) >= _MANY_TESTS:
        await keepers.expect_many_forks()
    await scheduler.run(batches.group(runnable, suite.span_files))
    if job.collection.coverage and runnable:
        with scheduler.view() as lease:
            await one_off_gangs.report_coverage(job, keepers, lease)
    await keepers.retire_idle()


def _announce(job: Job, found: Found) -> list[Case]:
    """Says which tests are this job's, settles those that will not run, and returns the others."""
    spec, suite = job.spec, job.suite
    cases = [batches.settle(test, suite) for test in found.tests]
    uncollected = list(found.uncollected.values())
    everything = [*(verdict.test for verdict in uncollected), *(case.id for case in cases)]
    mine = set(everything)
    if spec.only:
        mine = _named(job, everything, [verdict.test for verdict in uncollected])
    elif spec.shard:
        units = [[case.id for case in batch] for batch in batches.group(cases, suite.span_files)]
        mine = batches.share_of(
            spec.shard, units + [[v.test] for v in uncollected], Estimates(spec.durations)
        )
    elsewhere = tuple(test for test in everything if test not in mine) if spec.shard else ()
    base = os.path.relpath(job.collection.rootdir or spec.root, spec.root)
    base = "" if base == "." else base
    job.emit(Collected(tuple(test for test in everything if test in mine), elsewhere, base))

    doubts = (doubt for case in cases for gate in case.gates for doubt in gates.doubts(gate))
    for doubt in dict.fromkeys(doubts):
        job.warn(doubt)
    for override in () if spec.only else suite.overrides:
        if not any(batches.matches(override, test) for test in everything):
            job.warn(f"the override {override.pattern!r} matches no test")
    for verdict in uncollected:
        if verdict.test in mine:
            job.emit(verdict)
    runnable = []
    for case in (case for case in cases if case.id in mine):
        if reason := case.skip_reason(job.machine):
            job.emit(Verdict(case.id, Outcome.SKIPPED, reason))
        else:
            runnable.append(case)
    return runnable


def _named(job: Job, tests: Sequence[str], uncollected: Sequence[str]) -> set[str]:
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
