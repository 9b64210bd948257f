"""Starts batches as room and leases allow. This one loop decides; the gangs only report to it."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace

from ci_lib.devices import leases
from ci_lib.devices.leases import ChipLease, Chips
from ci_lib.model.events import Note
from ci_lib.model.scheduling import packing
from ci_lib.model.scheduling.batches import DEFAULT_RANKS, Batch, Estimates, Style
from ci_lib.model.scheduling.packing import Demand
from ci_lib.runner import environment
from ci_lib.runner.batch_run import BatchRun
from ci_lib.runner.context import JobContext
from ci_lib.runner.forking.first_session import FirstSession
from ci_lib.runner.forking.keepers import Keepers
from ci_lib.runner.gangs.gang import Lease
from ci_lib.runner.script_run import ScriptRun

_STALE_SECONDS = 60.0  # after which a probe is repeated, to see chips that others have taken


@dataclass(frozen=True)
class _Entry:
    batch: Batch
    chips: int
    demand: Demand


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
        self._waiting_since: float | None = None
        self._has_told = False
        self._running: dict[asyncio.Task[None], tuple[_Entry, float]] = {}
        self._batches_left: Counter[str] = Counter()

    @contextlib.asynccontextmanager
    async def lease(self, count: int) -> AsyncIterator[Lease]:
        """For an errand, while no batch is running."""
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
        narrowest = sorted(entry.demand.width for entry in queue)[:2]
        installed = len(self._job.machine.devices) or self._room()
        self._is_side_by_side = self._jobs != 1 and len(narrowest) > 1 and sum(narrowest) <= installed
        if self._jobs != 1 and self._room() > 1:
            queue.sort(key=lambda entry: packing.priority(entry.demand, self._room()))
        try:
            while queue or self._running:
                await self._turn(queue)
        finally:
            for task in self._running:
                task.cancel()
            await asyncio.gather(*self._running, return_exceptions=True)
            if self._chips:
                self._chips.leave_queue()

    async def _turn(self, queue: list[_Entry]) -> None:
        index = self._choose(queue)
        if index is None and not self._running:
            await self._wait_for_chips(queue[0].chips)
            return
        patience = None
        if index is not None:
            if taken := self._try_take(queue[index].chips):
                entry = queue.pop(index)
                self._running[asyncio.ensure_future(self._run(entry, taken, queue))] = entry, time.monotonic()
                return
            if not self._running:
                await self._wait_for_chips(queue[index].chips)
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

    def _choose(self, queue: Sequence[_Entry]) -> int | None:
        room, now = self._room(), time.monotonic()
        if self._jobs and len(self._running) >= self._jobs:
            return None
        if any(entry.batch[0].alone or self._job.folder.is_contested for entry, _ in self._running.values()):
            return None
        # What needs more chips than are usable now waits until the end.
        fitting = ((index, entry) for index, entry in enumerate(queue) if entry.chips <= room)
        nearest = list(itertools.islice(fitting, packing.LOOKAHEAD if self._running else 1))
        demands = [replace(e.demand, width=room) if e.batch[0].alone else e.demand for _, e in nearest]
        running = [
            replace(e.demand, seconds=e.demand.seconds - (now - at)) for e, at in self._running.values()
        ]
        chosen = packing.next_to_start(demands, running, room)
        return None if chosen is None else nearest[chosen][0]

    async def _run(self, entry: _Entry, taken: ChipLease, queue: list[_Entry]) -> None:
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

    def _room(self) -> int:
        return len(self._chips.usable) if self._chips else self._jobs or self._cores

    def _entry(self, batch: Batch, estimates: Estimates) -> _Entry:
        first, count = batch[0], 0
        if self._chips:
            gates = (gate.devices for case in batch for gate in case.gates)
            width = count = first.devices or max(1, self._room(), *gates)
        elif self._jobs:
            width = 1
        else:
            starts_ranks = (
                first.style is Style.SCRIPT or first.file in self._job.collection.effects.starts_processes
            )
            is_one_process = first.style in (Style.FILE, Style.SCRIPT)
            ranks = (
                (first.devices or (DEFAULT_RANKS if starts_ranks else 1))
                if is_one_process
                else first.processes
            )
            width = min(self._cores, ranks * (self._job.suite.threads or 1))
        width = max(width, self._room()) if first.alone else width
        return _Entry(batch, count, Demand(width, estimates.of(case.id for case in batch)))

    def _try_take(self, count: int) -> ChipLease | None:
        taken = self._chips.try_take(count) if self._chips else ChipLease()
        if taken:
            self._waiting_since, self._has_told = None, False
        return taken

    async def _wait_for_chips(self, count: int) -> None:
        assert self._chips
        now, patience = time.monotonic(), self._job.suite.device_wait
        self._waiting_since = self._waiting_since or now
        if now - self._waiting_since > patience:
            self._chips.leave_queue()
            raise self._chips.gave_up(count, patience)
        if not self._has_told and now - self._waiting_since > 1:
            self._has_told = True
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
