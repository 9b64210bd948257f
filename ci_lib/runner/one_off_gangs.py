"""Gangs that take one step for the job's own sake: a collection, the trial fork, the coverage report."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from ci_lib.model.events import Collected, Note
from ci_lib.model.protocol import Task
from ci_lib.model.results import Verdict
from ci_lib.model.verdicts import joint_verdict
from ci_lib.runner.context import Job
from ci_lib.runner.gang import Gang, Lease
from ci_lib.runner.keepers import Keepers
from ci_lib.runner.supervision import Step
from ci_lib.runner.workers import Worker
from ci_lib.runner.workspace import Workspace

_TRIAL_SECONDS = 60.0
COVERAGE_CASE = "(coverage)"


async def run_errand(
    job: Job,
    keepers: Keepers,
    lease: Lease,
    name: str,
    tasks: Callable[[Gang], Iterable[Task]],
    step: Callable[[Gang], Step],
) -> tuple[Verdict, list[Worker]]:
    """The verdict is named `name`, and holds the output whatever its outcome."""
    keeper = await keepers.borrow(lease)
    gang = Gang(job, lease, Workspace(job, name))
    gang.start(keeper.worker, tasks(gang))
    waiting = step(gang)
    await waiting.run()
    results = waiting.with_output()
    verdict = joint_verdict(name, results)
    if waiting.is_complete:
        await gang.dismiss(job.suite.grace)
    await keepers.sweep(keeper)
    gang.clean_up(keep_device_logs=verdict.outcome.is_bad)
    gang.workspace.close()
    return replace(verdict, ranks=verdict.ranks or tuple(results)), gang.workers


async def try_fork(job: Job, keepers: Keepers, lease: Lease) -> None:
    """Whether a driver survives a fork is not documented, so each run finds out."""
    verdict, _ = await run_errand(
        job,
        keepers,
        lease,
        "trial-fork",
        lambda gang: [replace(gang.task(), trial=True)],
        lambda gang: Step(gang, min(_TRIAL_SECONDS, max(job.suite.timeout, 20))),
    )
    if verdict.outcome.is_bad:
        job.cold = True
        last_words = verdict.ranks[0].output.strip().rpartition("\n")[2]
        job.warn(f"starting cold: a forked process could not use its device ({verdict.message}) {last_words}")


async def report_coverage(job: Job, keepers: Keepers, lease: Lease) -> None:
    def tasks(gang: Gang) -> list[Task]:
        task, session = gang.task(), gang.session(())
        env = {name: value for name, value in task.env.items() if name != "COVERAGE_FILE"}
        return [replace(task, env=env, session=replace(session, coverage_parts=str(job.coverage_parts)))]

    verdict, _ = await run_errand(job, keepers, lease, COVERAGE_CASE, tasks, Step.collection)
    if verdict.outcome.is_bad:
        job.emit(Collected((COVERAGE_CASE,)))
        job.emit(verdict)
    else:
        job.emit(Note(verdict.ranks[0].output.strip()))
