"""Starts batches as room and leases allow. This one loop decides; the gangs only report to it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence

from ci_lib.decisions import scheduling
from ci_lib.decisions.scheduling import Capacity, DeviceWait, Queued
from ci_lib.devices import leases
from ci_lib.devices.leases import ChipLease, Chips
from ci_lib.model.events import Note
from ci_lib.model.scheduling.batches import Batch, Estimates, Style
from ci_lib.runner import environment
from ci_lib.runner.batch_run import BatchRun
from ci_lib.runner.context import JobContext
from ci_lib.runner.forking.first_session import FirstSession
from ci_lib.runner.forking.keepers import Keepers
from ci_lib.runner.gangs.gang import Lease
from ci_lib.runner.script_run import ScriptRun

_STALE_SECONDS = 60.0  # after which a probe is repeated, to see chips that others have taken


class Scheduler:
    def __init__(self, job: JobContext) -> None:
        self._job = job
        self._keepers: Keepers
        self._first_session: FirstSession | None = None
        self._is_side_by_side = False
        self._chips = Chips(job.family, job.machine.devices) if job.machine.devices else None
        self._jobs = 1 if job.spec.debug else job.suite.jobs
        self._cores = environment.usable_cores()
        self._probed = time.monotonic()
        self._wait: DeviceWait | None = None
        self._running: dict[asyncio.Task[None], tuple[Queued, float]] = {}
        self._batches_left: Counter[str] = Counter()

    @contextlib.asynccontextmanager
    async def lease(self, count: int) -> AsyncIterator[Lease]:
        """For a one-off gang, while no batch is running."""
        while (taken := self._try_take(count)) is None:
            await self._wait_for_chips(count)
        with self._job.ports.lease(count) as ports:
            yield Lease(taken.devices, ports)
        taken.release()

    @contextlib.contextmanager
    def view(self) -> Iterator[Lease]:
        """Devices to count but not to use. Collection must see as many as the tests will, without waiting."""
        usable = self._chips.usable if self._chips else ()
        wanted = self._job.suite.ranks or len(usable) or 1
        devices = (usable if len(usable) >= wanted else self._job.machine.devices)[:wanted]
        with self._job.ports.lease(1) as ports:
            yield Lease(devices, ports)

    async def run(
        self, batches: Sequence[Batch], keepers: Keepers, first_session: FirstSession | None
    ) -> None:
        self._keepers, self._first_session = keepers, first_session
        estimates = Estimates(self._job.spec.durations)
        queue = [self._entry(batch, estimates) for batch in batches]
        self._batches_left = Counter(batch[0].file for batch in batches)
        self._is_side_by_side = scheduling.may_overlap(queue, self._capacity())
        queue = scheduling.in_order(queue, self._capacity())
        try:
            while queue or self._running:
                await self._turn(queue)
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            if self._chips:
                self._chips.leave_queue()

    async def _turn(self, queue: list[Queued]) -> None:
        index = self._choose(queue)
        if index is None and not self._running:
            await self._wait_for_chips(queue[0].devices)
            return
        patience = None
        if index is not None:
            if taken := self._try_take(queue[index].devices):
                entry = queue.pop(index)
                self._running[asyncio.ensure_future(self._run(entry, taken, queue))] = entry, time.monotonic()
                return
            if not self._running:
                await self._wait_for_chips(queue[index].devices)
                return
            patience = leases.POLL_SECONDS  # another run may free them before ours does
        elif self._chips:
            self._chips.leave_queue()
        done, _ = await asyncio.wait(self._running, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        for task in done:
            del self._running[task]
            task.result()
        if queue and time.monotonic() - self._probed > _STALE_SECONDS:
            await self._probe()

    def _choose(self, queue: Sequence[Queued]) -> int | None:
        if self._running and self._job.folder.is_contested:
            return None
        return scheduling.choose(queue, list(self._running.values()), self._capacity(), time.monotonic())

    async def _run(self, entry: Queued, taken: ChipLease, queue: list[Queued]) -> None:
        job, first = self._job, entry.batch[0]
        session = await self._first_session.claim(taken.devices) if self._first_session else None
        with job.ports.lease(first.processes) as ports:
            kind = ScriptRun if first.style is Style.SCRIPT else BatchRun
            lease = session.gang.lease if session else Lease(taken.devices, ports)
            put_off = await kind(job, self._keepers, lease, entry.batch, self._is_side_by_side).run(session)
        if put_off:
            queue.append(self._entry(put_off, Estimates({})))
            self._batches_left[first.file] += 1
        # Not after an exception: the gang may be alive then, and its chips go when the runner has ended it.
        taken.release()
        self._batches_left[first.file] -= 1
        if first.file and not self._batches_left[first.file]:
            await self._keepers.retire_idle(first.file)

    def _capacity(self) -> Capacity:
        usable = len(self._chips.usable) if self._chips else 0
        return Capacity(self._cores, self._jobs, len(self._job.machine.devices), usable)

    def _entry(self, batch: Batch, estimates: Estimates) -> Queued:
        job, seconds = self._job, estimates.of(case.id for case in batch)
        starts_ranks = batch[0].file in job.collection.effects.starts_processes
        return scheduling.queued(batch, seconds, self._capacity(), job.suite.threads or 1, starts_ranks)

    def _try_take(self, count: int) -> ChipLease | None:
        taken = self._chips.try_take(count) if self._chips else ChipLease()
        if taken:
            self._wait = None
        return taken

    async def _wait_for_chips(self, count: int) -> None:
        assert self._chips
        now, patience = time.monotonic(), self._job.suite.device_wait
        self._wait, step = scheduling.keep_waiting(self._wait, patience, now)
        if step.gives_up:
            self._chips.leave_queue()
            raise self._chips.gave_up(count, patience)
        if step.tells:
            self._job.emit(Note(self._chips.wait_notice(count)))
        if (
            len(self._chips.usable) < len(self._job.machine.devices)
            and now - self._probed > leases.PROBE_SECONDS
        ):
            await self._probe()
        await asyncio.sleep(leases.POLL_SECONDS)

    async def _probe(self) -> None:
        if self._chips:
            leased = self._chips.leased()
            self._chips.update(await asyncio.to_thread(self._job.family.devices), leased)
        self._probed = time.monotonic()
