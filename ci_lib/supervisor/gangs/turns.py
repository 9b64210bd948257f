"""Gives each test its turn on a gang that has collected, for as long as the gang stays fit for another."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from dataclasses import replace
from itertools import takewhile

from ci_lib.children.reader import Ledger
from ci_lib.devices import gates
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.batches import Batch, Case, Style, local_name
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.ipc.protocol import Collection, RunAhead, RunTest
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, Phase, RankResult, Verdict
from ci_lib.races.rules import verdict as races
from ci_lib.supervisor.device_pool import HeldDevices
from ci_lib.supervisor.gangs import session_ends
from ci_lib.supervisor.gangs.gang import Gang
from ci_lib.supervisor.gangs.judging import judge, judge_late, lost_evidence
from ci_lib.supervisor.gangs.supervision import Supervision
from ci_lib.supervisor.gangs.workers import Worker
from ci_lib.supervisor.rules import reports, reuse, void_attempts
from ci_lib.supervisor.rules.reports import Attempt, Report, Standings, Unfit, WarmStartFailed
from ci_lib.supervisor.rules.units import Unit

_MANY_TESTS, _REST_SECONDS = 100, 0.03
_NOT_PLANNED = (
    "`trains_like` needs a test that is collected beforehand, which one under --launch script is not"
)


class Turns:
    def __init__(
        self, gang: Gang, unit: Unit, held: HeldDevices, standings: Standings, report: Report
    ) -> None:
        self.gang, self.unit, self.standings, self.report = gang, unit, standings, report
        self._held = held
        self.ledger = Ledger(gang)
        self.pending = deque(unit.cases)
        self._fine: dict[str, tuple[Case, Verdict]] = {}  # the tests that have run here and have not failed
        self._began_at: dict[str, float] = {}
        self.has_failed = False  # something has, on this gang, or has met a gap of the emulator

    @property
    def earlier(self) -> Batch:
        """Return the tests that have run on this gang and have not failed."""
        return tuple(case for case, _ in self._fine.values())

    @property
    def has_a_pass(self) -> bool:
        return any(verdict.outcome is Outcome.PASSED for _, verdict in self._fine.values())

    def collection_of(self, worker: Worker) -> Collection:
        return worker.collection or self.gang.keeper.collection or self.gang.job.collection

    def is_new(self, test: str) -> bool:
        return not self.standings.is_due(test) and self.standings.verdict_of(test) is None

    def take_on(self, case: Case) -> None:
        """Give an adopted test a turn, unless its gates keep it from this machine."""
        if reason := gates.skip_reason(case, self.gang.job.machine):
            self.report(Attempt(case, verdicts.skipped(case.id, reason)))
        else:
            self.pending.append(case)

    async def run(self) -> Unfit | WarmStartFailed | None:
        """Run the pending tests, until one needs a new gang. Return nothing if this one can exit in order."""
        gang, is_ahead = self.gang, False
        self._allow_running_ahead()
        of_imports = gang.gaps.take()  # the sessions pass those of imports on to the tests concerned
        while is_ahead or self._has_next():
            case = self.pending[0]
            if not is_ahead and case.style is not Style.COMMAND and (missing := self._send_orders(case)):
                self.ledger.update()
                if end := self.failed_warm_start(case, missing):
                    return end
                self._record(Attempt(case, of_imports.revised(missing)))
                continue
            step, verdict = await self._supervise(case)
            is_ahead = step.ahead is not None
            if is_ahead:
                self._record(self._attempt(case, verdict, step))
                self._follow_ahead(step)
                continue
            if not self.set_aside_if_void(case, verdict):
                if end := self.failed_warm_start(case, verdict):
                    return end
                self._record(self._attempt(case, verdict, step))
                verdict = self._as_it_counts(verdict)
            if (verdict.outcome.is_bad or verdict.gaps) and self.ledger.stragglers():
                return Unfit()  # they may hold the ports and the devices that the next test needs
            after, blames_child = step.aftermath(), any(result.child for result in verdict.ranks[:1])
            # Only the session of a file knows which later tests depend on what has met the gap.
            needs_new_gang = self.standings.is_due(case.id) or (verdict.gaps and case.style is not Style.FILE)
            if needs_new_gang or not reuse.can_run_another(case.style, after, blames_child):
                return None if reuse.can_exit_in_order(case.style, after) else Unfit()
            gang.mark_logs()
            if case.style is Style.REUSED and self.pending:
                gang.new_workdir(self.pending[0].id)
        return None

    async def finish_session(self, is_whole: bool = False) -> None:
        """End the gang's sessions. `is_whole` says that they have heard of all the job's tests."""
        if failure := await session_ends.finish(self.gang, self.unit.label, is_whole=is_whole):
            self.has_failed = True
            self.report(reports.FailedOutside(failure))

    def set_aside_if_void(self, case: Case, verdict: Verdict) -> bool:
        """Report the attempt as void if one of `void_attempts.REASONS` explains it, and say whether one does."""
        held = self._held
        facts = void_attempts.Facts(self.gang.job.family, held.follows_a_kill(verdict.seconds))
        reason, why = void_attempts.find(verdict, facts)
        is_void = reason is not None and self.standings.may_be_set_aside(case.id, reason)
        if reason is not void_attempts.DEVICE_TAKEN:
            held.have_worked()
        elif is_void:  # a marked test's ranks have already waited for the device, in their setup
            is_void = held.may_start_again(waited=verdict.seconds if verdict.phase is Phase.SETUP else 0)
        if reason and is_void:
            self.report(reports.VoidAttempt(replace(verdict, test=case.id), reason, why))
        return is_void

    def failed_warm_start(self, case: Case, verdict: Verdict) -> WarmStartFailed | None:
        """Return the ending if a warm start has not held. The program concerned starts cold from now on."""
        conflicts = self.ledger.children.conflicts
        if not conflicts or case.why_cold:
            return None
        self.gang.job.import_history.mark_cold(self.gang.scratch, conflicts[0].pid, conflicts[0].why)
        return WarmStartFailed(verdict, conflicts[0].why, self.earlier)

    def judge_late_deaths(self) -> None:
        """Fail the tests that have passed, and whose children have died since. A late race fails the last test."""
        ledger = self.ledger
        ledger.update()
        if ledger.has_lost_evidence():
            raise InfrastructureError(lost_evidence(self.gang.job))
        unnoticed = ledger.unnoticed()
        for test, (case, verdict) in self._fine.items():
            dead = [child for child in unnoticed if child.test == test]
            if dead and verdict.outcome is Outcome.PASSED and not case.expect_deaths:
                if (late := judge_late(verdict, dead, ledger, self.gang)) is not verdict:
                    gaps = self.gang.gaps.since(self._began_at.get(test, 0.0))
                    self.report(reports.FailedLater(gaps.revised(late)))
        if ledger.children.races and self._fine:  # as in a session fixture's teardown
            _, verdict = next(reversed(self._fine.values()))
            workers = {worker.pid: RankResult(worker.task.rank, Fate.PASSED) for worker in self.gang.workers}
            if (late := races.revised(verdict, ledger.children, workers)) is not verdict:
                self.report(reports.FailedLater(verdicts.in_phase(Phase.AFTER_TEST, late)))

    def _has_next(self) -> bool:
        """Pass over the tests that may no longer start. The dispatcher gives them their verdicts."""
        while self.pending and not self.standings.may_start(self.pending[0]):
            self.pending.popleft()
        return bool(self.pending)

    def _allow_running_ahead(self) -> None:
        job, worker = self.gang.job, self.gang.workers[0]
        if (
            self.unit.first.style not in (Style.FILE, Style.SCRIPT)
            or job.spec.debug
            or any(case.likeness for case in self.pending)
            or job.suite.file_timeout
            or job.suite.emulate  # a gap must be known to be this test's
            or job.collection.showing.needs_each_tests_output
        ):
            return
        # A skip of a test that has failed needs judging, so only the tests after the last such one may.
        backwards = (case.id for case in reversed(self.pending))
        names = tuple(takewhile(lambda name: not self.standings.awaits_retry(name), backwards))[::-1]
        known = self.collection_of(worker).by_id
        if len(names) > 1 and all(name in known for name in names):
            worker.send(RunAhead(names))

    def _follow_ahead(self, step: Supervision) -> None:
        assert step.ahead
        worker = self.gang.workers[0]
        self.gang.logs[worker].mark(step.ahead.log_size)
        if self.standings.why_stopped:
            worker.send(RunAhead(()))
        elif len(self.pending) > _MANY_TESTS:
            worker.rest(_REST_SECONDS)

    def _send_orders(self, case: Case) -> Verdict | None:
        """Tell every rank to run the test. Return a verdict instead if one of them has not collected it."""
        gang, whole = self.gang, self.gang.job.collection
        following = self.pending[1].id if len(self.pending) > 1 and case.style is not Style.FRESH else ""
        observer, orders = self.unit.observer_of(case), []
        if case.likeness and not observer:
            return verdicts.without_result(case.id, _NOT_PLANNED)
        for worker in gang.workers:
            own = self.collection_of(worker)
            name = local_name(case.id, whole, own)
            if name is None:
                problems = [gang.with_output(worker, problem.result) for problem in own.uncollected]
                message = "was collected at first, but not by the process that was to run it"
                return joint_verdict(case.id, problems or [RankResult(worker.task.rank, Fate.ERROR, message)])
            next_name = (following and local_name(following, whole, own)) or ""
            orders.append(RunTest(name, next_name, observer.recording if observer else None))
        for worker, order in zip(gang.workers, orders):
            worker.send(order)
        return None

    async def _supervise(self, case: Case) -> tuple[Supervision, Verdict]:
        gang, ledger, started = self.gang, self.ledger, time.monotonic()
        self.report(reports.Began(case))
        ledger.test, self._began_at[case.id] = case.id, started
        self._held.show(case.id)
        timeout = min(case.timeout, round(self.standings.time_left(case), 1) or 0.1)
        step = Supervision(gang, timeout, ledger, case.expect_deaths, is_last=case.style is Style.FRESH)
        try:
            await step.run()
        except asyncio.CancelledError:
            verdict = joint_verdict(case.id, step.with_output())
            if verdict.outcome.is_bad:
                seconds, is_blameless = time.monotonic() - started, verdict.ranks[0].fate is Fate.STOPPED
                verdict = replace(verdict, seconds=seconds, infrastructure=is_blameless)
                self.report(reports.Interrupted(gang.with_place(verdict)))
            raise
        seconds = step.ahead.seconds if step.ahead else round(time.monotonic() - started, 3)
        self.report(reports.TimeSpent(case.file, seconds))
        if step.ahead:  # so it had no children, and whatever the ledger shows by now is a later test's
            self.ledger = Ledger(gang)
        verdict = replace(judge(case, step, None if step.ahead else ledger, gang), seconds=seconds)
        if verdict.outcome is Outcome.PASSED and gang.job.collection.showing.has_output_of_passes:
            verdict = replace(verdict, ranks=tuple(result for result in step.with_output() if result.output))
        if timeout < case.timeout and any(result.fate is Fate.TIMED_OUT for result in verdict.ranks):
            hint = f"That was what was left of its file's limit, {gang.job.suite.file_timeout:g} s."
            verdict = replace(verdict, hints=(*verdict.hints, hint))
        if observer := self.unit.observer_of(case):
            verdict = await observer.review(verdict, step.results(), gang.scratch)
        return step, verdict

    def _attempt(self, case: Case, verdict: Verdict, step: Supervision) -> Attempt:
        if verdict.outcome.is_bad and case.style in (Style.REUSED, Style.TORCHRUN):
            verdict = verdicts.on_reused_ranks(verdict, tuple(self._fine))
        discarded = filter(step.gaps.follow, step.discarded)
        return Attempt(
            case,
            verdict,
            has_run=True,
            can_be_retried=not step.ahead,  # or else its process is in the next test
            plugin_retries=step.reruns() if verdict.outcome.is_bad else 0,
            discarded=tuple(joint_verdict(case.id, [result]) for result in discarded),
            stop="" if verdict.gaps else step.stop,
        )

    def _record(self, attempt: Attempt) -> None:
        """Report the first pending test's result. It stays first if the scoreboard wants another attempt."""
        self.report(attempt)
        verdict = self._as_it_counts(attempt.verdict)
        self.has_failed |= verdict.outcome.is_bad or bool(verdict.gaps)
        if not verdict.outcome.is_bad:
            self._fine[attempt.case.id] = attempt.case, verdict
        if not self.standings.is_due(attempt.case.id):
            self.pending.popleft()

    def _as_it_counts(self, verdict: Verdict) -> Verdict:
        """An override may have excused a failure, and an earlier failure may stand against a skip."""
        counted = self.standings.verdict_of(verdict.test)
        return counted if counted and counted.outcome is not verdict.outcome else verdict
