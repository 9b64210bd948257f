"""The session that collects the whole suite, after it has done so.

If the job is one batch, this session runs it. Otherwise batches are forked from it where that is safe, and
in the end it hears all verdicts, so that pytest's plugins finish with the whole run before them.
"""

from __future__ import annotations

from collections.abc import Sequence

from ci_lib.model.batches import Batch, Style
from ci_lib.model.hardware.devices import Device
from ci_lib.model.ipc.protocol import BecomeKeeper, Finish
from ci_lib.model.results.records import Verdict
from ci_lib.supervisor.forking.keepers import Keepers
from ci_lib.supervisor.forking.one_off_gangs import OneOffGang
from ci_lib.supervisor.forking.warm_parents import WarmParent
from ci_lib.supervisor.gangs import session_ends
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.rules.reports import FailedOutside, Report


class FirstSession:
    def __init__(self, keepers: Keepers, collecting: OneOffGang) -> None:
        self._keepers = keepers
        self._waiting: OneOffGang | None = collecting
        self._is_reserved = False  # for the job's only batch

    async def prepare_for(self, job: Job, batches: Sequence[Batch]) -> list[Verdict]:
        """Return what has gone wrong, if the session had to end now."""
        assert self._waiting
        gang, effects = self._waiting.gang, job.collection.effects
        gang.job = job  # it was made before anything was collected
        if effects.why_cold and not job.why_cold:
            job.import_history.learned.cold[job.import_history.collection] = effects.why_cold
        first = batches[0][0] if len(batches) == 1 else None
        is_plain_file = (
            first
            and first.style is Style.FILE
            and not (first.why_cold or first.env or first.likeness or job.clashing)
        )
        # The trial fork may have failed since this session was forked.
        is_trusted = not job.why_cold or bool(gang.workers[0].task.why_cold)
        may_hold_device = effects.hazard and job.machine.devices  # which would then never be found free
        self._is_reserved = bool(
            is_plain_file
            and is_trusted
            and not (job.spec.debug or job.collection.coverage or may_hold_device)
        )
        return [] if self._is_reserved else await self._serve_batches(job, has_batches=bool(batches))

    async def claim(self, job: Job, devices: Sequence[Device], report: Report) -> OneOffGang | None:
        """Return its gang for the batch to run on, if it has seen just the devices that the batch has leased."""
        is_reserved, self._is_reserved = self._is_reserved, False
        if is_reserved and tuple(devices) == self._keepers.collection_lease.devices:
            claimed, self._waiting = self._waiting, None
            return claimed
        for failure in await self._serve_batches(job, has_batches=True) if is_reserved else ():
            report(FailedOutside(failure))
        return None

    async def finish(self, verdicts: Sequence[Verdict], worker_outputs: Sequence[str]) -> list[Verdict]:
        """Let the session hear all the verdicts and end. Return what has gone wrong in that."""
        failures = []
        if self._waiting and (gang := self._waiting.gang).workers[0].is_connected:
            if self._keepers.first_session:
                await gang.workers[0].ping()
            order = Finish(tuple(verdicts), tuple(worker_outputs))
            failures.append(await session_ends.finish(gang, "", is_whole=True, order=order))
            failures.append(await session_ends.wait_for_exit(gang, ""))
        await self.close()
        return list(filter(None, failures))

    async def close(self) -> None:
        if self._waiting:
            await self._waiting.end(self._keepers, is_first_session=True)
            self._waiting = None

    async def _serve_batches(self, job: Job, has_batches: bool) -> list[Verdict]:
        assert self._waiting
        keepers, effects, gang, failure = self._keepers, job.collection.effects, self._waiting.gang, None
        job.import_history.merge_log(gang.scratch, is_first_session=True)
        if not has_batches:
            return []
        # It may hold a device or a port that the tests will need. xdist's workers may need its servers.
        if job.collection.coverage or (effects.hazard and not job.collection.xdist_workers):
            if job.collection.uncollected:  # no other session will hear of these, and a hook may judge them
                failure = await session_ends.finish(gang, "")
            await self.close()
        elif not effects.hazard:
            gang.workers[0].send(BecomeKeeper())
            modules = frozenset(imported.module for imported in effects.imports)
            keepers.first_session = WarmParent(gang.workers[0], modules)
        if effects.why_cold and not job.why_cold:
            await keepers.parents.replace_root(keepers.collection_lease, effects.why_cold)
        return [failure] if failure else []
