"""Waits for every worker of a gang to get through a collection, a test or a command.

This file observes and acts. `supervisor.rules.supervision` has the rules.
"""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace

from ci_lib.children.reader import Ledger
from ci_lib.children.rules.deaths import Children
from ci_lib.children.watch import ChildWatch
from ci_lib.collectives.watch import CollectiveWatch
from ci_lib.emulator.gaps.rules import Gaps
from ci_lib.emulator.gaps.watch import GapWatch
from ci_lib.judging import stacks
from ci_lib.judging.joint_verdict import STOPPED, lost_its_peer
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.events import Printed
from ci_lib.model.ipc.protocol import (
    Collecting,
    Collection,
    Discarded,
    Exited,
    Failing,
    Finished,
    Leave,
    Message,
    Raising,
    Ready,
    RestartClock,
    TraceChunk,
)
from ci_lib.model.nodes import NodeError, pid_text
from ci_lib.model.results.memory import PeakMemory
from ci_lib.model.results.records import Fate, RankResult, Verdict
from ci_lib.model.timers import TICK_SECONDS
from ci_lib.supervisor.gangs.gang import Gang
from ci_lib.supervisor.gangs.workers import Worker
from ci_lib.supervisor.rules import supervision as rules
from ci_lib.supervisor.rules.reuse import Aftermath
from ci_lib.supervisor.rules.supervision import (
    Debugged,
    NewLimit,
    Observation,
    ProcessEnded,
    Raised,
    Release,
    Reported,
    Sample,
    Silence,
    Stop,
)
from ci_lib.training.files import add_chunk
from ci_lib.watching import Snapshot, Watcher

START_SECONDS = 300.0  # to import torch, perhaps from a cold network disk
_MIN_IMPORT_SECONDS = 20.0
_TICKS_PER_PING = 10
_MAX_DESCENDANTS_SHOWN = 16


