"""The other nodes of a job, as node 0's supervisor directs them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from ci_lib.model.batches import Style
from ci_lib.model.errors import UsageError
from ci_lib.model.events import Event
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.ipc.protocol import Test
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.nodes import NodeError, Nodes
from ci_lib.nodes import facts
from ci_lib.nodes.messages import DescribeTests, EndJob, Facts, Prepare
from ci_lib.nodes.supervisor.connection import run_until
from ci_lib.nodes.supervisor.peer import Peer
from ci_lib.nodes.supervisor.spanning_gang import SpanningGang
from ci_lib.supervisor.collect import Found
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.rules.units import Unit

_VERDICT_SECONDS = 5.0  # for the test that was running on a lost node to be judged


class Peers:
    def __init__(self, spec: JobSpec, known: Nodes, emit: Callable[[Event], None]) -> None:
        self._spec, self._known, self._is_over = spec, known, False
        self._loss: asyncio.Future[NodeError] = asyncio.get_running_loop().create_future()
        self._peers = [Peer(node, emit, self._lose) for node in known.all[1:]]

    async def lead(self, job: Awaitable[None]) -> None:
        """Run the job, which ends if any node is lost."""
        for peer, fd in zip(self._peers, self._known.fds):
            await peer.connection.open(fd)
        await run_until(self._patience_after_loss(), job)
        self.check()

    def check(self) -> None:
        if self._loss.done():
            raise self._loss.result()

    async def compare_machines(self, machine: Machine) -> None:
        answers = await self._all([peer.machine_facts for peer in self._peers])
        for peer, theirs in zip(self._peers, answers):
            peer.connection.map_root(self._spec.root, theirs.root)
            peer.read_clock()
        self._compare(facts.of_machine(machine, self._spec.suite), answers)

    async def compare_tests(self, found: Found) -> None:
        job = found.job
        answers = await self._all([peer.ask(DescribeTests()) for peer in self._peers])
        self._compare(facts.of_tests(found), answers)
        if job.collection.xdist_workers:
            raise UsageError("--dist=each starts its workers on one node. Use --launch torchrun instead.")
        if job.collection.coverage:
            job.warn("coverage is reported for node 0 alone")

    async def gang_for_unit(self, job: Job, lease: Lease, unit: Unit) -> Gang:
        batch, first = unit.cases, unit.cases[0]
        if first.style is Style.COMMAND:
            order = Prepare(command=job.suite.commands.index(first.id))
        else:
            ranks = None if first.style is Style.TORCHRUN else first.processes
            firsts = {case.file: case.id for case in reversed(batch)} | {first.file: first.id}
            files = dict.fromkeys(case.file for case in batch)
            known = job.collection.by_id
            tests = tuple(
                known.get(firsts[file]) or Test(firsts[file], file, ranks, reuse=first.style is Style.REUSED)
                for file in files
            )
            order = Prepare(
                job.ignored, tests, collects_all_files=unit.collects_all_files, why_cold=first.why_cold
            )
        return await self._gang(job, lease, unit.label, order, first.processes)

    async def gang_for_collection(
        self, job: Job, lease: Lease, label: str, files: Sequence[str], is_first: bool
    ) -> Gang:
        order = Prepare(job.ignored, files=tuple(files), is_first=is_first)
        return await self._gang(job, lease, label, order, job.suite.world_size)

    def dismiss(self) -> None:
        """No test needs them any more, so their loss no longer matters."""
        self.check()
        self._is_over = True
        for peer in self._peers:
            peer.connection.send(EndJob())
            peer.connection.flush()

    async def _gang(self, job: Job, lease: Lease, label: str, order: Prepare, size: int) -> Gang:
        peers = self._peers[: size - 1]
        prepared = await self._all([peer.ask(order) for peer in peers])
        return SpanningGang(job, lease, label, size, dict(zip(peers, prepared)), self.check)

    async def _all(self, answers: Sequence[asyncio.Future[Any]]) -> list[Any]:
        """Return all the answers, or raise as soon as one node is lost."""
        everything: asyncio.Future[Any] = asyncio.gather(*answers)
        await asyncio.wait([everything, self._loss], return_when=asyncio.FIRST_COMPLETED)
        self.check()
        return list(everything.result())

    def _compare(self, ours: Mapping[str, str], answers: Sequence[Facts]) -> None:
        for peer, theirs in zip(self._peers, answers):
            if error := facts.compare(self._known.all[0], ours, peer.node, theirs.values):
                raise error

    def _lose(self, error: NodeError) -> None:
        if not self._loss.done() and not self._is_over:
            self._loss.set_result(error)

    async def _patience_after_loss(self) -> None:
        await asyncio.shield(self._loss)
        await asyncio.sleep(_VERDICT_SECONDS)
