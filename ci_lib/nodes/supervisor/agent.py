"""The supervisor of a node other than node 0. It leases, starts and ends its part of each gang, and judges nothing."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import get_args

from ci_lib.linux import processes
from ci_lib.model import batches
from ci_lib.model.batches import Batch
from ci_lib.model.events import Event, Note
from ci_lib.model.ipc.protocol import RunTest, Task, Test
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.nodes import Layout, NodeError, Nodes, per_node
from ci_lib.model.suite import Suite
from ci_lib.nodes import facts, messages
from ci_lib.nodes.messages import (
    AskAboutWaits,
    Clock,
    DescribeTests,
    EndGang,
    EndJob,
    Facts,
    GangEnded,
    HangUp,
    Inspect,
    Inspection,
    Prepare,
    Prepared,
    ReadClock,
    Start,
    ToRank,
)
from ci_lib.nodes.supervisor.connection import Connection, run_until
from ci_lib.nodes.supervisor.forwarding import Forwarder
from ci_lib.supervisor import collect, environment, machine, run_job
from ci_lib.supervisor.collect import COLLECTION_CASE, Found
from ci_lib.supervisor.device_pool import HeldDevices
from ci_lib.supervisor.forking.keepers import Keeper
from ci_lib.supervisor.forking.root import Root
from ci_lib.supervisor.gangs import launching
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.launcher import LocalLauncher
from ci_lib.supervisor.rules.units import Unit


class Agent:
    def __init__(self, spec: JobSpec, known: Nodes, root: Root, emit: Callable[[Event], None]) -> None:
        self._root, self._launcher = root, LocalLauncher(root)
        self._spec, self._known, self._emit = spec, known, emit
        self._connection = Connection(
            messages.REPORTS, messages.ORDERS, self._take, environment.secrets(spec.suite)
        )
        self._orders: asyncio.Queue[tuple[int, object]] = asyncio.Queue()
        self._is_cut_off, self._is_dismissed = asyncio.Event(), False

    async def follow(self) -> None:
        """Serve node 0, until its job ends."""
        await self._connection.open(self._known.fds[0])
        await run_until(self._is_cut_off.wait(), self._run())

    def _pass_on(self, event: Event) -> None:
        """The run's one console is node 0's."""
        self._connection.send(event) if isinstance(event, Note) else self._emit(event)

    async def _run(self) -> None:
        job = machine.describe(self._spec, self._root.scratch, self._pass_on)
        self._connection.send(Facts(facts.of_machine(job.machine, job.suite), self._spec.root))
        self._connection.flush()
        machine.check(job)
        async with self._launcher.running(job, run_job.set_up(job)) as job:
            job = await self._launcher.try_fork(job)
            # Files for torchrun are collected by a gang, which node 0 will ask for.
            found = Found(job) if job.suite.launch == "torchrun" else await self._launcher.collect(job)
            run_job.wrap_up(await self._serve(found), self._pass_on)

    async def _serve(self, found: Found) -> Job:
        job = found.job
        cases = (batches.resolve_case(test, job.suite) for test in found.tests)
        expected = batches.group((case for case in cases if case.nodes > job.node), job.suite.span_files)
        await self._launcher.prepare_for(job, expected)  # node 0's own session has the same faults to report
        while not isinstance(order := (await self._orders.get())[1], EndJob):
            if isinstance(order, DescribeTests):
                self._connection.send(Facts(facts.of_tests(replace(found, job=job))))
            elif isinstance(order, Prepare) and (order.tests or order.command is not None):
                await self._run_batch(replace(job, ignored=order.ignored), order)
            elif isinstance(order, Prepare):
                job = await self._collect(replace(job, ignored=order.ignored), order)
        await self._launcher.close_sessions()
        return job

    def _take(self, rank: int, order: object) -> None:
        if isinstance(order, ReadClock):
            self._connection.send(Clock(order.sent, time.monotonic()))
            self._connection.flush()
        elif order is not None:
            self._is_dismissed |= isinstance(order, EndJob)
            self._orders.put_nowait((rank, order))
        elif not self._is_dismissed:
            self._is_cut_off.set()

    async def _run_batch(self, job: Job, order: Prepare) -> None:
        batch = self._batch(job.suite, order)
        first = batch[0]
        unit = Unit(first.id, first, batch, collects_all_files=order.collects_all_files)
        async with self._launcher.lease(first.devices or len(job.machine.devices), first.id) as (lease, held):
            keeper = await self._launcher.keepers.for_unit(job, unit, lease)
            lease, store_port = await self._await_start(lease, keeper)
            gang = Gang(job, lease, unit.label)
            launching.prepare(gang, unit)
            tasks = launching.tasks(gang, unit, keeper.has_collected, owns_cache=False)
            await self._run_gang(gang, keeper, held, [replace(task, store_port=store_port) for task in tasks])

    def _batch(self, suite: Suite, order: Prepare) -> Batch:
        tests = order.tests if order.command is None else [Test(suite.commands[order.command], "")]
        if suite.commands and tests[0].id not in suite.commands:
            raise NodeError(f"node 0 asked for {tests[0].id!r}, which is no command of this suite")
        cases = (batches.resolve_case(test, suite) for test in tests)
        return tuple(replace(case, why_cold=order.why_cold) for case in cases)

    async def _collect(self, job: Job, order: Prepare) -> Job:
        keepers, devices = self._launcher.keepers, per_node(job.suite.world_size, job.suite.nodes)
        async with self._launcher.lease(devices, COLLECTION_CASE) as (lease, held):
            keeper = await keepers.borrow(job, await collect.warm_parent(job, keepers, lease), lease)
            gang = Gang(job, (await self._await_start(lease, keeper))[0], "collection")
            tasks = collect.tasks(gang, order.files, order.is_first)
            await self._run_gang(gang, keeper, held, tasks, order.is_first)
        collection = gang.workers[0].collection
        return replace(job, collection=collection) if order.is_first and collection else job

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
        end = await self._carry_out_orders(gang, forwarder, held)
        leaks = await self._launcher.keepers.sweep(keeper, gang)
        held.is_abandoned = bool(leaks) or not end.is_orderly
        forwarder.close()
        self._connection.send(GangEnded(leaks))
        self._connection.flush()
        gang.clean_up(is_first_session, end.is_orderly)
        await self._launcher.keepers.take_back(keeper)

    async def _carry_out_orders(self, gang: Gang, forwarder: Forwarder, held: HeldDevices) -> EndGang:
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
            elif isinstance(order, Inspect):
                self._connection.send(await self._inspect(order, gang, forwarder))

    async def _inspect(self, order: Inspect, gang: Gang, forwarder: Forwarder) -> Inspection:
        """Only the gang's own processes are ever signalled."""
        if order.ping or not all(worker.pid or worker.exit for worker in gang.workers):
            await gang.ping()
        own = (
            {process.pid for process in processes.descendants(gang.keeper.pid)}
            if order.stacks or order.below
            else ()
        )
        stuck = next((worker for worker in gang.workers if worker.task.rank == order.in_flight), None)
        inspection = Inspection(
            await gang.ask_for_stacks([pid for pid in order.stacks if pid in own], order.patience),
            await gang.in_flight(stuck) if stuck else "",
            tuple(await gang.descendants([pid for pid in order.below if pid in own])),
        )
        forwarder.forward(with_device_logs=bool(order.below))
        return inspection