class Supervision:
    """After `run`, `results` has every worker's fate, and those of the descendants that were stopped."""

    def __init__(
        self,
        gang: Gang,
        timeout: float,
        ledger: Ledger | None = None,
        expect_deaths: bool = False,
        is_last: bool = False,
        by_exit_code: bool = False,
    ) -> None:
        self._gang, self._by_exit_code = gang, by_exit_code
        self._known_children = ledger.children if ledger else Children()
        self._collectives = CollectiveWatch(gang, gang.call_logs, self._known_children, gang.job.emit)
        self._watchers: list[Watcher] = [self._collectives]
        self.children: ChildWatch | None = None
        if ledger:  # first, since a child's death explains what its peers then do
            self.children = ChildWatch(gang, ledger, self._collectives, gang.job.suite.grace, expect_deaths)
            self._watchers.insert(0, self.children)
        if ledger and gang.job.suite.emulate:
            self._watchers.append(GapWatch(gang, gang.job.suite.grace))
        self._has_collective_fault = False
        self._debug = gang.job.spec.debug
        debugged_rank = self._debug.rank if self._debug and not self._debug.is_for_any_rank else None
        self._ledger = ledger
        limits = rules.Limits(len(gang.workers), timeout, gang.job.suite.grace, is_last, debugged_rank)
        self._state = rules.begin(limits, time.monotonic())
        self._stopped: dict[int, RankResult] = {}
        self._descendants: dict[int, RankResult] = {}  # by pid
        self._operations: set[int] = set()  # the ranks' counts
        self.discarded: list[RankResult] = []  # by a plugin that has run the test again
        self.discarded_at = 0.0
        self.gaps = Gaps()  # that a test or a script has met on emulated chips
        self._reruns: dict[int | None, int] = {}  # that a plugin wants, by rank
        self.properties: dict[int, dict[str, str]] = {}  # by rank
        self.suite_properties: tuple[tuple[str, ...], ...] = ()
        self.warnings: tuple[str, ...] = ()
        self.memory: list[PeakMemory] = []
        self.stop = ""  # why pytest would run no further test
        self.ahead: Finished | None = None  # if the worker has gone on to the next test

    @classmethod
    def collection(cls, gang: Gang) -> Supervision:
        """The suite's timeout is for each file, and starts once torch has been imported."""
        step = cls(gang, max(gang.job.suite.timeout, _MIN_IMPORT_SECONDS))
        step._state = replace(step._state, deadline=step._state.deadline + START_SECONDS)
        return step

    @property
    def is_complete(self) -> bool:
        """Say whether every worker got through, well or badly, and can take another step."""
        return not self._state.unfinished and not any(worker.exit for worker in self._gang.workers)

    @property
    def left(self) -> frozenset[int]:
        return self._state.left

    def reruns(self) -> int:
        """Return the reruns that a plugin wants for the whole gang.

        It may rerun only some errors, and one rank's must not excuse another's.
        """
        failed = [result for result in self.results() if result.fate in (Fate.FAILED, Fate.ERROR, Fate.DIED)]
        causes = [result for result in failed if not lost_its_peer(result) and result.xfail is None] or failed
        return min((self._reruns.get(result.rank, 0) for result in causes), default=0)

    def aftermath(self) -> Aftermath:
        is_in_step = len(self._operations) <= 1 and not self._has_collective_fault
        return Aftermath(self.results(), self.is_complete, bool(self.left), is_in_step)

    def results(self) -> list[RankResult]:
        known = {**self._state.results, **self._stopped}
        return [*(known[rank] for rank in range(len(self._gang.workers))), *self._descendants.values()]

    def with_output(self) -> list[RankResult]:
        return [*map(self._gang.with_output, self._gang.workers, self.results()), *self._descendants.values()]

    def by_pid(self) -> dict[int, RankResult]:
        return dict(zip([*(worker.pid for worker in self._gang.workers), *self._descendants], self.results()))

    def with_collectives(self, verdict: Verdict) -> Verdict:
        """Return the verdict as the ranks' records explain it. Call this only once."""
        if not self._stopped:  # or else they were read when the ranks were stopped
            self._update_watchers()
        if not self._gang.call_logs.worlds and not self._descendants:
            return verdict
        revision = self._collectives.revised(verdict, self.by_pid(), self.with_output)
        self._has_collective_fault = revision is not verdict
        return revision

    async def run(self) -> None:
        try:
            if stop := await self._wait():
                await self._stop(stop)
            if self.children and self._gang.job.suite.emulate:
                self.gaps = self._gang.gaps.take()
        except asyncio.CancelledError:
            await self._stop(Stop(Fate.STOPPED, "interrupted"))
            raise
        finally:
            self._show_output(is_last=True)

    async def _wait(self) -> Stop | None:
        tick, ticks = time.monotonic() + TICK_SECONDS, 0
        while self._state.unfinished:
            if letter := await self._gang.inbox.get(min(tick, rules.stop_at(self._state))):
                self._read(*letter)
                continue
            ticks += 1
            if ticks % _TICKS_PER_PING == 0 or time.monotonic() >= self._state.deadline:
                await self._gang.ping()  # a frozen one must not pass for a test that hangs
            await self._gang.refresh()
            if self._gang.inbox:
                continue
            tick = time.monotonic() + TICK_SECONDS
            self._show_output()
            self._update_watchers()
            if self._gang.stops.has_stood_still():
                self._observe(Debugged())
            elif stop := self._observe(Silence()) or await self._ask_watchers() or await self._sample():
                return stop
        return None

    def _observe(self, seen: Observation) -> Stop | None:
        self._state, actions = rules.decide(self._state, seen, time.monotonic())
        for action in actions:
            if not isinstance(action, Release):
                return action
            self._gang.workers[action.rank].send(Leave())
        return None

    def _read(self, worker: Worker, message: Message) -> None:
        rank = worker.task.rank
        if isinstance(message, Collecting):
            self._observe(NewLimit())
        elif isinstance(message, RestartClock):
            self._observe(NewLimit(message.seconds))
        elif isinstance(message, (Collection, Ready)):
            self._observe(Reported(self._state.results.get(rank or 0) or RankResult(rank, Fate.PASSED)))
        elif isinstance(message, Raising):
            self._observe(Raised(rank or 0, message.result, message.may_be_expected))
            self._reruns[rank] = message.reruns
        elif isinstance(message, Discarded):
            self._observe(Raised(rank or 0, None))
            self.discarded.append(message.result)
            self.discarded_at = message.at
        elif isinstance(message, Failing):
            self._observe(Reported(message.result, is_done=False))
        elif isinstance(message, TraceChunk):
            add_chunk(self._gang.scratch, message)
        elif isinstance(message, Finished):
            self._observe(Reported(message.result))
            self.properties[rank or 0] = message.properties
            self.suite_properties += message.suite_properties
            self.memory += filter(None, [message.memory])
            self._operations.add(message.operations)
            self.warnings = tuple(dict.fromkeys((*self.warnings, *message.warnings)))
            self.stop = self.stop or message.stop
            self._reruns[rank] = message.reruns
            self.ahead = message if message.is_ahead else None
        elif isinstance(message, Exited) and message.fork_error:
            raise InfrastructureError(f"ci-lib cannot start a process: {message.fork_error}")
        elif isinstance(message, Exited) and message.lost:
            if self.children is None:  # so no test is running
                raise NodeError(message.lost)
            self._observe(ProcessEnded(RankResult(rank, Fate.DIED, message.lost, at=message.at)))
        elif isinstance(message, Exited):
            by_exit_code = self._by_exit_code or worker.task.reports_by_exit_code
            stack = self._gang.stack_of(worker.pid)
            self._observe(
                ProcessEnded(rules.exit_result(rank, message.code, message.at, stack, by_exit_code))
            )

    async def _sample(self) -> Stop | None:
        if not rules.wants_sample(self._state):
            return None
        gang = self._gang
        pids = [gang.workers[rank].pid for rank in self._state.unfinished]
        sample = Sample(sum(process.cpu_ticks for process in map(gang.look_up, pids) if process))
        if rules.is_idle(self._state, sample.cpu_ticks):  # reading the stack of a running thread can crash it
            watch, deadline = self._collectives, self._state.deadline
            if not await watch.look_at(pids):
                return None
            awaits_timeout = any(watch.times_out_by_design(pid, deadline) for pid in pids)
            sample = Sample(sample.cpu_ticks, all(map(watch.is_waiting, pids)), awaits_timeout)
        return self._observe(sample)

    def _snapshot(self) -> Snapshot:
        workers, state = self._gang.workers, self._state
        results = {workers[rank].pid: result for rank, result in state.results.items()}
        return Snapshot(state.deadline, results, frozenset(workers[rank].pid for rank in state.done))

    def _update_watchers(self) -> None:
        snapshot = self._snapshot()
        for watcher in self._watchers:
            watcher.update(snapshot)

    async def _ask_watchers(self) -> Stop | None:
        for watcher in self._watchers if self._state.limits.debugged_rank is None else ():
            if reason := await watcher.reason_to_stop(self._snapshot()):
                return Stop(Fate.STOPPED, reason)
        return None

    async def _stop(self, stop: Stop) -> None:
        """Record where everyone is. The sweep that follows is what ends them."""
        gang, now, is_timeout = self._gang, time.monotonic(), stop.fate is Fate.TIMED_OUT
        unfinished = {rank: gang.workers[rank] for rank in self._state.unfinished}
        below = (await gang.descendants([worker.pid for worker in unfinished.values()]))[
            :_MAX_DESCENDANTS_SHOWN
        ]
        pids = [*(worker.pid for worker in unfinished.values()), *(process.pid for process in below)]
        await gang.ask_for_stacks(pids, patience=3.0 if is_timeout else 0.3)
        watch = self._collectives
        self._update_watchers()
        for rank, worker in unfinished.items():
            stack, earlier = gang.stack_of(worker.pid), self._state.latest_result(rank)
            kept = place = ""
            if (is_timeout or watch.stopped_for) and not earlier and (raised := await gang.in_flight(worker)):
                message, place, detail = raised.split("\n", 2)
                if message:
                    earlier = RankResult(
                        worker.task.rank, Fate.FAILED, message, detail, at=now - 1e-3, place=place
                    )
                else:
                    kept = detail
            is_waiting = watch.is_waiting(worker.pid)
            stopped = rules.stopped_result(worker.task.rank, earlier, stop, stack, now, is_waiting)
            self._stopped[rank] = replace(stopped, first_error=kept, first_place=place) if kept else stopped
        for process in below:
            child = self._known_children.by_pid.get(process.pid)
            name = f"{child.name if child and child.is_watched else process.name} ({pid_text(process.pid)})"
            stack = gang.stack_of(process.pid)
            message = STOPPED + stacks.place(stack)
            is_waiting = watch.is_waiting(process.pid)
            self._descendants[process.pid] = RankResult(
                None, Fate.STOPPED, message, stack, child=name, at=now, is_waiting=is_waiting
            )

    def _show_output(self, is_last: bool = False) -> None:
        job, test = self._gang.job, self._ledger.test if self._ledger else ""
        if self._debug or job.collection.showing.is_live:
            for worker, log in self._gang.logs.items():
                if text := log.new_lines(is_last):
                    job.emit(Printed(test, worker.task.rank, text))
