"""Keepers, each lent to one batch at a time, and the choice of the process that they are forked from."""

from __future__ import annotations

import asyncio
import os
from dataclasses import dataclass, replace

from ci_lib.linux import processes
from ci_lib.model.batches import Batch, Case, Style
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.import_log import Import
from ci_lib.model.ipc.protocol import BecomeKeeper
from ci_lib.supervisor import environment
from ci_lib.supervisor.forking.warm_parents import WarmParent, WarmParents
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.gangs.supervision import Supervision
from ci_lib.supervisor.gangs.surroundings import base_task, pytest_session
from ci_lib.supervisor.gangs.workers import Worker
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.rules.units import Unit
from ci_lib.warm import fork_rules

_MAX_IDLE = 32
_MANY_SESSIONS = 8  # from here on, it pays to preload pytest's plugins


@dataclass(frozen=True)
class Keeper:
    gang: Gang
    parent: WarmParent
    file: str = ""  # it has imported that file, and so serves only the devices that the import saw
    devices: tuple[int, ...] = ()
    has_collected: bool = False  # so its forks need no session of their own

    @property
    def worker(self) -> Worker:
        return self.gang.workers[0]


class Keepers:
    def __init__(self, parents: WarmParents, collection_lease: Lease) -> None:
        """`collection_lease` has the devices that the collection and warm parents see while they import."""
        self.parents, self.collection_lease = parents, collection_lease
        self._idle: list[Keeper] = []
        self._unforkable: set[str] = set()
        self.first_session: WarmParent | None = None  # if tests can be forked from it

    async def for_unit(self, job: Job, unit: Unit, lease: Lease) -> Keeper:
        first, batch = unit.first, (unit.first,) if unit.is_script else unit.cases
        own_session = unit.collects_all_files or bool(first.env)
        if job.why_cold or first.why_cold or first.style is Style.COMMAND:
            return await self.borrow(job, self.parents.root, lease)
        is_ranked = first.style not in (Style.FILE, Style.SCRIPT)
        changed = self.changed_variables(job, lease, is_ranked) | dict(first.env).keys()
        backend = ("torch", *job.family.plugins) if first.style.is_marked else ()
        later = [
            *map(Import, (*backend, *job.import_history.for_tests(first.file, first.style is Style.FRESH)))
        ]
        may_fork = (
            self.first_session
            and not own_session
            and not job.collection.coverage
            and not job.spec.debug
            and lease.devices == self.collection_lease.devices
        )
        if may_fork and fork_rules.may_fork_from_first_session(batch, job.collection, changed, job.clashing):
            assert self.first_session
            if keeper := self._take_with_standby(job, first, self.first_session, changed):
                return keeper
            parent = await self.parents.parent_with_modules(
                self.first_session, later, changed, self.collection_lease
            )
            return await self.borrow(job, parent, lease)
        if keeper := self._take_with_standby(job, first, self.parents.root, changed):
            return keeper
        plugins = job.import_history.for_sessions() if self.parents.expected_gangs >= _MANY_SESSIONS else []
        wanted = [*job.collection.effects.imports, *map(Import, plugins), *later]
        parent = await self.parents.parent_with_modules(
            self.parents.root, wanted, changed, self.collection_lease
        )
        if (
            first.style is Style.FRESH
            and not job.collection.coverage  # which must see each import
            and not own_session
            and not job.spec.debug
            and first.file not in self._unforkable
        ):
            if keeper := await self._with_file(job, parent, lease, batch):
                return keeper
        return await self.borrow(job, parent, lease)

    def changed_variables(self, job: Job, lease: Lease, is_ranked: bool) -> set[str]:
        """Name the variables in which a gang differs from the warm parents."""
        mask = [job.family.mask_variable] if lease.devices != self.collection_lease.devices else []
        return {*environment.late_variables(job.suite, is_ranked), *mask}

    async def borrow(self, job: Job, parent: WarmParent, lease: Lease) -> Keeper:
        if keeper := self._take_idle(parent):
            return keeper
        keeper = await self._start(job, parent, lease)
        if keeper.worker.ready and not keeper.worker.ready.misuse:
            return replace(
                keeper,
                has_collected=self.first_session in (parent, parent.origin) and bool(self.first_session),
            )
        await self._retire(keeper, patience=1)
        raise UsageError(keeper.worker.ready.misuse) if keeper.worker.ready else self.parents.lost()

    async def _with_file(self, job: Job, parent: WarmParent, lease: Lease, batch: Batch) -> Keeper | None:
        """Return a keeper that has imported just the batch's file, if that leaves it safe to fork."""
        file, devices = batch[0].file, tuple(device.id for device in lease.devices)
        if keeper := self._take_idle(parent, file, devices):
            return keeper
        keeper = replace(await self._start(job, parent, lease, file), devices=devices, has_collected=True)
        collection = keeper.worker.collection
        hazard = collection and fork_rules.hazard(
            collection.effects, environment.late_variables(job.suite, True), is_ranked=True
        )
        if collection and not hazard and fork_rules.has_tests_of(file, job.collection, collection):
            keeper.worker.send(BecomeKeeper())
            return keeper
        await self._retire(keeper, patience=1)
        if hazard:
            name = os.path.relpath(file, job.spec.root)
            job.warn(f"each rank imports {name} itself, which is slower: the import {hazard}")
        self._unforkable.add(file)
        return None

    async def sweep(self, keeper: Keeper, gang: Gang, is_orderly: bool = True) -> tuple[str, ...]:
        """End all that the gang started, and name what it had left running."""
        swept, elsewhere = await asyncio.gather(keeper.worker.sweep(), gang.sweep_elsewhere(is_orderly))
        if swept.survivors:
            raise InfrastructureError(
                f"SIGKILL did not end {', '.join(swept.survivors)}, which may still hold a device. "
                "That is usually a fault in the driver."
            )
        return (*swept.leaks, *elsewhere)

    async def take_back(self, keeper: Keeper) -> None:
        if keeper.worker.is_connected:
            self._idle.append(keeper)
        else:
            await self._retire(keeper, patience=0)
        if len(self._idle) > _MAX_IDLE:
            await self._retire(self._idle.pop(0))

    async def retire_idle(self, file: str | None = None) -> None:
        retiring = [keeper for keeper in self._idle if file in (None, keeper.file)]
        self._idle = [keeper for keeper in self._idle if keeper not in retiring]
        await asyncio.gather(*(self._retire(keeper) for keeper in retiring))

    def _take_idle(self, parent: WarmParent, file: str = "", devices: tuple[int, ...] = ()) -> Keeper | None:
        for keeper in reversed(self._idle):
            is_alike = (keeper.parent, keeper.file, keeper.devices) == (parent, file, devices)
            if is_alike and keeper.worker.is_connected:
                self._idle.remove(keeper)
                return keeper
        return None

    def _take_with_standby(
        self, job: Job, first: Case, origin: WarmParent, changed: set[str]
    ) -> Keeper | None:
        """Its standby has warm parents for the file's children. That saves more than a few preloaded modules would."""
        if not fork_rules.standbys(first, job.collection):
            return None
        for keeper in reversed(self._idle):
            parent = keeper.parent
            if (
                origin in (parent, parent.origin)
                and parent.variables.isdisjoint(changed)
                and parent.modules >= job.import_history.often_imported()
                and keeper.worker.is_connected
                and not keeper.file
                and processes.children(keeper.worker.pid)  # a sweep leaves no other
            ):
                self._idle.remove(keeper)
                return keeper
        return None

    async def _start(self, job: Job, parent: WarmParent, lease: Lease, file: str = "") -> Keeper:
        if not parent.worker.is_connected:
            raise self.parents.lost()
        gang = Gang(job, lease, f"import-{os.path.basename(file)}")
        task = replace(base_task(gang, keeper=True), private_network=job.suite.private_network)
        if file:
            task = replace(task, session=replace(pytest_session(job, [file]), may_be_forked=True))
        gang.start(parent.worker, [task])
        await Supervision.collection(gang).run()
        return Keeper(gang, parent, file)

    async def _retire(self, keeper: Keeper, patience: float | None = None) -> None:
        grace = keeper.gang.job.suite.grace
        await keeper.gang.end_keeper(keeper.parent.worker, grace if patience is None else patience)
