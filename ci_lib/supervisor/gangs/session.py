"""The life of a gang that runs pytest's tests, or a command: it collects, runs each test, finishes and exits."""

from __future__ import annotations

import time

from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.batches import Style, extra_tests, has_same_tests, is_within, resolve_case
from ci_lib.model.ipc.protocol import Collection, Ready
from ci_lib.supervisor.gangs import session_ends
from ci_lib.supervisor.gangs.judging import explained
from ci_lib.supervisor.gangs.supervision import Supervision
from ci_lib.supervisor.gangs.turns import Turns
from ci_lib.supervisor.rules import reports
from ci_lib.supervisor.rules.reports import GangEnd


async def collect(turns: Turns) -> tuple[GangEnd | None, float]:
    """Wait for the gang's sessions to collect. Return its ending if it cannot go on, and the time taken."""
    gang, started = turns.gang, time.monotonic()
    step = Supervision.collection(gang)
    for worker in gang.workers:
        if not worker.task.session:  # on its node, the keeper has collected
            worker.receive(Ready())
    await step.run()
    seconds = time.monotonic() - started
    turns.report(reports.TimeSpent(turns.pending[0].file, seconds))
    return _ending_of_collection(turns, step), seconds


async def run(turns: Turns, is_first_session: bool) -> GangEnd:
    gang, unit = turns.gang, turns.unit
    _adopt_extra_tests(turns)
    if end := await turns.run():
        return end
    has_session = unit.first.style is Style.FILE or any(worker.task.session for worker in gang.workers)
    # While tests are pending, a teardown may wait for a rank that has none.
    if has_session and (not turns.pending or len(gang.workers) == 1):
        await turns.finish_session(is_whole=is_first_session and not turns.pending)
    crash = await session_ends.wait_for_exit(gang, unit.label)
    # A crash is taken to follow from a failure, unless a retry may yet replace that and leave passes behind.
    is_retry = bool(turns.pending) and turns.standings.awaits_retry(turns.pending[0].id)
    if crash and (not turns.has_failed or (is_retry and turns.has_a_pass)):
        return reports.CrashedAtExit(crash, turns.earlier)
    return reports.Done()


def _ending_of_collection(turns: Turns, step: Supervision) -> GangEnd | None:
    gang, unit, job = turns.gang, turns.unit, turns.gang.job
    names = [case.id for case in turns.pending]
    is_same = step.is_complete and all(
        has_same_tests(names, job.collection, worker.collection or Collection())
        for worker in gang.workers
        if worker.task.session
    )
    may_widen = len(job.collection.files) > 1 and unit.first.file not in job.clashing
    if not is_same and may_widen and not unit.collects_all_files:
        # The file needs what another does on import, or a hook needs all the tests.
        return reports.CollectedDifferently()
    if step.is_complete:
        return None
    verdict = explained(step.with_collectives(joint_verdict("", step.with_output())), gang)
    verdict = gang.gaps.take().revised(verdict)
    if turns.set_aside_if_void(turns.pending[0], verdict):
        return reports.Unfit()
    return reports.ImportFailed(verdict, tuple(turns.pending))


def _adopt_extra_tests(turns: Turns) -> None:
    """Take on tests that exist only where they run, as when WORLD_SIZE parametrizes them."""
    job, first = turns.gang.job, turns.unit.first
    local = turns.collection_of(turns.gang.workers[0])
    if local is job.collection or any("::" in path for path in job.suite.tests):
        return
    for test in extra_tests(job.collection, local):
        case = resolve_case(test, job.suite, len(job.collection.xdist_workers))
        is_named = not job.spec.only or any(is_within(case.id, name) for name in job.spec.only)
        is_ours = (case.file, case.style, case.processes) == (first.file, first.style, first.processes)
        if is_named and is_ours and turns.is_new(case.id):
            turns.report(reports.Adopted((case,)))
            turns.take_on(case)
