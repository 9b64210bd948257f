"""Runs one batch of tests: on one gang while that stays sound, and on a new one when it does not."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from ci_lib.model import stacks
from ci_lib.model.batches import Batch, Case, Style, extra_tests, is_within, local_name, settle
from ci_lib.model.events import Collected, Started
from ci_lib.model.protocol import Collection, Run, Task
from ci_lib.model.results import Fate, Outcome, RankResult, Verdict
from ci_lib.model.text import ending
from ci_lib.model.verdicts import joint_verdict
from ci_lib.runner.child_ledger import Ledger
from ci_lib.runner.context import Job
from ci_lib.runner.gang import Gang, Lease
from ci_lib.runner.judging import explained, judge, judge_late
from ci_lib.runner.keepers import Keeper, Keepers
from ci_lib.runner.supervision import Step
from ci_lib.runner.workspace import Workspace


class BatchRun:
    def __init__(self, job: Job, keepers: Keepers, lease: Lease, batch: Batch) -> None:
        self._job, self._keepers, self._lease = job, keepers, lease
        self._first = batch[0]
        self._label = batch[0].id if len(batch) == 1 else batch[0].id.partition("::")[0]
        self._pending = deque(batch)
        self._attempt = 1
        self._passed: dict[str, tuple[Case, Verdict]] = {}  # on the present gang
        self._has_failed = False

    async def run(self) -> None:
        workspace = Workspace(self._job, self._label)
        try:
            while self._pending and not self._is_called_off():
                if self._attempt > 1:  # a retry must not stumble on what the failure left
                    workspace.close()
                    workspace = Workspace(self._job, self._label)
                await self._run_gang(workspace)
        finally:
            workspace.close()

    def _is_called_off(self) -> bool:
        limit = self._job.collection.maxfail
        while self._pending and 0 < limit <= self._job.failures:
            self._job.emit(
                Verdict(self._pending.popleft().id, Outcome.SKIPPED, "not run, because of --maxfail")
            )
        return not self._pending

    async def _run_gang(self, workspace: Workspace) -> None:
        job, first = self._job, self._first
        keeper = await self._keepers.borrow(self._lease, first.file if first.style is Style.FRESH else "")
        gang = Gang(job, self._lease, workspace)
        ledger = Ledger(gang)
        self._passed, self._has_failed = {}, False
        try:
            gang.start(keeper.worker, self._tasks(gang, keeper))
            may_exit = await self._collect(gang, keeper) and await self._run_tests(gang, keeper, ledger)
            if may_exit:
                await self._see_out(gang)
            self._judge_late_deaths(ledger)
            swept = await self._keepers.sweep(keeper)
            if swept.leaks and may_exit:
                job.warn(f"leak: {self._label} left running, and the runner ended: {', '.join(swept.leaks)}")
        finally:
            gang.clean_up(keep_device_logs=self._has_failed)

    def _tasks(self, gang: Gang, keeper: Keeper) -> Iterator[Task]:
        job, first = self._job, self._first
        files = dict.fromkeys(case.file for case in self._pending)
        for rank in [None] if first.style is Style.FILE else range(first.processes):
            task = replace(gang.task(rank, first.processes), debug=job.spec.debug)
            if first.style is Style.COMMAND:
                yield replace(task, command=first.id)
                continue
            yield replace(
                task,
                session=None if keeper.file else gang.session(files),
                world_size=first.processes if first.style in (Style.FRESH, Style.REUSED) else 0,
                # Coverage follows a child only if that starts an interpreter.
                warm_spawn=first.style is Style.FILE and not job.cold and not job.collection.coverage,
            )

    async def _collect(self, gang: Gang, keeper: Keeper) -> bool:
        if keeper.file or self._first.style is Style.COMMAND:
            return True
        step = Step.collection(gang)
        await step.run()
        if step.is_complete:
            return True
        verdict = explained(joint_verdict("", step.with_output()), self._job.family)
        while self._pending:  # a new gang would fare no better
            case = self._pending[0]
            self._settle(case, replace(verdict, test=case.id, message=f"on import: {verdict.message}"))
            if self._pending and self._pending[0] is case:
                break  # except on a retry
        return False

    async def _run_tests(self, gang: Gang, keeper: Keeper, ledger: Ledger) -> bool:
        """Returns when the batch is done or the gang is unfit, and says whether it can exit in order."""
        self._adopt(gang.workers[0].collection or keeper.worker.collection or Collection())
        while not self._is_called_off():
            case = self._pending[0]
            if case.style is not Style.COMMAND and (missing := self._send_orders(case, gang, keeper)):
                self._settle(case, missing, may_retry=False)
                continue
            step, verdict = await self._run_test(case, gang, ledger)
            if verdict.outcome.is_bad and ledger.stragglers():
                return False  # they may hold the ports and the devices that the next test needs
            if not _can_go_on(case, step, verdict) or self._attempt > 1:
                return _can_exit_in_order(case, step)
            for log in gang.logs.values():
                log.mark()
        return True

    def _adopt(self, local: Collection) -> None:
        """Takes on tests that exist only where they run, as when WORLD_SIZE parametrizes them."""
        job, first = self._job, self._first
        if any("::" in path for path in job.suite.tests):
            return
        for case in (settle(test, job.suite) for test in extra_tests(job.collection, local)):
            if job.spec.only and not any(is_within(case.id, name) for name in job.spec.only):
                continue
            is_ours = (case.file, case.style, case.processes) == (first.file, first.style, first.processes)
            if is_ours and case.id not in job.adopted:
                job.adopted.add(case.id)
                job.emit(Collected((case.id,)))
                if reason := case.skip_reason(job.machine):
                    job.emit(Verdict(case.id, Outcome.SKIPPED, reason))
                else:
                    self._pending.append(case)

    def _send_orders(self, case: Case, gang: Gang, keeper: Keeper) -> Verdict | None:
        """Returns a verdict instead if the test is not among those that the gang has collected."""
        following = self._pending[1] if len(self._pending) > 1 and case.style is not Style.FRESH else None
        orders = []
        for worker in gang.workers:
            collection = worker.collection or keeper.worker.collection or Collection()
            name = local_name(case.id, self._job.collection, collection)
            if name is None:
                problems = [gang.with_output(worker, problem.result) for problem in collection.uncollected]
                message = "was collected at first, but not by the process that was to run it"
                return joint_verdict(case.id, problems or [RankResult(worker.task.rank, Fate.ERROR, message)])
            orders.append(
                Run(name, (following and local_name(following.id, self._job.collection, collection)) or "")
            )
        for worker, order in zip(gang.workers, orders):
            worker.send(order)
        return None

    async def _run_test(self, case: Case, gang: Gang, ledger: Ledger) -> tuple[Step, Verdict]:
        job, started = self._job, time.monotonic()
        job.emit(Started(case.id))
        ledger.test = case.id
        step = Step(
            gang, case.timeout, None if case.expect_deaths else ledger, is_last=case.style is Style.FRESH
        )
        try:
            await step.run()
        except asyncio.CancelledError:
            verdict = joint_verdict(case.id, step.with_output())
            if verdict.outcome.is_bad:
                seconds, is_blameless = time.monotonic() - started, verdict.ranks[0].fate is Fate.STOPPED
                job.emit(
                    replace(verdict, seconds=seconds, attempt=self._attempt, infrastructure=is_blameless)
                )
            raise
        seconds = round(time.monotonic() - started, 3)
        verdict = replace(judge(case, step, ledger, job.family), seconds=seconds)
        self._settle(case, verdict)
        return step, verdict

    def _settle(self, case: Case, verdict: Verdict, may_retry: bool = True) -> None:
        verdict = replace(verdict, attempt=self._attempt)
        self._job.emit(verdict)
        if not verdict.outcome.is_bad:
            self._passed[case.id] = case, verdict
        else:
            self._has_failed = True
            if may_retry and self._attempt <= case.retries:
                self._attempt += 1
                return
            self._job.failures += 1
        self._pending.popleft()
        self._attempt = 1

    async def _see_out(self, gang: Gang) -> None:
        job, grace = self._job, self._job.suite.grace
        staying = await gang.dismiss(grace)
        await gang.ask_for_stacks([worker.pid for worker in staying], patience=1)
        for worker in staying:
            who = RankResult(worker.task.rank, Fate.STOPPED).who
            where = stacks.place(gang.stack_of(worker.pid))
            job.warn(
                f"leak: {who} of {self._label} was still exiting after {grace:g} s{where}, and was killed"
            )
        crashed = [(w, w.exit) for w in gang.workers if w.exit and w.exit.code]
        if crashed and not self._has_failed:
            # The tests' verdicts stand, but under plain pytest this would not have been a green run.
            results = [
                gang.with_output(
                    w, RankResult(w.task.rank, Fate.DIED, ending(e.code), gang.stack_of(w.pid), at=e.at)
                )
                for w, e in crashed
            ]
            verdict = joint_verdict(f"{self._label} (exit)", results)
            job.emit(Collected((verdict.test,)))
            job.emit(explained(replace(verdict, message=f"after its tests: {verdict.message}"), job.family))

    def _judge_late_deaths(self, ledger: Ledger) -> None:
        ledger.update()
        unnoticed = ledger.unnoticed()
        for test in dict.fromkeys(child.test for child in unnoticed):
            case, verdict = self._passed.get(test, (None, None))
            if case and verdict and verdict.outcome is Outcome.PASSED and not case.expect_deaths:
                late = judge_late(verdict, [c for c in unnoticed if c.test == test], ledger, self._job.family)
                if late is not verdict:
                    self._has_failed = True
                    self._job.emit(late)


def _can_go_on(case: Case, step: Step, verdict: Verdict) -> bool:
    if not step.is_complete or step.left or case.style is Style.FRESH:
        return False
    if case.style is Style.FILE:  # a dead child may have been a fixture's, or a harness's for every test
        return not any(result.child for result in verdict.ranks[:1])
    if len(step.operations) > 1:  # one rank may have begun a collective that the next test would answer
        return False
    # Ranks that did not all pass, or all skip at one place, may be in different collectives now.
    results = step.results()
    return len({(r.fate, r.message) for r in results}) == 1 and results[0].fate in (Fate.PASSED, Fate.SKIPPED)


def _can_exit_in_order(case: Case, step: Step) -> bool:
    is_fine = all(result.fate in (Fate.PASSED, Fate.SKIPPED) for result in step.results())
    if case.style is Style.TORCHRUN:  # its session's teardown needs every rank, and in step
        return is_fine and not step.left
    return is_fine or step.is_complete
