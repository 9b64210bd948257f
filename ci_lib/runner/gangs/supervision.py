"""Waits for every worker of a gang to get through one step: a collection, a test or a command."""

from __future__ import annotations

import asyncio
import math
import sys
import time
from collections.abc import Iterable
from dataclasses import replace

from ci_lib.linux import processes
from ci_lib.model.events import Note
from ci_lib.model.ipc.protocol import (
    Collecting,
    Collection,
    Exited,
    Failing,
    Finished,
    Leave,
    Message,
    Ready,
    RestartClock,
)
from ci_lib.model.results import stacks
from ci_lib.model.results.children import Child
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.model.text import ending
from ci_lib.runner.gangs.child_ledger import Ledger
from ci_lib.runner.gangs.gang import Gang
from ci_lib.runner.gangs.workers import Worker

START_SECONDS = 300.0  # to import torch, perhaps from a cold network disk
_MIN_IMPORT_SECONDS = 20.0
_PEER_SECONDS = 1.0  # what the others get once a rank has failed
_TICK_SECONDS = 0.5
_MAX_DESCENDANTS_SHOWN = 16


class Supervision:
    """After `run`, `results` has every worker's fate, and those of the descendants that were stopped."""

    def __init__(
        self,
        gang: Gang,
        timeout: float,
        ledger: Ledger | None = None,
        is_last: bool = False,
        by_exit_code: bool = False,
    ) -> None:
        """`is_last`: the gang ends with this step, so a rank that has passed has no more use for its peers."""
        self._by_exit_code, self._limit = by_exit_code, timeout
        self._gang, self._timeout, self._ledger, self._is_last = gang, timeout, ledger, is_last
        self._debug = gang.job.spec.debug
        self._results: dict[Worker, RankResult] = {}
        self._done: set[Worker] = set()
        self._descendants: list[RankResult] = []
        self._deadline = time.monotonic() + timeout
        self._failed_at = math.inf
        self._cpu_ticks = sys.maxsize  # of the unfinished ranks, at the last look
        self._active_at = self._outside_at = math.inf  # when they were last seen busy; outside a collective
        self.left: set[int] = set()
        self.waited_on: list[Child] = []
        self.properties: dict[str, str] = {}
        self.operations: set[int] = set()  # the ranks' counts
        self.warnings: tuple[str, ...] = ()
        self.stop = ""  # why pytest would run no further test
        self.ahead: Finished | None = None  # if the worker has gone on to the next test

    @classmethod
    def collection(cls, gang: Gang) -> Supervision:
        """The suite's timeout is for each file, and starts once torch has been imported."""
        step = cls(gang, max(gang.job.suite.timeout, _MIN_IMPORT_SECONDS))
        step._deadline += START_SECONDS
        return step

    @property
    def is_complete(self) -> bool:
        """Whether every worker got through, well or badly, and can take another step."""
        return len(self._done) == len(self._gang.workers) and not any(w.exit for w in self._gang.workers)

    def results(self) -> list[RankResult]:
        return [*(self._results[worker] for worker in self._gang.workers), *self._descendants]

    def with_output(self) -> list[RankResult]:
        gang = self._gang
        return [
            *(gang.with_output(worker, self._results[worker]) for worker in gang.workers),
            *self._descendants,
        ]

    async def run(self) -> None:
        try:
            await self._wait()
        except asyncio.CancelledError:
            await self._stop(Fate.STOPPED, "interrupted")
            raise
        finally:
            self._show_output()

    async def _wait(self) -> None:
        tick = time.monotonic() + _TICK_SECONDS
        while len(self._done) < len(self._gang.workers):
            stop_at = self._stop_at()
            letter = await self._gang.inbox.get(min(tick, stop_at))
            now = time.monotonic()
            if letter:
                self._read(*letter)
            elif now >= stop_at and now >= self._deadline:
                return await self._stop(Fate.TIMED_OUT, f"timed out after {self._limit:g} s")
            elif now >= stop_at:
                return await self._stop(Fate.STOPPED, "stopped by the runner")
            else:
                tick = now + _TICK_SECONDS
                self._show_output()
                if await self._is_waiting_in_vain():
                    return await self._stop(Fate.STOPPED, "still waiting for a dead process")
                if await self._is_stranded():
                    return await self._stop(Fate.TIMED_OUT, "waited for a rank that had finished")
        return None

    def _stop_at(self) -> float:
        workers = self._gang.workers
        if self._debug:
            self._deadline = math.inf
            if any(w.task.has_terminal and w not in self._done for w in workers):
                return math.inf
        if len(workers) == 1:
            return self._deadline
        # With every rank in its teardown, nobody is waiting for a failed one.
        grace = self._gang.job.suite.grace if len(self._results) == len(workers) else _PEER_SECONDS
        return min(self._deadline, self._failed_at + grace)

    def _read(self, worker: Worker, message: Message) -> None:
        now, rank = time.monotonic(), worker.task.rank
        if isinstance(message, Collecting):
            self._deadline = now + self._timeout
        elif isinstance(message, RestartClock):
            self._limit = message.seconds or self._timeout
            self._deadline = now + self._limit
        elif isinstance(message, (Collection, Ready)):
            self._results.setdefault(worker, RankResult(rank, Fate.PASSED))
            self._done.add(worker)
        elif isinstance(message, Failing):
            self._record(worker, message.result)
        elif isinstance(message, Finished):
            self._record(worker, message.result)
            self._done.add(worker)
            self.properties = {**message.properties, **self.properties}
            self.operations.add(message.operations)
            self.warnings = tuple(dict.fromkeys((*self.warnings, *message.warnings)))
            self.stop = self.stop or message.stop
            self.ahead = message if message.is_ahead else None
        elif isinstance(message, Exited) and rank not in self.left:
            self._record(worker, self._ending(worker, message))
            self._done.add(worker)

    def _record(self, worker: Worker, result: RankResult) -> None:
        earlier = self._results.get(worker)
        if result.fate not in (Fate.PASSED, Fate.SKIPPED):
            self._failed_at = min(self._failed_at, time.monotonic())
            if earlier and earlier.fate in (Fate.FAILED, Fate.ERROR):
                result = replace(result, at=earlier.at)
                if result.fate is Fate.DIED:  # its own account comes first
                    message = f"{earlier.message}; then {result.message}"
                    result = replace(result, message=message, detail=f"{earlier.detail}\n\n{result.detail}")
        self._results[worker] = result

    def _ending(self, worker: Worker, exit: Exited) -> RankResult:
        task = worker.task
        if (self._by_exit_code or task.reports_by_exit_code) and exit.code >= 0:
            fate = Fate.FAILED if exit.code else Fate.PASSED
            return RankResult(task.rank, fate, ending(exit.code) if exit.code else "", at=exit.at)
        stack = self._gang.stack_of(worker.pid)
        early = " before it finished" if exit.code >= 0 else ""
        return RankResult(
            task.rank, Fate.DIED, ending(exit.code) + early + stacks.place(stack), stack, at=exit.at
        )

    async def _is_stranded(self) -> bool:
        """Whether some ranks have finished, and all the others have long sat idle in a collective."""
        if not self._done or self._debug or self._failed_at != math.inf:
            return False
        pids = [worker.pid for worker in self._gang.workers if worker not in self._done]
        now, earlier, grace = time.monotonic(), self._cpu_ticks, self._gang.job.suite.grace
        self._cpu_ticks = sum(process.cpu_ticks for process in map(processes.look_up, pids) if process)
        if 0 <= self._cpu_ticks - earlier <= len(pids):
            # Only when they are idle, since reading the stack of a running thread can crash it.
            await self._gang.ask_for_stacks(pids, patience=0.3)
            if not all(stacks.in_collective(self._gang.stack_of(pid)) for pid in pids):
                self._outside_at = now
        else:
            self._active_at = self._outside_at = now
        idle, in_collective = now - self._active_at, now - self._outside_at

        # Once a finished rank has closed its connections, a peer that waits for it fails at once.
        # That costs a fresh gang nothing. Any other gang ends with it, so there only a skipper leaves early.
        if self._is_last and idle > _PEER_SECONDS / 2:
            self._let_go(self._done)
        elif in_collective > _PEER_SECONDS or idle > grace:
            self._let_go(worker for worker in self._done if self._results[worker].fate is Fate.SKIPPED)
        if in_collective > grace + _PEER_SECONDS:
            self.left.update(worker.task.rank or 0 for worker in self._done)
            return True
        return False

    def _let_go(self, workers: Iterable[Worker]) -> None:
        for worker in workers:
            if worker.task.rank is not None and worker.task.rank not in self.left:
                worker.send(Leave())
                self.left.add(worker.task.rank)

    async def _is_waiting_in_vain(self) -> bool:
        if self._ledger is None or self._debug:
            return False
        self._ledger.update()
        self.waited_on = await self._ledger.waited_on_in_vain(self._gang.job.suite.grace)
        return bool(self.waited_on)

    async def _stop(self, fate: Fate, why: str) -> None:
        """Records where everyone is. The sweep that follows is what ends them."""
        gang, now = self._gang, time.monotonic()
        unfinished = [worker for worker in gang.workers if worker not in self._done]
        below = [p for worker in unfinished if worker.pid for p in processes.descendants(worker.pid)]
        below = [process for process in below if not processes.is_helper(process)][:_MAX_DESCENDANTS_SHOWN]
        pids = [*(worker.pid for worker in unfinished), *(process.pid for process in below)]
        await gang.ask_for_stacks(pids, patience=3.0 if fate is Fate.TIMED_OUT else 0.3)
        for worker in unfinished:
            stack = gang.stack_of(worker.pid)
            result = RankResult(worker.task.rank, fate, why + stacks.place(stack), stack, at=now)
            if (
                fate is Fate.TIMED_OUT
                and worker not in self._results
                and (raised := await gang.in_flight(worker))
            ):
                message, _, detail = raised.partition("\n")
                self._results[worker] = RankResult(
                    worker.task.rank, Fate.FAILED, message, detail, at=now - 1e-3
                )
            if worker not in self._results:
                self._results[worker] = result
            elif fate is Fate.TIMED_OUT:  # it raised, and then hung in its teardown or in a `finally`
                earlier = self._results[worker]
                message = f"{earlier.message}; then {result.message}"
                self._results[worker] = replace(
                    result, message=message, detail=f"{earlier.detail}\n\n{stack}", at=earlier.at
                )
        for process in below:
            child = self._ledger.children.by_pid.get(process.pid) if self._ledger else None
            name = f"{child.born.name if child and child.born else process.name} (pid {process.pid})"
            stack = gang.stack_of(process.pid)
            message = "stopped by the runner" + stacks.place(stack)
            self._descendants.append(RankResult(None, Fate.STOPPED, message, stack, child=name, at=now))

    def _show_output(self) -> None:
        if self._debug:
            for worker, log in self._gang.logs.items():
                for line in log.new_lines():
                    self._gang.job.emit(Note(f"[rank {worker.task.rank or 0}] {line}"))
