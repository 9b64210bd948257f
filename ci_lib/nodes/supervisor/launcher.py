"""Node 0's launcher. A gang that needs the other nodes gets a part on each of them."""

from __future__ import annotations

from collections.abc import Sequence

from ci_lib.model.batches import Batch, Style
from ci_lib.model.events import Note
from ci_lib.model.results.records import Verdict
from ci_lib.model.text import counted
from ci_lib.nodes.supervisor.peers import Peers
from ci_lib.supervisor.collect import Found
from ci_lib.supervisor.forking.root import Root
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.launcher import LocalLauncher
from ci_lib.supervisor.rules.units import Unit


class SpanningLauncher(LocalLauncher):
    def __init__(self, root: Root, peers: Peers) -> None:
        super().__init__(root)
        self._peers = peers

    async def collect(self, job: Job) -> Found:
        found = await super().collect(job)
        if not found.output and not found.is_listing:
            await self._peers.compare_tests(found)
        return found

    async def prepare_for(self, job: Job, batches: Sequence[Batch]) -> list[Verdict]:
        if alone := sum(len(batch) for batch in batches if batch[0].style in (Style.FILE, Style.SCRIPT)):
            what = counted(alone, "file" if job.suite.launch else "unmarked test")
            job.emit(Note(f"node 0 runs {what} alone. With --launch torchrun, the ranks of all nodes do."))
        return await super().prepare_for(job, batches)

    async def finish_sessions(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        self._peers.dismiss()
        return await super().finish_sessions(verdicts)

    async def _new_gang(self, job: Job, unit: Unit, lease: Lease) -> Gang:
        if unit.first.nodes > 1:
            return await self._peers.gang_for_unit(job, lease, unit)
        return await super()._new_gang(job, unit, lease)

    async def _new_collecting_gang(
        self, job: Job, lease: Lease, label: str, files: Sequence[str], is_first: bool
    ) -> Gang:
        if job.suite.launch == "torchrun":
            return await self._peers.gang_for_collection(job, lease, label, files, is_first)
        return await super()._new_collecting_gang(job, lease, label, files, is_first)
