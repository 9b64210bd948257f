"""Starts and ends every process of a job on this machine. `ci_lib.nodes` extends it to several machines."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field, replace

from ci_lib.model.batches import Batch
from ci_lib.model.errors import UsageError
from ci_lib.model.import_log import Import
from ci_lib.model.ipc.protocol import Collection, ImportEffects, Test
from ci_lib.model.nodes import per_node
from ci_lib.model.results.records import Verdict
from ci_lib.model.suite import Suite
from ci_lib.ports.leases import Ports
from ci_lib.supervisor import collect
from ci_lib.supervisor.collect import COLLECTION_CASE, Found
from ci_lib.supervisor.device_pool import DevicePool, HeldDevices
from ci_lib.supervisor.forking import one_off_gangs
from ci_lib.supervisor.forking.first_session import FirstSession
from ci_lib.supervisor.forking.keepers import Keeper, Keepers
from ci_lib.supervisor.forking.root import Root
from ci_lib.supervisor.forking.warm_parents import WarmParents
from ci_lib.supervisor.gangs import launching, script, session
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.gangs.turns import Turns
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.rules import reports
from ci_lib.supervisor.rules.reports import GangEnd, Report, Standings
from ci_lib.supervisor.rules.units import Unit


@dataclass
class Sessions:
    """What the sessions of the batches have left, for the end of the job."""

    collection_seconds: list[float] = field(default_factory=list)
    changed_state: set[str] = field(default_factory=set)  # of the project's plugins
    worker_outputs: list[str] = field(default_factory=list)  # of xdist's workers, as JSON


class LocalLauncher:
    def __init__(self, root: Root) -> None:
        self._root = root
        self._first_session: FirstSession | None = None
        self.sessions = Sessions()

    @contextlib.asynccontextmanager
    async def running(self, job: Job, pool: DevicePool) -> AsyncIterator[Job]:
        """Start the process that the others are forked from. Give the job as it is once that has imported."""
        self._pool, self._ports = pool, Ports(bool(job.machine.devices))
        with contextlib.closing(WarmParents(job, self._root)) as parents:
            await pool.wait_for_busy_chips()
            with self._ports.lease(1) as ports:
                self.keepers = Keepers(parents, Lease(pool.devices_for_collection(), ports))
                yield replace(job, why_cold=await parents.wait_for_root() or job.why_cold)

    @contextlib.asynccontextmanager
    async def lease(self, count: int, purpose: str) -> AsyncIterator[tuple[Lease, HeldDevices]]:
        """Lease devices and ports for a gang that the dispatcher does not start, while no batch is running."""
        while (held := await self._pool.attempt(count, purpose)) is None:
            pass
        with self._ports.lease(count) as ports:
            yield Lease(held.devices, ports, held.pauses), held
        held.release()

    # Before the tests

    async def try_fork(self, job: Job) -> Job:
        """Return the job, which starts cold if a forked process cannot use its device."""
        if not job.machine.devices or job.why_cold or job.suite.commands:
            return job
        async with self.lease(1, one_off_gangs.TRIAL) as (lease, held):
            return replace(job, why_cold=await one_off_gangs.try_fork(job, self.keepers, lease, held))

    async def collect(self, job: Job) -> Found:
        suite = job.suite
        if suite.commands:
            commands = tuple(Test(command, "") for command in dict.fromkeys(suite.commands))
            return Found(job, commands)
        if suite.launch == "script":
            effects = ImportEffects(
                imports=tuple(map(Import, job.import_history.for_first_session(suite.tests)))
            )
            return Found(replace(job, collection=Collection(effects=effects)), tuple(script.find(job.spec)))
        if suite.launch == "torchrun":  # whose tests may need their peers even to be imported
            async with self.lease(per_node(suite.world_size, suite.nodes), COLLECTION_CASE) as (lease, _):
                found, first = await collect.collect(job, self.keepers, lease, self._new_collecting_gang)
        else:
            lease = self.keepers.collection_lease
            found, first = await collect.collect(job, self.keepers, lease, self._new_collecting_gang)
        self._first_session = FirstSession(self.keepers, first) if first else None
        collection = found.job.collection
        if suite.launch and collection.xdist_workers:
            raise UsageError("--dist=each and --launch torchrun both start ranks. Remove one of them.")
        if suite.timeout == Suite.timeout and collection.timeout > suite.timeout:
            spec = replace(job.spec, suite=replace(suite, timeout=collection.timeout))
            return replace(found, job=replace(found.job, spec=spec))
        return found

    async def prepare_for(self, job: Job, batches: Sequence[Batch]) -> list[Verdict]:
        """Get ready to run these batches. Return what has gone wrong in a session that had to end for that."""
        self.keepers.parents.expected_gangs = len(batches) * job.spec.repeat
        if self._first_session is None:
            return []
        return await self._first_session.prepare_for(job, [*batches] * min(job.spec.repeat, 2))

    # The dispatcher's side

    async def run_gang(
        self, job: Job, unit: Unit, held: HeldDevices, standings: Standings, report: Report
    ) -> tuple[GangEnd, str]:
        first = await self._first_session.claim(job, held.devices, report) if self._first_session else None
        with self._ports.lease(unit.first.processes) as ports:
            lease = Lease(held.devices, ports, held.pauses)
            keeper = first.keeper if first else await self.keepers.for_unit(job, unit, lease)
            gang = first.gang if first else await self._new_gang(job, unit, lease)
            turns, is_orderly = Turns(gang, unit, held, standings, report), False
            try:
                launching.prepare(gang, unit)
                if not first:
                    owns_cache = self.keepers.first_session is None
                    await gang.launch(
                        keeper.worker, launching.tasks(gang, unit, keeper.has_collected, owns_cache)
                    )
                end = await self._follow(turns, is_first_session=bool(first))
                report(end)
                turns.judge_late_deaths()
                is_orderly = await self._sweep(keeper, turns, held, end)
            finally:
                gang.clean_up(bool(first), is_orderly and not turns.has_failed)
            await self.keepers.take_back(keeper)
        return end, gang.scratch

    async def release(self, file: str) -> None:
        await self.keepers.retire_idle(file)

    # After the tests

    async def finish_sessions(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Let the first session hear all the verdicts and end. Return what has gone wrong in that."""
        await self.keepers.retire_idle()
        if self._first_session is None:
            return []
        return await self._first_session.finish(verdicts, self.sessions.worker_outputs)

    async def close_sessions(self) -> None:
        """End the first session without its hooks for the end, which run on another node."""
        await self.keepers.retire_idle()
        if self._first_session:
            await self._first_session.close()

    async def report_coverage(self, job: Job) -> list[Verdict]:
        """Return what has gone wrong in that."""
        failures = await one_off_gangs.report_coverage(job, self.keepers)
        await self.keepers.retire_idle()
        return failures

    # One gang

    async def _new_gang(self, job: Job, unit: Unit, lease: Lease) -> Gang:
        return Gang(job, lease, unit.label, has_own_tmpdir=unit.may_overlap)

    async def _new_collecting_gang(
        self, job: Job, lease: Lease, label: str, files: Sequence[str], is_first: bool
    ) -> Gang:
        """Make a gang that collects these files, or else all."""
        return Gang(job, lease, label)

    async def _follow(self, turns: Turns, is_first_session: bool) -> GangEnd:
        if turns.unit.is_script:
            return await script.run(turns)
        workers = turns.gang.workers
        if not is_first_session and any(worker.task.session for worker in workers):
            end, seconds = await session.collect(turns)
            self.sessions.collection_seconds.append(seconds)
            if end:
                return end
        end = await session.run(turns, is_first_session)
        for ending in filter(None, (worker.ending for worker in workers)):
            self.sessions.changed_state.update(ending.changed_state)
            self.sessions.worker_outputs += filter(None, [ending.worker_output])
        return end

    async def _sweep(self, keeper: Keeper, turns: Turns, held: HeldDevices, end: GangEnd) -> bool:
        """End all that the gang has left, and say whether its processes had exited well by themselves."""
        gang, job, label = turns.gang, turns.gang.job, turns.unit.label
        was_dismissed = isinstance(end, (reports.Done, reports.CrashedAtExit)) or (
            isinstance(end, reports.ScriptEnded) and gang.workers[0].exit is not None
        )
        have_exited_well = all(worker.exit and not worker.exit.code for worker in gang.workers)
        is_orderly = was_dismissed and have_exited_well and not turns.ledger.children.has_killed
        leaks = await self.keepers.sweep(keeper, gang, is_orderly)
        if leaks or not is_orderly:
            held.is_abandoned = True
        if leaks and was_dismissed:
            job.warn(f"leak: {label} left running, and ci-lib ended: {', '.join(leaks)}")
        for port in gang.shared_ports():
            job.warn(
                f"tests that ran side by side use port {port}. It was moved for the Python processes of "
                f"{label}, but other programs do not follow that. The suite's `private_network` "
                "keeps all programs apart, and so does --jobs 1."
            )
        return is_orderly
