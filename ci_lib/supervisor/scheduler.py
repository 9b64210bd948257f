"""Starts batches as room and leases allow. This one loop decides; the gangs only report to it."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ci_lib.model.nodes import per_node
from ci_lib.model.options import AUTO
from ci_lib.model.scheduling.batches import Batch, Estimates, Style
from ci_lib.supervisor import environment
from ci_lib.supervisor.batch_run import BatchRun
from ci_lib.supervisor.context import JobContext
from ci_lib.supervisor.device_pool import POLL_SECONDS, DevicePool, HeldDevices
from ci_lib.supervisor.forking.first_session import FirstSession
from ci_lib.supervisor.forking.keepers import Keepers
from ci_lib.supervisor.gangs.gang import Lease
from ci_lib.supervisor.rules import scheduling
from ci_lib.supervisor.rules.scheduling import Capacity, Queued
from ci_lib.supervisor.script_run import ScriptRun

if TYPE_CHECKING:
    from ci_lib.selection.selector import Selector

_MUCH_QUICKER = 0.8


class Scheduler:
    def __init__(self, job: JobContext, pool: DevicePool, selector: Selector | None = None) -> None:
        self._selector = selector
        # Of batches that were put off, by their first test.
        self._earlier_parts: dict[str, tuple[Batch, list[BatchRun]]] = {}
        self._job, self._pool, self._chips = job, pool, pool.chips
        self._keepers: Keepers
        self._first_session: FirstSession | None = None
        self._jobs = 1 if job.spec.debug else job.suite.jobs
        self._cores = environment.usable_cores()
        self._running: dict[asyncio.Task[None], tuple[Queued, float]] = {}
        self._batches_left: Counter[str] = Counter()
        self._neighbours: list[tuple[str, set[str]]] = []  # of each running batch, with its own file
        self._took: list[tuple[Batch, float]] = []
        self._unchanged: list[Queued] = []  # so far: a running batch may yet rewrite their inputs

    @property
    def seconds_lost_to_order(self) -> float:
        """What `--jobs auto` would have saved, if that is a good part of the time."""
        if self._jobs is not None or all(batch[0].style.is_marked for batch, _ in self._took):
            return 0.0
        taken, possible = (
            scheduling.duration([self._entry(*run, capacity) for run in self._took], capacity)
            for capacity in (self._capacity(), replace(self._capacity(), jobs=AUTO))
        )
        return taken - possible if possible < _MUCH_QUICKER * taken else 0.0

    @contextlib.asynccontextmanager
    async def lease(self, count: int, purpose: str) -> AsyncIterator[tuple[Lease, HeldDevices]]:
        """For a one-off gang, while no batch is running."""
        while (held := await self._pool.attempt(count, purpose)) is None:
            pass
        with self._job.ports.lease(count) as ports:
            yield Lease(held.devices, ports, held.pauses), held
        held.release()

    @contextlib.contextmanager
    def view(self) -> Iterator[Lease]:
        """Devices to count but not to use. Collection must see as many as the tests will, without waiting."""
        usable = self._chips.usable
        wanted = per_node(self._job.suite.ranks or 0, self._job.suite.nodes) or self._chips.widest or 1
        devices = (usable if len(usable) >= wanted else self._job.machine.devices)[:wanted]
        with self._job.ports.lease(1) as ports:
            yield Lease(devices, ports)

    async def run(
        self, batches: Sequence[Batch], keepers: Keepers, first_session: FirstSession | None
    ) -> None:
        self._keepers, self._first_session = keepers, first_session
        estimates = Estimates(self._job.spec.durations)
        queue = [
            self._entry(batch, estimates.of(case.id for case in batch), self._capacity()) for batch in batches
        ]
        self._batches_left = Counter(batch[0].file for batch in batches)
        queue = scheduling.in_order(queue, self._capacity())
        try:
            while queue or self._running:
                await self._turn(queue)
                if not self._running:
                    queue[:0], self._unchanged = self._unchanged, []
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            self._chips.leave_queue()

    async def _turn(self, queue: list[Queued]) -> None:
        index, patience = self._choose(queue), self._pool.seconds_to_probe if queue else math.inf
        entry = queue[index or 0] if queue else None
        if entry and self._passes_over(entry):
            del queue[index or 0]
            return
        if entry and index is not None and (held := self._pool.try_take(entry.devices, entry.batch[0].id)):
            del queue[index]
            self._running[asyncio.ensure_future(self._run(entry, held, queue))] = entry, time.monotonic()
            return
        if entry and not self._running:
            await self._pool.wait(entry.devices)
            return
        if index is None:
            self._chips.leave_queue()
        else:
            patience = POLL_SECONDS  # another run may free them before ours does
        timeout = None if patience == math.inf else max(patience, POLL_SECONDS)
        done, _ = await asyncio.wait(self._running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            del self._running[task]
            task.result()
        if queue and self._pool.seconds_to_probe <= 0:
            await self._pool.probe()

    def _passes_over(self, entry: Queued) -> bool:
        """A batch is left out only in its turn, when all that came before it has ended."""
        selector, batch = self._selector, entry.batch
        if not selector or batch[0].id in self._earlier_parts or selector.must_run(batch):
            return False
        if self._running:
            self._unchanged.append(entry)
        else:
            selector.leave_out(batch)
        return True

    def _choose(self, queue: Sequence[Queued]) -> int | None:
        return scheduling.choose(queue, list(self._running.values()), self._capacity(), time.monotonic())

    async def _run(self, entry: Queued, held: HeldDevices, queue: list[Queued]) -> None:
        job, first = self._job, entry.batch[0]
        if not await held.until_free():
            queue.insert(0, entry)
            return
        session = await self._first_session.claim(held.devices) if self._first_session else None
        with job.ports.lease(first.processes) as ports, self._company(entry) as neighbours:
            kind = ScriptRun if first.style is Style.SCRIPT else BatchRun
            lease = session.gang.lease if session else Lease(held.devices, ports, held.pauses)
            batch_run = kind(job, self._keepers, lease, held, entry.batch, neighbours)
            started = time.monotonic()
            put_off = await batch_run.run(session)
        whole, runs = self._earlier_parts.pop(first.id, (entry.batch, []))
        runs.append(batch_run)
        self._took.append((entry.batch, time.monotonic() - started))
        if put_off:
            self._earlier_parts[put_off[0].id] = whole, runs
            queue.insert(0, replace(entry, batch=put_off))
            self._batches_left[first.file] += 1
        # Not after an exception: the gang may be alive then, and its chips go when the supervisor has ended it.
        held.release()
        if self._selector and not put_off:
            gangs, given = (
                [gang for run in runs for gang in run.gangs],
                [one for run in runs for one in run.given],
            )
            self._selector.observe(whole, gangs, given, time.monotonic() - started, bool(job.why_stopped))
        self._batches_left[first.file] -= 1
        if first.file and not self._batches_left[first.file]:
            await self._keepers.retire_idle(first.file)

    @contextlib.contextmanager
    def _company(self, entry: Queued) -> Iterator[set[str] | None]:
        """Gives the files whose tests have run beside this batch so far, or None if there can be none."""
        own = entry.batch[0].id.partition("::")[0], {file for file, _ in self._neighbours}
        for _, theirs in self._neighbours:
            theirs.add(own[0])
        self._neighbours.append(own)
        try:
            yield own[1] if entry.may_overlap else None
        finally:
            self._neighbours = [other for other in self._neighbours if other is not own]

    def _capacity(self) -> Capacity:
        installed, chips = len(self._job.machine.devices), self._chips
        return Capacity(self._cores, self._jobs, installed, len(chips.usable), chips.widest)

    def _entry(self, batch: Batch, seconds: float, capacity: Capacity) -> Queued:
        job = self._job
        starts_ranks = batch[0].file in job.collection.effects.starts_processes
        return scheduling.queued(batch, seconds, capacity, job.suite.threads or 1, starts_ranks)
