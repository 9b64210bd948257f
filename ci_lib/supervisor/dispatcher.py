"""The one owner of a running job's state: its queue, its leases and its scoreboard.

It starts gangs as room allows. They report to it, and it alone writes to the scoreboard.
"""

from __future__ import annotations

import asyncio
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from ci_lib.model.batches import Batch, Estimates
from ci_lib.model.handover import Settled
from ci_lib.model.options import AUTO
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Verdict
from ci_lib.supervisor.device_pool import POLL_SECONDS, DevicePool, HeldDevices
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.rules import failures_first, scheduling, units
from ci_lib.supervisor.rules.reports import Adopted, Attempt, GangEnd, Progress, Report, Standings
from ci_lib.supervisor.rules.scheduling import Capacity, Queued
from ci_lib.supervisor.rules.scoreboard import Scoreboard
from ci_lib.supervisor.rules.units import Unit

if TYPE_CHECKING:
    from ci_lib.selection.selector import Selector

_MUCH_QUICKER = 0.8


class Launcher(Protocol):
    """All that the dispatcher knows of processes."""

    async def run_gang(
        self, job: Job, unit: Unit, held: HeldDevices, standings: Standings, report: Report
    ) -> tuple[GangEnd, str]:
        """Run the unit on one gang, and leave no process. Return its ending and its scratch folder.

        The ending is also reported, as soon as it is known, since the clean-up may fail or be cut short.
        """

    async def release(self, file: str) -> None:
        """Let go of what was kept for the tests of this file."""


@dataclass
class _Run:
    """A batch that has begun. It may take several gangs, and goes back to the queue if it loses its devices."""

    batch: Batch
    unit: Unit | None  # what is left of it
    seconds: float = 0.0
    gangs: list[str] = field(default_factory=list)  # their scratch folders
    given: list[Verdict] = field(default_factory=list)  # on every attempt, in brief
    neighbours: set[str] = field(default_factory=set)  # the files that have run beside it


