"""A gang with ranks on several nodes. Each question about a process goes to the node that has it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ci_lib.linux.processes import Process
from ci_lib.model.ipc.protocol import Session, Task
from ci_lib.model.nodes import Layout, ranks_of, split_pid
from ci_lib.model.results.records import RankResult, Verdict
from ci_lib.nodes.messages import AskAboutWaits, EndGang, Inspect, Inspection, Prepared, Start
from ci_lib.nodes.supervisor.peer import Peer
from ci_lib.nodes.supervisor.remote_part import RemotePart, RemoteWorker
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.gangs.workers import Worker
from ci_lib.supervisor.job import Job


class SpanningGang(Gang):
    def __init__(
        self,
        job: Job,
        lease: Lease,
        label: str,
        size: int,
        prepared: Mapping[Peer, Prepared],
        check_nodes: Callable[[], None],
    ) -> None:
        assert job.spec.nodes
        self._nodes = job.spec.nodes.all[: len(prepared) + 1]
        bases = (lease.ports.base, *(answer.base for answer in prepared.values()))
        layout = Layout(bases, tuple(node.address for node in self._nodes))
        super().__init__(job, replace(lease, layout=layout), label)
        self._size, self._prepared, self._check_nodes = size, prepared, check_nodes
        self._parts = {
            peer.node.index: RemotePart(self, peer, answer.chips) for peer, answer in prepared.items()
        }

    async def launch(self, keeper: Worker, tasks: Sequence[Task]) -> None:
        self.start(keeper, tasks[:1])
        if tasks[0].world_size:  # the other ranks need the port that the keeper binds for rank 0
            await keeper.ping()
        self._check_nodes()
        for part in self._parts.values():
            part.peer.connection.send(Start(self.layout.bases, self.workers[0].store_port))
            part.peer.connection.flush()
        self.start(keeper, tasks[1:])
        for index, part in self._parts.items():
            has_session = not self._prepared[part.peer].has_collected and not tasks[0].command
            session = Session((), self.job.spec.seed) if has_session else None
            for rank in ranks_of(index, self._size, self.layout.count):
                task = replace(tasks[0], log=self.log_of(rank), rank=rank, session=session)
                part.workers[rank] = RemoteWorker(task, part.peer, self.inbox)
                self.adopt(part.workers[rank])
            part.peer.listener = part.take

    def with_output(self, worker: Worker, result: RankResult) -> RankResult:
        node = self._nodes[self.layout.node_of(worker.task.rank or 0, self._size)]
        return replace(super().with_output(worker, result), node=str(node))

    def with_place(self, verdict: Verdict) -> Verdict:
        if not verdict.outcome.is_bad:
            return verdict
        rank = next((result.rank for result in verdict.ranks if result.rank is not None), 0)
        index = self.layout.node_of(rank, self._size)
        is_lost = any(part.peer.loss for part in self._parts.values())
        return replace(
            verdict,
            host=self._nodes[index].host,
            chips=self._parts[index].chips if index else self.lease.chips,
            infrastructure=verdict.infrastructure or is_lost,
        )

    def look_up(self, pid: int) -> Process | None:
        node = split_pid(pid)[0]
        return self._parts[node].processes.get(pid) if node else super().look_up(pid)

    def ask_about_waits(self, pid: int) -> bool:
        node, own = split_pid(pid)
        if not node:
            return super().ask_about_waits(pid)
        self._parts[node].peer.connection.send(AskAboutWaits(own))
        return self.is_alive(pid)

    async def descendants(self, pids: Sequence[int]) -> list[Process]:
        answers = await self._inspect(lambda node: Inspect(below=_on(node, pids)))
        return [
            *await super().descendants(_on(0, pids)),
            *(process for answer in answers for process in answer.below),
        ]

    async def ask_for_stacks(self, pids: Sequence[int], patience: float) -> bool:
        if not pids:
            return True
        have_answered, answers = await asyncio.gather(
            super().ask_for_stacks(_on(0, pids), patience),
            self._inspect(lambda node: Inspect(stacks=_on(node, pids), patience=patience)),
        )
        return have_answered and all(answer.have_answered for answer in answers)

    async def in_flight(self, worker: Worker) -> str:
        if not (node := self.layout.node_of(worker.task.rank or 0, self._size)):
            return await super().in_flight(worker)
        return (
            await self._parts[node].peer.ask(Inspect(in_flight=worker.task.rank)) or Inspection()
        ).in_flight

    async def refresh(self) -> None:
        await self._inspect(lambda _: Inspect())

    async def ping(self) -> None:
        await asyncio.gather(super().ping(), self._inspect(lambda _: Inspect(ping=True)))

    async def wait_for(self, condition: Callable[[Worker], bool], patience: float) -> list[Worker]:
        late = await super().wait_for(condition, patience)
        self._check_nodes()  # or its ranks would seem to have crashed
        return late

    async def sweep_elsewhere(self, is_orderly: bool) -> tuple[str, ...]:
        parts = self._parts.values()
        answers = await asyncio.gather(*(part.peer.ask(EndGang(is_orderly)) for part in parts))
        self._check_nodes()
        return tuple(f"{leak} on {part.peer.node}" for part, end in zip(parts, answers) for leak in end.leaks)

    def clean_up(self, is_first_session: bool = False, is_orderly: bool = True) -> None:
        for part in self._parts.values():
            part.peer.listener = lambda *_: None
        super().clean_up(is_first_session, is_orderly)

    async def _inspect(self, question: Callable[[int], Inspect]) -> list[Inspection]:
        answers = (part.peer.ask(question(node)) for node, part in self._parts.items())
        return [answer or Inspection() for answer in await asyncio.gather(*answers)]


def _on(node: int, pids: Sequence[int]) -> tuple[int, ...]:
    return tuple(own for its_node, own in map(split_pid, pids) if its_node == node and own)
