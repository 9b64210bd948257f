"""Follows the children of one test. This file observes, and `children.rules` decides."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from ci_lib.children.entries import Waiting
from ci_lib.children.reader import Ledger
from ci_lib.children.rules import hidden_causes, waits
from ci_lib.children.rules.deaths import Child
from ci_lib.children.rules.waits import PoolSample
from ci_lib.judging import stacks
from ci_lib.judging.joint_verdict import lost_its_peer
from ci_lib.model.nodes import pid_text
from ci_lib.model.results.records import Fate, RankResult, Verdict
from ci_lib.watching import Snapshot, WatchedGang


class PeerWaits(Protocol):
    """It knows which processes wait for their peers. `look_at` must come before `is_waiting`."""

    def is_in_a_call(self, pid: int) -> bool: ...

    async def look_at(self, pids: Collection[int]) -> bool: ...

    def is_waiting(self, pid: int) -> bool: ...

    def times_out_by_design(self, pid: int, deadline: float) -> bool: ...


class ChildWatch:
    """This `Watcher` stops a test which waits for a dead child, or for a pool whose task has failed."""

    def __init__(
        self, gang: WatchedGang, ledger: Ledger, peers: PeerWaits, grace: float, expects_deaths: bool
    ) -> None:
        self._gang, self._ledger, self._children, self._peers = gang, ledger, ledger.children, peers
        self._grace, self._expects_deaths = grace, expects_deaths
        self._waits: waits.Waits = {}
        self._pool_cpu_ticks = -1
        self._pool_stuck_since: float | None = None
        self._awaited: list[Child] = []  # the test was stopped because it waited for these

    def update(self, _snapshot: Snapshot) -> None:
        self._ledger.update()

    async def reason_to_stop(self, snapshot: Snapshot) -> str:
        if self._expects_deaths:
            return ""
        self._awaited = await self._awaited_dead()
        if self._awaited:
            return "still waiting for a dead process"
        self._awaited = await self._failed_in_stuck_pool(snapshot.deadline)
        return "still waiting for a pool" if self._awaited else ""

    def blamed(self, results: Sequence[RankResult]) -> list[Child]:
        """Return the children whose ends count against the test, given its workers' results."""
        if self._expects_deaths:
            return []
        test = self._ledger.test
        own = [child for child in self._ledger.unnoticed() if child.test == test]
        if any(result.fate is Fate.SKIPPED for result in results):
            own = [child for child in own if not child.has_skip_code]
            # Some harnesses call every exit status that they do not know a skip.
            own += (
                child for child in self._children.deaths() if child.test == test and child.result().signal
            )
        return list({child.pid: child for child in (*self._awaited, *own)}.values())

    def results_of(self, blamed: Sequence[Child], results: Sequence[RankResult]) -> list[RankResult]:
        """Return the results that the blamed children add to those of the test's workers."""
        deaths = [self._ledger.result(child) for child in blamed]
        if self._awaited:  # even a skip is a death to the parent that it leaves waiting
            deaths = [
                replace(death, fate=Fate.DIED) if death.fate is Fate.SKIPPED else death for death in deaths
            ]
        xfail = next((result.xfail for result in results if result.xfail is not None), None)
        deaths = [replace(death, xfail=xfail) if death.fate is Fate.FAILED else death for death in deaths]
        if deaths and all(map(lost_its_peer, deaths)):  # then the cause is a child that left without a fault
            ended = (child for child in self._children.by_pid.values() if child.is_watched and child.ended)
            gone = (child for child in ended if not (child in blamed or child.has_failed or child.noticed))
            deaths += [self._ledger.result(child) for child in gone if any(map(child.may_be_peer_of, blamed))]
        return deaths

    def excused(self, blamed: Sequence[Child]) -> list[Child]:
        """Return the test's other failed children. They do not fail it, but they may explain why it has failed."""
        test, blamed_pids = self._ledger.test, {child.pid for child in blamed}
        failed = [child for child in self._children.deaths() if child.test == test]
        failed += (child for child in self._children.failed_tasks(test) if child.ranked)
        return [child for child in failed if child.pid not in blamed_pids]

    def with_hidden_causes(self, verdict: Verdict, results: Mapping[int, RankResult]) -> Verdict:
        """Revise the verdict by the exceptions that processes have lived through. `results` are by pid."""

        def result_of(pid: int) -> RankResult:
            child = self._children.by_pid.get(pid)
            if child and child.born and child.ended:
                return self._ledger.result(child)
            name = f"{child.name if child and child.born else 'program'} ({pid_text(pid)})"
            return results.get(pid) or RankResult(None, Fate.STOPPED, child=name)

        hidden = [hidden_causes.Hidden(entry, result_of(entry.pid)) for entry in self._children.survived]
        return hidden_causes.revised(verdict, hidden)

    async def _awaited_dead(self) -> list[Child]:
        """Return the dead children of a parent that has since stayed in one untimed wait for the whole grace."""
        gang, children = self._gang, self._children
        dead = [
            child
            for child in children.deaths()
            if not child.is_program and not children.is_noticed(child) and child.ended_in == self._ledger.test
        ]
        # A fork server's child vanishes without a trace, until its parent is made to look.
        vanished = [
            child for child in children.living() if not (child.is_program or gang.is_alive(child.pid))
        ]
        parents = {child.born.parent for child in dead + vanished if child.born}
        answers = [children.waits.pop(parent, Waiting(parent, waits.NO_ANSWER)) for parent in parents]
        answers = [answer for answer in answers if gang.ask_about_waits(answer.pid)]  # for the next call
        ticks = await self._cpu_ticks(parents) if parents else {}
        self._waits, stuck_parents = waits.follow(
            self._waits, answers, dead, ticks, self._grace, time.monotonic()
        )
        for stuck in stuck_parents:
            if not stuck.is_certain:
                await self._peers.look_at([stuck.parent])
            if stuck.is_certain or self._peers.is_waiting(stuck.parent):
                return list(stuck.children)
        return []

    async def _cpu_ticks(self, parents: Collection[int]) -> dict[int, int]:
        """Leave out the processes that wait in a collective, since some backends spin there."""
        family = [*map(self._gang.look_up, parents), *await self._gang.descendants(list(parents))]
        living = (process for process in family if process and not self._peers.is_in_a_call(process.pid))
        return {process.pid: process.cpu_ticks for process in living}

    async def _failed_in_stuck_pool(self, deadline: float) -> list[Child]:
        """Return the workers whose tasks have failed, once their pool has been stuck for half of the grace."""
        failed = self._children.failed_tasks(self._ledger.test)
        if not failed or not failed[-1].born:
            return []
        parent = failed[-1].born.parent
        workers = [
            child.pid for child in self._children.living() if child.born and child.born.parent == parent
        ]
        sample = await self._sample_pool(parent, list(filter(self._gang.is_alive, workers)), deadline)
        now = time.monotonic()
        since = self._pool_stuck_since = waits.pool_stuck_since(self._pool_stuck_since, sample, now)
        return failed if since is not None and now - since >= self._grace / 2 else []

    async def _sample_pool(self, parent: int, workers: list[int], deadline: float) -> PoolSample | None:
        gang, peers = self._gang, self._peers
        living = list(filter(None, map(gang.look_up, (parent, *workers))))
        earlier, self._pool_cpu_ticks = self._pool_cpu_ticks, sum(process.cpu_ticks for process in living)
        is_idle = 0 <= self._pool_cpu_ticks - earlier <= len(living)
        # Reading the stack of a running thread can crash it.
        if not is_idle or not await peers.look_at([parent, *workers]):
            return None
        waiting = [
            pid for pid in workers if peers.is_waiting(pid) and not peers.times_out_by_design(pid, deadline)
        ]
        free = sum(stacks.is_between_tasks(gang.stack_of(pid)) for pid in workers if pid not in waiting)
        return PoolSample(
            len(waiting), len(workers) - len(waiting) - free, free, stacks.awaits_pool(gang.stack_of(parent))
        )
