"""Runs one batch of tests: on one gang while that stays sound, and on a new one when it does not."""

from __future__ import annotations

import asyncio
import math
import time
from collections import deque
from dataclasses import replace
from itertools import takewhile

from ci_lib.devices import gates
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.events import Collected, SetAside, Started
from ci_lib.model.ipc.protocol import Collection, Ready, RunAhead, RunTest, Task
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, Phase, RankResult, Verdict
from ci_lib.model.scheduling.batches import (
    Batch,
    Case,
    Style,
    extra_tests,
    has_same_tests,
    is_within,
    local_name,
    settle,
)
from ci_lib.supervisor.context import JobContext
from ci_lib.supervisor.device_pool import HeldDevices
from ci_lib.supervisor.forking.keepers import Keeper, Keepers
from ci_lib.supervisor.gangs import launching, session_ends
from ci_lib.supervisor.gangs.child_ledger import Ledger
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.gangs.judging import explained, judge, judge_late, lost_evidence, why_still_taken
from ci_lib.supervisor.gangs.supervision import Supervision
from ci_lib.supervisor.gangs.workers import Worker
from ci_lib.supervisor.one_off_gangs import OneOffGang
from ci_lib.supervisor.rules import reuse

_MANY_TESTS, _REST_SECONDS = 100, 0.03
_REPEATED = "it ran again for what it leaves to the later tests of its file"