class Dispatcher:
    def __init__(
        self,
        job: Job,
        board: Scoreboard,
        launcher: Launcher,
        pool: DevicePool,
        cores: int,
        clock: Callable[[], float],
        selector: Selector | None = None,
    ) -> None:
        self._job, self._board, self._launcher, self._pool = job, board, launcher, pool
        self._cores, self._clock, self._selector = cores, clock, selector
        self._jobs = 1 if job.spec.debug else job.suite.jobs
        self._queue: list[Queued] = []
        self._unchanged: list[Queued] = []  # so far: a running batch may yet rewrite their inputs
        self._running: dict[asyncio.Task[None], tuple[Queued, float]] = {}  # with the time of its start
        self._runs: dict[str, _Run] = {}  # by each batch's first test
        self._batches_left: Counter[str] = Counter()  # by file
        self._took: list[tuple[Batch, float]] = []

    @property
    def seconds_lost_to_order(self) -> float:
        """Return what `--jobs auto` would have saved, if that is a good part of the time."""
        if self._jobs is not None or all(batch[0].style.is_marked for batch, _ in self._took):
            return 0.0
        taken, possible = (
            scheduling.duration([self._entry(*run, capacity) for run in self._took], capacity)
            for capacity in (self._capacity(), replace(self._capacity(), jobs=AUTO))
        )
        return taken - possible if possible < _MUCH_QUICKER * taken else 0.0

    async def run(self, batches: Sequence[Batch]) -> None:
        try:
            while True:
                self._board.begin_round()
                await self._run_round(batches)
                if not self._board.end_round():
                    break
        finally:
            self._board.end_rounds()

    async def _run_round(self, batches: Sequence[Batch]) -> None:
        estimates, capacity = Estimates(self._job.spec.durations), self._capacity()
        entries = [self._entry(batch, estimates.of(case.id for case in batch), capacity) for batch in batches]
        self._queue = failures_first.in_order(entries, capacity, self._job.spec.watch)
        self._batches_left = Counter(batch[0].file for batch in batches)
        try:
            while self._queue or self._running:
                await self._start_or_wait()
                if not self._running:
                    self._queue[:0], self._unchanged = self._unchanged, []
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            self._pool.chips.leave_queue()

    async def _start_or_wait(self) -> None:
        """Start the next batch if there is room for it, or else wait until something may have changed."""
        queue, pool = self._queue, self._pool
        index = scheduling.choose(queue, list(self._running.values()), self._capacity(), self._clock())
        entry = queue[index or 0] if queue else None
        if entry and self._is_unchanged(entry.batch):
            self._leave_out(queue.pop(index or 0))
        elif entry and index is not None and (held := pool.try_take(entry.devices, entry.batch[0].id)):
            self._start(queue.pop(index), held)
        elif entry and not self._running:
            await pool.wait(entry.devices)
        elif index is None:
            pool.chips.leave_queue()
            await self._wait_for_a_batch(pool.seconds_to_probe if queue else math.inf)
        else:
            await self._wait_for_a_batch(POLL_SECONDS)  # another run may free the devices before ours does

    async def _wait_for_a_batch(self, patience: float) -> None:
        timeout = None if patience == math.inf else max(patience, POLL_SECONDS)
        done, _ = await asyncio.wait(self._running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            del self._running[task]
            task.result()
        if self._queue and self._pool.seconds_to_probe <= 0:
            await self._pool.probe()

    def _is_unchanged(self, batch: Batch) -> bool:
        return (
            self._selector is not None
            and batch[0].id not in self._runs
            and not self._selector.must_run(batch)
        )

    def _leave_out(self, entry: Queued) -> None:
        """Leave a batch out only in its turn, when all that came before it has ended."""
        assert self._selector
        if self._running:
            self._unchanged.append(entry)
        else:
            self._selector.leave_out(entry.batch)

    def _start(self, entry: Queued, held: HeldDevices) -> None:
        batch = entry.batch
        if batch[0].id not in self._runs:
            self._board.expect(batch)
            self._runs[batch[0].id] = _Run(batch, units.first_unit(batch, entry.may_overlap))
        run = self._runs[batch[0].id]
        for other, _ in self._running.values():
            if beside := self._runs.get(other.batch[0].id):
                beside.neighbours.add(_file_of(batch))
                run.neighbours.add(_file_of(beside.batch))
        self._running[asyncio.ensure_future(self._run_batch(entry, run, held))] = entry, self._clock()

    async def _run_batch(self, entry: Queued, run: _Run, held: HeldDevices) -> None:
        while run.unit:
            if not await held.until_free():
                self._queue.insert(0, entry)
                return
            self._drop_what_may_not_start(run)  # the job may have been stopped meanwhile
            if run.unit:
                await self._run_gang(run, run.unit, held)
                self._drop_what_may_not_start(run)
        # Not after an exception: the gang may be alive then, and its chips go when the supervisor has ended it.
        held.release()
        await self._finish(run)

    async def _run_gang(self, run: _Run, unit: Unit, held: HeldDevices) -> None:
        started, report = self._clock(), functools.partial(self._record, run)
        end, scratch = await self._launcher.run_gang(self._job, unit, held, self._board, report)
        run.seconds += self._clock() - started
        run.gangs.append(scratch)
        assert run.unit  # which may have adopted tests by now
        run.unit = units.next_unit(run.unit, end, self._board)

    def _record(self, run: _Run, report: Progress | GangEnd) -> None:
        assert run.unit
        if isinstance(report, Adopted):
            run.unit = replace(run.unit, cases=(*run.unit.cases, *report.cases))
        elif isinstance(report, Attempt) and report.verdict.outcome.is_bad:
            if run.neighbours and run.unit.may_overlap and self._job.suite.jobs is not None:
                report = replace(report, verdict=verdicts.beside(report.verdict, sorted(run.neighbours)))
        run.given += self._board.record(report)

    def _drop_what_may_not_start(self, run: _Run) -> None:
        if run.unit:
            run.given += self._board.mark_not_run(run.unit.everything)
            run.unit = units.still_due(run.unit, self._board)

    async def _finish(self, run: _Run) -> None:
        first = run.batch[0]
        del self._runs[first.id]
        self._took.append((run.batch, run.seconds))
        if self._selector:
            self._selector.observe(
                run.batch, run.gangs, run.given, run.seconds, bool(self._board.why_stopped)
            )
        self._batches_left[first.file] -= 1
        if first.file and not self._batches_left[first.file]:
            if self._job.spec.says_when_settled:
                self._job.emit(Settled(first.file))
            await self._launcher.release(first.file)

    def _capacity(self) -> Capacity:
        installed, chips = len(self._job.machine.devices), self._pool.chips
        return Capacity(self._cores, self._jobs, installed, len(chips.usable), chips.widest)

    def _entry(self, batch: Batch, seconds: float, capacity: Capacity) -> Queued:
        job = self._job
        starts_ranks = batch[0].file in job.collection.effects.starts_processes
        return scheduling.queued(batch, seconds, capacity, job.suite.threads or 1, starts_ranks)


def _file_of(batch: Batch) -> str:
    return batch[0].id.partition("::")[0]
