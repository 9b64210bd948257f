"""The session that collects the whole suite, after it has done so.

If the job is one batch, this session runs it. Otherwise batches are forked from it where that is safe, and
in the end it hears all verdicts, so that pytest's plugins finish with the whole run before them.
"""

from __future__ import annotations

from collections.abc import Sequence

from ci_lib.model.hardware.devices import Device
from ci_lib.model.ipc.protocol import BecomeKeeper
from ci_lib.model.scheduling.batches import Batch, Style
from ci_lib.supervisor.context import JobContext
from ci_lib.supervisor.forking.keepers import Keepers
from ci_lib.supervisor.forking.warm_parents import WarmParent
from ci_lib.supervisor.gangs import session_ends
from ci_lib.supervisor.one_off_gangs import OneOffGang


class FirstSession:
    def __init__(self, job: JobContext, keepers: Keepers, collecting: OneOffGang) -> None:
        self._job, self._keepers = job, keepers
        self._waiting: OneOffGang | None = collecting
        self._is_reserved = False  # for the job's only batch

    async def prepare_for(self, batches: Sequence[Batch]) -> None:
        job, effects = self._job, self._job.collection.effects
        if effects.why_cold and not job.why_cold:
            job.learning.learned.cold[job.learning.collection] = effects.why_cold
        first = batches[0][0] if len(batches) == 1 else None
        is_plain_file = (
            first and first.style is Style.FILE and not (first.why_cold or first.env or job.clashing)
        )
        # The trial fork may have failed since this session was forked.
        is_trusted = not job.why_cold or bool(self._waiting and self._waiting.gang.workers[0].task.why_cold)
        may_hold_device = effects.hazard and job.machine.devices  # which would then never be found free
        self._is_reserved = bool(
            is_plain_file
            and is_trusted
            and not (job.spec.debug or job.collection.coverage or may_hold_device)
        )
        if not self._is_reserved:
            await self._serve_batches(has_batches=bool(batches))

    async def claim(self, devices: Sequence[Device]) -> OneOffGang | None:
        """Its gang, for the batch to run on, if it has seen just the devices that the batch has leased."""
        is_reserved, self._is_reserved = self._is_reserved, False
        if is_reserved and tuple(devices) == self._keepers.view.devices and not self._job.why_stopped:
            claimed, self._waiting = self._waiting, None
            return claimed
        if is_reserved:
            await self._serve_batches(has_batches=True)
        return None

    async def _serve_batches(self, has_batches: bool) -> None:
        job, keepers, effects = self._job, self._keepers, self._job.collection.effects
        assert self._waiting
        worker = self._waiting.gang.workers[0]
        job.learning.absorb(self._waiting.gang.scratch, is_first_session=True)
        # It may hold a device or a port that the tests will need. xdist's workers may need its servers.
        if has_batches and (job.collection.coverage or (effects.hazard and not job.collection.xdist_workers)):
            if job.collection.uncollected:  # no other session will hear of these, and a hook may judge them
                await session_ends.finish(self._waiting.gang, "")
            await self._waiting.end(keepers, is_first_session=True)
            self._waiting = None
        elif has_batches and not effects.hazard:
            worker.send(BecomeKeeper())
            keepers.first_session = WarmParent(worker, frozenset(one.module for one in effects.imports))
        if effects.why_cold and not job.why_cold and has_batches:
            await keepers.parents.start_anew(keepers.view, effects.why_cold)

    async def finish(self) -> bool:
        """Says whether it has ended well."""
        is_well = True
        if self._waiting:
            gang = self._waiting.gang
            if gang.workers[0].is_connected:
                if self._keepers.first_session:
                    await gang.workers[0].ping()
                is_well = await session_ends.finish(
                    gang, "", tuple(self._job.verdicts.values()), is_whole=True
                )
                if crash := await session_ends.see_out(gang, ""):
                    self._job.add_case(crash)
                    is_well = False
        await self.close()
        return is_well

    async def close(self) -> None:
        if self._waiting:
            await self._waiting.end(self._keepers, is_first_session=True)
