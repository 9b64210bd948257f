"""Watches for a pool that keeps a task's exception to itself, while other tasks wait for that one's rank."""

from __future__ import annotations

import time

from ci_lib.children.rules import waits
from ci_lib.children.rules.deaths import Child
from ci_lib.children.rules.waits import PoolSample
from ci_lib.judging import stacks
from ci_lib.supervisor.gangs.child_ledger import Ledger
from ci_lib.supervisor.gangs.collective_watch import CollectiveWatch
from ci_lib.supervisor.gangs.gang import Gang


class PoolWatch:
    def __init__(self, gang: Gang, collectives: CollectiveWatch) -> None:
        self._gang, self._collectives = gang, collectives
        self._cpu_ticks = -1
        self._since: float | None = None

    async def held_up_by(self, ledger: Ledger, deadline: float) -> list[Child]:
        """The workers whose tasks have failed, once the pool has been stuck for half of the grace."""
        failed = ledger.children.failed_tasks(ledger.test)
        if not failed or not failed[-1].born:
            return []
        parent = failed[-1].born.parent
        workers = [c.pid for c in ledger.children.living() if c.born and c.born.parent == parent]
        sample = await self._sample(parent, list(filter(self._gang.is_alive, workers)), deadline)
        now = time.monotonic()
        self._since = waits.pool_stuck_since(self._since, sample, now)
        return (
            failed if self._since is not None and now - self._since >= self._gang.job.suite.grace / 2 else []
        )

    async def _sample(self, parent: int, workers: list[int], deadline: float) -> PoolSample | None:
        living, watch = list(filter(None, map(self._gang.look_up, (parent, *workers)))), self._collectives
        earlier, self._cpu_ticks = self._cpu_ticks, sum(process.cpu_ticks for process in living)
        # Reading the stack of a running thread can crash it.
        if not 0 <= self._cpu_ticks - earlier <= len(living) or not await watch.look_at([parent, *workers]):
            return None
        waiting = [
            pid for pid in workers if watch.is_waiting(pid) and not watch.times_out_by_design(pid, deadline)
        ]
        others = [pid for pid in workers if pid not in waiting]
        busy = sum(not stacks.is_between_tasks(self._gang.stack_of(pid)) for pid in others)
        return PoolSample(len(waiting), busy, stacks.awaits_pool(self._gang.stack_of(parent)))
