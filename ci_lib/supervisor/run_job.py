"""A job from start to end: describe the machine, collect, plan, dispatch, finish."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ci_lib.debugging import places, terminal
from ci_lib.model.batches import Batch, Style
from ci_lib.model.events import Collected, Event, Listed, Note, SetAside
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Verdict
from ci_lib.supervisor import (
    environment,
    handover,
    kernel_store,
    last_failed,
    machine,
    notices,
    patch_check,
    planning,
)
from ci_lib.supervisor.device_pool import DevicePool
from ci_lib.supervisor.dispatcher import Dispatcher, Launcher
from ci_lib.supervisor.forking.root import Root
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.launcher import LocalLauncher
from ci_lib.supervisor.planning import JobPlan
from ci_lib.supervisor.rules import failures_first
from ci_lib.supervisor.rules.reports import FailedOutside
from ci_lib.supervisor.rules.scoreboard import Scoreboard
from ci_lib.warm import fork_rules

if TYPE_CHECKING:
    from ci_lib.selection.selector import Selector

Emit = Callable[[Event], None]


async def run_job(spec: JobSpec, root: Root, emit: Emit) -> None:
    await run_described(machine.describe(spec, root.scratch, emit), LocalLauncher(root), emit)


async def run_described(job: Job, launcher: LocalLauncher, emit: Emit) -> None:
    machine.check(job)
    if reason := machine.refusal(job):
        emit(Collected((job.suite.name,)))
        emit(verdicts.skipped(job.suite.name, reason))
        return
    pool = set_up(job)
    selector = _selector(job, emit) if job.suite.records_passes else None
    if selector and selector.leaves_out_job():
        return
    async with launcher.running(job, pool) as job:
        may_need_no_device = selector is not None and job.suite.launch != "torchrun"
        found = await launcher.collect(job if may_need_no_device else await launcher.try_fork(job))
        job = found.job
        patch_check.of_workers(job)
        if found.output or found.is_listing:
            emit(Note(found.output.strip()))
            if found.is_listing:
                emit(Listed())
            return
        if job.spec.handover:
            job = await handover.with_choice(job, emit)
        if selector and found.gangs:
            selector.take_collection(found.gangs, job.collection, functools.partial(_is_forked, job))
        plan = planning.plan(job, found.tests, selector)
        if selector and job.spec.explain:
            _explain(plan, selector, emit)
            return
        board = Scoreboard(job.spec, job.collection.maxfail, emit, _today)
        try:
            settled = _announce(plan, board, emit)
            batches = _without_unchanged(plan.batches, selector)
            if batches and may_need_no_device:
                job = await launcher.try_fork(job)
            await _run_tests(job, batches, board, launcher, pool, selector, emit)
            if selector:
                selector.finish(plan.batches, settled)
        finally:
            last_failed.update(job.collection.last_failed_file, board.verdicts.values())
        wrap_up(job, emit)


def set_up(job: Job) -> DevicePool:
    Path(job.spec.results, "logs").mkdir(parents=True, exist_ok=True)
    job.coverage_parts.mkdir()
    places.publish(str(job.scratch), job.spec.root)
    if lent := job.spec.debug or job.spec.terminal:
        terminal.publish(str(job.scratch), lent)
    kernel_store.publish(job)
    patch_check.of_python(job)
    own_locks = job.scratch if job.suite.emulate else None  # emulated chips belong to this job alone
    return DevicePool(job.family, job.machine.devices, job.suite, job.emit, own_locks)


def wrap_up(job: Job, emit: Emit) -> None:
    patch_check.of_workers(job)
    if not job.why_children_start_cold and not job.suite.commands:
        emit(job.import_history.to_remember())


def _announce(plan: JobPlan, board: Scoreboard, emit: Emit) -> list[Verdict]:
    """Say which tests are the job's. Return the verdicts on those that will not run."""
    emit(plan.announcement)
    for verdict in plan.uncollected:
        emit(verdict)
    return [*plan.uncollected, *(verdict for skip in plan.skipped for verdict in board.record(skip))]


async def _run_tests(
    job: Job,
    batches: list[Batch],
    board: Scoreboard,
    launcher: LocalLauncher,
    pool: DevicePool,
    selector: Selector | None,
    emit: Emit,
) -> None:
    def record(failures: Iterable[Verdict]) -> None:
        for failure in failures:
            board.record(FailedOutside(failure))

    notices.before_tests(job)
    previews = failures_first.previews(batches, job.spec)
    record(await launcher.prepare_for(job, [*previews, *batches]))
    if previews:
        await _preview(job, previews, launcher, pool, emit)
    comparing = _comparing(launcher, batches, emit)
    dispatcher = Dispatcher(job, board, comparing, pool, environment.usable_cores(), time.monotonic, selector)
    await dispatcher.run(batches)
    record(await launcher.finish_sessions(list(board.verdicts.values())))
    if job.collection.coverage and batches:
        record(await launcher.report_coverage(job))
    notices.after_tests(job, batches, launcher.sessions, dispatcher.seconds_lost_to_order)


async def _preview(
    job: Job, batches: list[Batch], launcher: LocalLauncher, pool: DevicePool, emit: Emit
) -> None:
    """Under `--watch`, show early how these tests fare. Their verdicts come from their usual places."""

    def show(event: Event) -> None:
        if isinstance(event, Verdict):
            for told in failures_first.as_preview(event):
                emit(told)
        elif isinstance(event, SetAside):
            emit(event)

    board = Scoreboard(job.spec, 0, show, _today)
    comparing = _comparing(launcher, batches, show)
    await Dispatcher(job, board, comparing, pool, environment.usable_cores(), time.monotonic).run(batches)


def _comparing(launcher: Launcher, batches: list[Batch], emit: Emit) -> Launcher:
    if not any(batch[0].likeness for batch in batches):
        return launcher
    from ci_lib.supervisor.references import ComparingLauncher  # other jobs should not pay for the import

    return ComparingLauncher(launcher, emit)


def _today() -> str:
    return time.strftime("%Y-%m-%d", time.gmtime())


# Under --affected


def _selector(job: Job, emit: Emit) -> Selector:
    from ci_lib.selection.selector import Selector  # other jobs should not pay for the import

    return Selector(job.spec, job.machine, str(job.scratch), emit)


def _is_forked(job: Job, batch: Batch) -> bool:
    """Say whether the batch's processes would be forked from the session that has collected."""
    changed = environment.late_variables(job.suite, batch[0].style is not Style.FILE)
    return fork_rules.may_fork_from_first_session(batch, job.collection, changed, job.clashing)


def _explain(plan: JobPlan, selector: Selector, emit: Emit) -> None:
    for verdict in (*plan.uncollected, *(skip.verdict for skip in plan.skipped)):
        emit(Note(f"{'run ' if verdict.outcome.is_bad else 'skip'}  {verdict.test}: {verdict.message}"))
    selector.explain(plan.batches)


def _without_unchanged(batches: list[Batch], selector: Selector | None) -> list[Batch]:
    """Leave all the batches out if none must run. Otherwise the dispatcher decides on each in its turn."""
    if not selector or any(map(selector.must_run, batches)):
        return batches
    for batch in batches:
        selector.leave_out(batch)
    return []
