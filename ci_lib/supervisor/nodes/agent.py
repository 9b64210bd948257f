"""The supervisor of a node other than node 0. It leases, starts and ends its part of each gang, and judges nothing."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import get_args

from ci_lib.linux import processes
from ci_lib.model.events import Event, Note
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.ipc.protocol import RunTest, Task, Test
from ci_lib.model.nodes import Layout, NodeError, Nodes, per_node
from ci_lib.model.scheduling import batches
from ci_lib.model.scheduling.batches import Batch
from ci_lib.model.suite import JobSpec
from ci_lib.supervisor import discovery, environment
from ci_lib.supervisor.context import JobContext
from ci_lib.supervisor.device_pool import HeldDevices
from ci_lib.supervisor.discovery import COLLECTION_CASE, Discovery
from ci_lib.supervisor.forking.first_session import FirstSession
from ci_lib.supervisor.forking.keepers import Keeper, Keepers
from ci_lib.supervisor.gangs import launching
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.nodes import facts, messages
from ci_lib.supervisor.nodes.connection import Connection, until
from ci_lib.supervisor.nodes.forwarding import Forwarder
from ci_lib.supervisor.nodes.messages import (
    AskAboutWaits,
    Clock,
    DescribeTests,
    EndGang,
    EndJob,
    Facts,
    GangEnded,
    HangUp,
    Look,
    Looked,
    Prepare,
    Prepared,
    ReadClock,
    Start,
    ToRank,
)
from ci_lib.supervisor.scheduler import Scheduler


class Agent:
    def __init__(self, spec: JobSpec, known: Nodes, emit: Callable[[Event], None]) -> None:
        self._spec, self._known, self._emit = spec, known, emit
        self._connection = Connection(
            messages.REPORTS, messages.ORDERS, self._take, environment.secrets(spec.suite)
        )
        self._orders: asyncio.Queue[tuple[int, object]] = asyncio.Queue()
        self._is_cut_off, self._is_dismissed = asyncio.Event(), False

    async def follow(self, job: Awaitable[None]) -> None:
        """The job ends with node 0's."""
        await self._connection.open(self._known.fds[0])
        await until(self._is_cut_off.wait(), job)

    def emit(self, event: Event) -> None:
        """The run's one console is node 0's."""
        self._connection.send(event) if isinstance(event, Note) else self._emit(event)

    def describe(self, machine: Machine) -> None:
        self._connection.send(Facts(facts.of_machine(machine, self._spec.suite), self._spec.root))
        self._connection.flush()

    async def serve(
        self,
        job: JobContext,
        scheduler: Scheduler,
        keepers: Keepers,
        found: Discovery,
    ) -> None:
        self._job, self._scheduler, self._keepers = job, scheduler, keepers
        cases = (batches.settle(test, job.suite) for test in found.tests)
        expected = batches.group((case for case in cases if case.nodes > job.node), job.suite.span_files)
        keepers.parents.expected_gangs = len(expected)
        first_session = FirstSession(job, keepers, found.session) if found.session else None
        if first_session:
            await first_session.prepare_for(expected)
        while not isinstance(order := (await self._orders.get())[1], EndJob):
            if isinstance(order, DescribeTests):
                self._connection.send(Facts(facts.of_tests(job, found)))
            elif isinstance(order, Prepare):
                job.ignored = order.ignored
                is_batch = order.tests or order.command is not None
                await (self._run_batch(order) if is_batch else self._collect(order))
        await keepers.retire_idle()
        if first_session:
            await first_session.close()

    def _take(self, rank: int, order: object) -> None:
        if isinstance(order, ReadClock):
            self._connection.send(Clock(order.sent, time.monotonic()))
            self._connection.flush()
        elif order is not None:
            self._is_dismissed |= isinstance(order, EndJob)
            self._orders.put_nowait((rank, order))
        elif not self._is_dismissed:
            self._is_cut_off.set()

    async def _run_batch(self, order: Prepare) -> None:
        job, batch = self._job, self._batch(order)
        first = batch[0]
        async with self._scheduler.lease(first.devices or len(job.machine.devices), first.id) as (
            lease,
            held,
        ):
            keeper = await self._keepers.for_batch(batch, lease, order.is_whole or bool(first.env))
            lease, store_port = await self._await_start(lease, keeper)
            gang = Gang(job, lease, first.id)
            launching.prepare(gang, first, batch)
            tasks = launching.tasks(
                gang, first, batch, order.is_whole, keeper.has_collected, owns_cache=False
            )
            await self._run_gang(gang, keeper, held, [replace(task, store_port=store_port) for task in tasks])

    def _batch(self, order: Prepare) -> Batch:
        suite = self._job.suite
        tests = order.tests if order.command is None else [Test(suite.commands[order.command], "")]
        if suite.commands and tests[0].id not in suite.commands:
            raise NodeError(f"node 0 asked for {tests[0].id!r}, which is no command of this suite")
        cases = (batches.settle(test, suite) for test in tests)
        return tuple(replace(case, why_cold=order.why_cold) for case in cases)

    async def _collect(self, order: Prepare) -> None:
        job, size = self._job, self._job.suite.world_size
        async with self._scheduler.lease(per_node(size, job.suite.nodes), COLLECTION_CASE) as (lease, held):
            parent = await discovery.warm_parent(job, self._keepers, lease, size)
            keeper = await self._keepers.borrow(parent, lease)
            gang = Gang(job, (await self._await_start(lease, keeper))[0], "collection")
            await self._run_gang(
                gang, keeper, held, discovery.tasks(gang, size, order.files, order.is_first), order.is_first
            )
        if order.is_first and gang.workers[0].collection:
            job.collection = gang.workers[0].collection

    async def _await_start(self, lease: Lease, keeper: Keeper) -> tuple[Lease, int]:
        self._connection.send(Prepared(lease.ports.base, lease.chips, keeper.has_collected))
        while not isinstance(start := (await self._orders.get())[1], Start):
            pass
        addresses = tuple(node.address for node in self._known.all[: len(start.bases)])
        return replace(lease, layout=Layout(start.bases, addresses)), start.store_port

    async def _run_gang(
        self,
        gang: Gang,
        keeper: Keeper,
        held: HeldDevices,
        tasks: Sequence[Task],
        is_first_session: bool = False,
    ) -> None:
        forwarder = gang.inbox = Forwarder(gang, self._connection)
        gang.start(keeper.worker, tasks)
        end = await self._obey(gang, forwarder, held)
        leaks = await self._keepers.sweep(keeper, gang)
        held.is_abandoned = bool(leaks) or not end.is_orderly
        forwarder.close()
        self._connection.send(GangEnded(leaks))
        self._connection.flush()
        gang.clean_up(is_first_session, end.is_orderly)
        await self._keepers.take_back(keeper)

    async def _obey(self, gang: Gang, forwarder: Forwarder, held: HeldDevices) -> EndGang:
        workers, has_run_a_test = {worker.task.rank: worker for worker in gang.workers}, False
        while True:
            rank, order = await self._orders.get()
            if isinstance(order, EndGang):
                return order
            if isinstance(order, RunTest) and workers[rank] is gang.workers[0]:
                if has_run_a_test:
                    gang.mark_logs()
                if has_run_a_test and workers[rank].task.world_size:
                    gang.new_workdir(order.test)
                has_run_a_test = True
                held.show(order.test)
            if isinstance(order, get_args(ToRank)):
                workers[rank].send(order)
            elif isinstance(order, HangUp):
                workers[rank].hang_up()
            elif isinstance(order, AskAboutWaits) and order.pid in forwarder.processes:
                gang.ask_about_waits(order.pid)
            elif isinstance(order, Look):
                self._connection.send(await self._look(order, gang, forwarder))

    async def _look(self, order: Look, gang: Gang, forwarder: Forwarder) -> Looked:
        """Only the gang's own processes are ever signalled."""
        if order.ping or not all(worker.pid or worker.exit for worker in gang.workers):
            await gang.ping()
        own = (
            {one.pid for one in processes.descendants(gang.keeper.pid)} if order.stacks or order.below else ()
        )
        stuck = next((worker for worker in gang.workers if worker.task.rank == order.in_flight), None)
        looked = Looked(
            await gang.ask_for_stacks([pid for pid in order.stacks if pid in own], order.patience),
            await gang.in_flight(stuck) if stuck else "",
            tuple(await gang.descendants([pid for pid in order.below if pid in own])),
        )
        forwarder.forward(with_device_logs=bool(order.below))
        return looked