class BatchRun:
    def __init__(
        self,
        job: JobContext,
        keepers: Keepers,
        lease: Lease,
        held: HeldDevices,
        batch: Batch,
        neighbours: set[str] | None,
    ) -> None:
        """`neighbours` grows by the files that run beside this batch. It is None if none can."""
        self._held = held
        self._job, self._keepers, self._lease, self._first = job, keepers, lease, batch[0]
        self._neighbours = neighbours
        self._label = batch[0].id if len(batch) == 1 else batch[0].id.partition("::")[0]
        self._pending = deque(batch)
        self._is_retry = False  # the next test has failed, and needs a new gang
        self._passed: dict[str, tuple[Case, Verdict]] = {}  # on the present gang
        self._has_failed = False
        self._is_whole = False  # its session collects all the files
        self._put_off: Batch = ()
        self.gangs: list[str] = []  # their scratch folders
        self.given: list[Verdict] = []  # in brief

    async def run(self, first_session: OneOffGang | None = None) -> Batch:
        """Returns the cases that must run again in other surroundings. `first_session` is the gang to begin on."""
        while not self._is_done():
            keeper = first_session.keeper if first_session else await self._borrow_keeper()
            await self._run_gang(keeper, first_session.gang if first_session else None)
            first_session = None
            await self._keepers.take_back(keeper)
            if not self._is_done() and not await self._held.until_free():
                self._put_off = tuple(self._pending) or (self._first,)
                self._pending.clear()
        return self._put_off

    def _give(self, verdict: Verdict) -> Verdict:
        given = self._job.give(verdict)
        self.given.append(self._job.verdicts[given.test])
        return given

    async def _borrow_keeper(self) -> Keeper:
        return await self._keepers.for_batch(
            tuple(self._pending), self._lease, self._is_whole or bool(self._first.env)
        )

    def _is_done(self) -> bool:
        return self._is_called_off()

    def _is_called_off(self) -> bool:
        job = self._job
        while self._pending and (job.why_stopped or self._time_left(self._pending[0]) <= 0):
            case = self._pending.popleft()
            if case.is_repeat:
                continue
            if job.why_stopped:
                job.call_off(case.id)
            else:
                limit = f"{job.suite.file_timeout:g} s"
                self._give(
                    verdicts.without_result(case.id, f"not run: its file had used up its limit of {limit}")
                )
        return not self._pending

    def _time_left(self, case: Case) -> float:
        return (self._job.suite.file_timeout or math.inf) - self._job.seconds_by_file[case.file]

    # One gang

    async def _new_gang(self) -> Gang:
        job, first = self._job, self._first
        if job.peers and first.nodes > 1:
            return await job.peers.gang_for_batch(
                job, self._lease, self._label, tuple(self._pending), self._is_whole
            )
        return Gang(job, self._lease, self._label, has_own_tmpdir=self._neighbours is not None)

    async def _run_gang(self, keeper: Keeper, started: Gang | None) -> None:
        job = self._job
        gang = started or await self._new_gang()
        self._passed, self._has_failed, is_orderly = {}, False, False
        self.gangs.append(gang.scratch)
        self._ledger = Ledger(gang)
        try:
            launching.prepare(gang, self._first, self._pending)
            if not started:
                await gang.launch(keeper.worker, self._tasks(gang, keeper))
            may_exit = await self._work(gang, keeper, is_first_session=bool(started))
            self._judge_late_deaths(gang)
            have_exited = all(worker.exit and not worker.exit.code for worker in gang.workers)
            is_orderly = may_exit and have_exited and not self._ledger.children.has_killed
            leaks = await self._keepers.sweep(keeper, gang, is_orderly)
            if leaks or not is_orderly:
                self._held.is_abandoned = True
            if leaks and may_exit:
                job.warn(f"leak: {self._label} left running, and ci-lib ended: {', '.join(leaks)}")
            for port in gang.shared_ports():
                job.warn(
                    f"tests that ran side by side use port {port}. It was moved for the Python processes of "
                    f"{self._label}, but other programs do not follow that. The suite's `private_network` "
                    "keeps all programs apart, and so does --jobs 1."
                )
        finally:
            gang.clean_up(bool(started), is_orderly)
        if self._has_failed and not any(verdict.outcome.is_bad for verdict in self.given):
            self.given.append(verdicts.without_result(self._label, "it failed outside its tests"))

    async def _work(self, gang: Gang, keeper: Keeper, is_first_session: bool) -> bool:
        """Says whether the gang has exited in order."""
        has_session = any(worker.task.session for worker in gang.workers)
        if has_session and not is_first_session and not await self._collect(gang):
            return False
        if not await self._run_tests(gang, keeper):
            return False
        if (has_session or self._first.style is Style.FILE) and not self._put_off:
            await self._finish(gang, is_first_session)
        if crash := await session_ends.see_out(gang, self._label):
            self._settle_crash(crash)
        return True

    def _settle_crash(self, crash: Verdict) -> None:
        """Any of the gang's tests may have caused it, so a retry runs them all. The last one stands for them."""
        job = self._job
        passed = [(c, v) for c, v in self._passed.values() if v.outcome is Outcome.PASSED and not c.is_repeat]
        if self._has_failed and not (self._is_retry and passed):  # it follows from that failure
            return
        self._has_failed = True
        if (
            not passed
            or self._put_off
            or job.stop
            or job.retries_used[passed[-1][0].id] >= passed[-1][0].retries
        ):
            job.add_case(crash)
            return
        case, verdict = passed[-1]
        job.takes_retry(self._give(replace(crash, test=case.id, seconds=verdict.seconds)), case.retries)
        job.retrying.update({other.id: replace(crash, test=other.id) for other, _ in passed})  # none may skip
        self._repeat_passed()

    def _repeat_passed(self) -> None:
        job = self._job
        for case, verdict in self._passed.values():
            if not case.is_repeat and not job.verdicts[case.id].outcome.is_bad:
                job.set_aside(verdict, "its process failed after its tests, and a retry runs them all")
        self._pending.extendleft(reversed([case for case, _ in self._passed.values()]))
        self._is_retry = True

    async def _finish(self, gang: Gang, is_first_session: bool = False) -> None:
        is_whole = is_first_session and not self._pending
        if (
            not self._pending or len(gang.workers) == 1
        ):  # or else a teardown may wait for a rank that has none
            self._has_failed |= not await session_ends.finish(gang, self._label, is_whole=is_whole)

    def _tasks(self, gang: Gang, keeper: Keeper) -> list[Task]:
        owns_cache = self._keepers.first_session is None
        return launching.tasks(
            gang, self._first, self._pending, self._is_whole, keeper.has_collected, owns_cache
        )

    async def _collect(self, gang: Gang) -> bool:
        job, step, started = self._job, Supervision.collection(gang), time.monotonic()
        for worker in gang.workers:
            if not worker.task.session:  # on its node, the keeper has collected
                worker.receive(Ready())
        await step.run()
        job.seconds_by_file[self._pending[0].file] += time.monotonic() - started
        job.collection_seconds.append(time.monotonic() - started)
        names = [case.id for case in self._pending]
        is_same = step.is_complete and all(
            has_same_tests(names, job.collection, worker.collection or Collection())
            for worker in gang.workers
            if worker.task.session
        )
        may_widen = len(job.collection.files) > 1 and self._first.file not in job.clashing
        if not is_same and may_widen and not self._is_whole:
            self._is_whole = True  # the file needs what another does on import, or a hook needs all the tests
            return False
        if step.is_complete:
            return True
        verdict = explained(step.with_collectives(joint_verdict("", step.with_output())), gang)
        if self._starts_again(verdict, gang):
            return False
        while self._pending:  # a new gang would fare no better
            case = self._pending[0]
            self._settle(case, verdicts.in_phase(Phase.IMPORT, verdict, case.id), case.retries)
            if self._pending and self._pending[0] is case:
                break  # except on a retry
        return False

    # Its tests

    def _collection_of(self, worker: Worker, keeper: Keeper) -> Collection:
        return worker.collection or keeper.worker.collection or self._job.collection

    async def _run_tests(self, gang: Gang, keeper: Keeper) -> bool:
        """Returns when the batch is done or the gang is unfit, and says whether it can exit in order."""
        self._adopt(self._collection_of(gang.workers[0], keeper))
        self._allow_running_ahead(gang, keeper)
        is_ahead = False
        while is_ahead or not self._is_called_off():
            case = self._pending[0]
            if (
                not is_ahead
                and case.style is not Style.COMMAND
                and (missing := self._send_orders(case, gang, keeper))
            ):
                self._ledger.update()
                if self._is_put_off(case, missing, gang):
                    return False
                self._settle(case, missing, retries=0)
                continue
            step, verdict = await self._run_test(case, gang)
            if is_ahead := bool(step.ahead):
                assert step.ahead
                gang.logs[gang.workers[0]].mark(step.ahead.log_size)
                if self._job.why_stopped:
                    gang.workers[0].send(RunAhead(()))
                elif len(self._pending) > _MANY_TESTS:
                    gang.workers[0].rest(_REST_SECONDS)
                continue
            if self._put_off or (verdict.outcome.is_bad and self._ledger.stragglers()):
                return False  # they may hold the ports and the devices that the next test needs
            after, blames_child = step.aftermath(), any(result.child for result in verdict.ranks[:1])
            if not reuse.can_run_another(case.style, after, blames_child) or self._is_retry:
                return reuse.can_exit_in_order(case.style, after)
            gang.mark_logs()
            if case.style is Style.REUSED and self._pending:
                gang.new_workdir(self._pending[0].id)
        return True

    def _allow_running_ahead(self, gang: Gang, keeper: Keeper) -> None:
        job, known = self._job, self._collection_of(gang.workers[0], keeper).by_id
        # A skip of a test that has failed needs judging, so only the tests after the last such one may.
        ids = (case.id for case in reversed(self._pending))
        names = tuple(takewhile(lambda name: name not in job.retrying, ids))[::-1]
        is_plain_run = (
            not job.spec.debug and not job.suite.file_timeout and all(name in known for name in names)
        )
        if self._first.style in (Style.FILE, Style.SCRIPT) and is_plain_run and len(names) > 1:
            gang.workers[0].send(RunAhead(names))

    def _adopt(self, local: Collection) -> None:
        """Takes on tests that exist only where they run, as when WORLD_SIZE parametrizes them."""
        job, first = self._job, self._first
        if local is job.collection or any("::" in path for path in job.suite.tests):
            return
        workers = len(job.collection.xdist_workers)
        for case in (settle(test, job.suite, workers) for test in extra_tests(job.collection, local)):
            if job.spec.only and not any(is_within(case.id, name) for name in job.spec.only):
                continue
            is_ours = (case.file, case.style, case.processes) == (first.file, first.style, first.processes)
            if is_ours and case.id not in job.adopted:
                job.adopted.add(case.id)
                job.emit(Collected((case.id,)))
                if reason := gates.skip_reason(case, job.machine):
                    self._give(verdicts.skipped(case.id, reason))
                else:
                    self._pending.append(case)

    def _send_orders(self, case: Case, gang: Gang, keeper: Keeper) -> Verdict | None:
        """Returns a verdict instead if the test is not among those that the gang has collected."""
        following = self._pending[1] if len(self._pending) > 1 and case.style is not Style.FRESH else None
        orders = []
        for worker in gang.workers:
            collection = self._collection_of(worker, keeper)
            name = local_name(case.id, self._job.collection, collection)
            if name is None:
                problems = [gang.with_output(worker, problem.result) for problem in collection.uncollected]
                message = "was collected at first, but not by the process that was to run it"
                return joint_verdict(case.id, problems or [RankResult(worker.task.rank, Fate.ERROR, message)])
            orders.append(
                RunTest(
                    name, (following and local_name(following.id, self._job.collection, collection)) or ""
                )
            )
        for worker, order in zip(gang.workers, orders):
            worker.send(order)
        return None

    async def _run_test(self, case: Case, gang: Gang) -> tuple[Supervision, Verdict]:
        job, ledger, started = self._job, self._ledger, time.monotonic()
        if not case.is_repeat:
            job.emit(Started(case.id))
        ledger.test = case.id
        self._held.show(case.id)
        timeout = min(case.timeout, round(self._time_left(case), 1) or 0.1)
        step = Supervision(gang, timeout, ledger, case.expect_deaths, is_last=case.style is Style.FRESH)
        try:
            await step.run()
        except asyncio.CancelledError:
            verdict = joint_verdict(case.id, step.with_output())
            if verdict.outcome.is_bad and not case.is_repeat:
                seconds, is_blameless = time.monotonic() - started, verdict.ranks[0].fate is Fate.STOPPED
                self._give(gang.with_place(replace(verdict, seconds=seconds, infrastructure=is_blameless)))
            raise
        seconds = step.ahead.seconds if step.ahead else round(time.monotonic() - started, 3)
        job.seconds_by_file[case.file] += seconds
        if step.ahead:  # so it had no children, and whatever the ledger shows by now is a later test's
            self._ledger = Ledger(gang)
        verdict = replace(judge(case, step, None if step.ahead else ledger, gang), seconds=seconds)
        if case.xfail is not None:
            if verdict.outcome is Outcome.PASSED:
                job.warn(f"{case.id} passed, although an override expects it to fail: {case.xfail}")
            verdict = verdicts.excused(verdict, case.xfail)
        if timeout < case.timeout and any(result.fate is Fate.TIMED_OUT for result in verdict.ranks):
            hint = f"That was what was left of its file's limit, {job.suite.file_timeout:g} s."
            verdict = replace(verdict, hints=(*verdict.hints, hint))
        if verdict.outcome.is_bad and self._neighbours and job.suite.jobs is not None:
            verdict = verdicts.beside(verdict, sorted(self._neighbours))
        if step.ahead or not (self._starts_again(verdict, gang) or self._is_put_off(case, verdict, gang)):
            job.stop = job.stop or step.stop
            for result in () if case.is_repeat else step.discarded:
                job.retrying[case.id] = self._give(joint_verdict(case.id, [result]))
                job.reasons[case.id] = "a plugin ran it again"
            retries = 0 if step.ahead else case.retries + step.reruns()  # its process is in the next test
            self._settle(case, self._with_earlier_tests(case, verdict), retries)
        return step, verdict

    def _starts_again(self, verdict: Verdict, gang: Gang) -> bool:
        """A device that a killed process has not left yet says nothing about the test."""
        why = why_still_taken(verdict, gang) if self._held.follows_a_kill(verdict.seconds) else ""
        if not why:
            self._held.have_worked()
            return False
        waited = (
            verdict.seconds if verdict.phase is Phase.SETUP else 0
        )  # a marked test's ranks do that themselves
        self._is_retry = self._held.may_start_again(verdict.test or self._label, why, waited)
        if self._is_retry:
            verdict = replace(verdict, test=verdict.test or self._pending[0].id)
            self._job.set_aside(verdict, f"a killed process had not left its device yet ({why})")
        return self._is_retry

    def _with_earlier_tests(self, case: Case, verdict: Verdict) -> Verdict:
        if case.style not in (Style.REUSED, Style.TORCHRUN) or not verdict.outcome.is_bad:
            return verdict
        return verdicts.on_reused_ranks(verdict, tuple(self._passed))

    def _is_put_off(self, case: Case, verdict: Verdict, gang: Gang) -> bool:
        """If a warm start has not held, the attempt is void, whatever its outcome."""
        job, conflicts = self._job, self._ledger.children.conflicts
        if not conflicts or case.why_cold:
            return False
        why = conflicts[0].why
        job.learning.start_cold(gang.scratch, conflicts[0].pid, why)
        job.warn(f"{case.id} runs again, cold, since a warm start may have changed its result: {why}")
        job.set_aside(verdict, f"a warm start did not hold: {why}")
        repeats = (replace(earlier, is_repeat=True) for earlier, _ in self._passed.values())
        self._put_off = tuple(
            replace(other, why_cold=why) for other in (*repeats, *(self._pending or [case]))
        )
        self._pending.clear()
        return True

    def _settle(self, case: Case, verdict: Verdict, retries: int) -> None:
        job, self._is_retry = self._job, False
        if case.is_repeat and not verdict.outcome.is_bad:
            job.emit(SetAside(verdict, _REPEATED))
        else:
            if case.is_repeat and not job.verdicts[case.id].outcome.is_bad:  # no failure is ever dropped
                job.set_aside(job.verdicts[case.id], _REPEATED)
            verdict = self._give(verdict)
        if not verdict.outcome.is_bad:
            self._passed[case.id] = case, verdict
        else:
            self._has_failed, self._is_retry = True, not case.is_repeat and job.takes_retry(verdict, retries)
        if not self._is_retry:
            self._pending.popleft()

    def _judge_late_deaths(self, gang: Gang) -> None:
        ledger = self._ledger
        ledger.update()
        if ledger.has_lost_evidence():
            raise InfrastructureError(lost_evidence(self._job))
        unnoticed = ledger.unnoticed()
        for test in dict.fromkeys(child.test for child in unnoticed):
            case, verdict = self._passed.get(test, (None, None))
            if (
                case
                and verdict
                and verdict.outcome is Outcome.PASSED
                and not (case.expect_deaths or case.is_repeat or case in self._pending)
            ):
                late = judge_late(verdict, [c for c in unnoticed if c.test == test], ledger, gang)
                if late is not verdict:
                    self._has_failed = True
                    self._give(late)
