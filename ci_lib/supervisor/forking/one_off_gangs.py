"""Gangs that work for the job's own sake: a collection, the trial fork, the coverage report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.events import Note
from ci_lib.model.ipc.protocol import Task
from ci_lib.model.results.records import Verdict
from ci_lib.supervisor.device_pool import HeldDevices
from ci_lib.supervisor.forking.keepers import Keeper, Keepers
from ci_lib.supervisor.forking.warm_parents import WarmParent
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.gangs.judging import explained
from ci_lib.supervisor.gangs.supervision import Supervision
from ci_lib.supervisor.gangs.surroundings import base_task, pytest_session
from ci_lib.supervisor.job import Job

_TRIAL_SECONDS = 60.0
TRIAL, COVERAGE_CASE = "trial-fork", "(coverage)"


@dataclass(frozen=True)
class OneOffGang:
    """A gang that has taken its first step. The verdict on that step holds the output, whatever its outcome."""

    keeper: Keeper
    gang: Gang
    verdict: Verdict
    is_complete: bool

    async def end(self, keepers: Keepers, is_first_session: bool = False) -> None:
        if self.is_complete:
            await self.gang.dismiss(self.gang.job.suite.grace)
        await keepers.sweep(self.keeper, self.gang, self.is_complete)
        await keepers.take_back(self.keeper)
        self.gang.clean_up(is_first_session)


async def start(
    keepers: Keepers,
    parent: WarmParent,
    gang: Gang,
    name: str,
    tasks: Sequence[Task],
    step: Callable[[Gang], Supervision] = Supervision.collection,
) -> OneOffGang:
    keeper = await keepers.borrow(gang.job, parent, gang.lease)
    await gang.launch(keeper.worker, tasks)
    waiting = step(gang)
    await waiting.run()
    results = waiting.with_output()
    verdict = explained(joint_verdict(name, results), gang)
    return OneOffGang(
        keeper, gang, replace(verdict, ranks=verdict.ranks or tuple(results)), waiting.is_complete
    )


async def try_fork(job: Job, keepers: Keepers, lease: Lease, held: HeldDevices) -> str:
    """Return why the job must start cold, if it must. No driver documents whether it survives a fork."""
    gang = Gang(job, lease, TRIAL)
    seconds = min(_TRIAL_SECONDS, max(job.suite.timeout, 20)) + sum(lease.pauses)
    tasks = [replace(base_task(gang), trial=True)]
    trial = await start(
        keepers, keepers.parents.root, gang, TRIAL, tasks, lambda gang: Supervision(gang, seconds)
    )
    await trial.end(keepers)
    held.is_abandoned = trial.verdict.outcome.is_bad
    if not trial.verdict.outcome.is_bad:
        return ""
    why_cold = "a forked process could not use its device"
    last_words = trial.verdict.ranks[0].output.strip().rpartition("\n")[2]
    job.warn(f"starting cold: {why_cold} ({trial.verdict.message}) {last_words}")
    return why_cold


async def report_coverage(job: Job, keepers: Keepers) -> list[Verdict]:
    """Show the report, or else return what has gone wrong."""
    gang = Gang(job, keepers.collection_lease, COVERAGE_CASE)
    task, session = base_task(gang), replace(pytest_session(job), coverage_parts=str(job.coverage_parts))
    env = {name: value for name, value in task.env.items() if name != "COVERAGE_FILE"}
    report = await start(
        keepers, keepers.parents.root, gang, COVERAGE_CASE, [replace(task, env=env, session=session)]
    )
    await report.end(keepers)
    if report.verdict.outcome.is_bad:
        return [report.verdict]
    job.emit(Note(report.verdict.ranks[0].output.strip()))
    return []
