"""Follows the collectives of a gang through one step. This file observes; `decisions.collectives` has the rules."""

from __future__ import annotations

import ast
import functools
import linecache
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from ci_lib.decisions import stacks
from ci_lib.decisions.children import Child
from ci_lib.decisions.collectives import catching, findings
from ci_lib.decisions.collectives.catching import Catching
from ci_lib.decisions.collectives.findings import Finding, Process, View
from ci_lib.decisions.collectives.verdict import Evidence
from ci_lib.model.ipc.call_log import Call
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.runner.gangs.call_logs import WorldLog
from ci_lib.runner.gangs.gang import Gang

_MOST_ANCESTORS = 8


class CollectiveWatch:
    def __init__(self, gang: Gang) -> None:
        self._gang, self._logs = gang, gang.call_logs
        self._children: Mapping[int, Child] = {}
        self._results: Mapping[int, RankResult] = {}  # of the workers that are done, by pid
        self._ticks: dict[int, int] = {}
        self._idle: set[int] = set()
        self._stacks: dict[int, Process] = {}  # what they showed
        self.stopped_for: Finding | None = None

    def update(self, results: Mapping[int, RankResult], children: Mapping[int, Child]) -> None:
        self._results, self._children = results, children
        self._logs.update()
        for log in self._logs.worlds:
            if log.world.gap:
                self._gang.job.warn(f"some collectives were not checked, since {log.world.gap}")

    async def finds_a_fault(self, deadline: float, excused: Collection[int]) -> bool:
        """`excused` have failed as expected, so the calls of their teardown may meet anything.

        Stacks are read only where they could matter, and not from a rank at work, which that can crash.
        """
        self._note_idleness()
        for log in self._logs.worlds:
            self._stacks = {pid: Process(pid, is_idle_in_torch=True) for pid in self._idle}
            suspect = findings.while_running(self._view(log), time.monotonic(), deadline, _is_caught)
            if suspect is None or any(map(suspect.involves, excused)):
                continue
            ranks = {rank: suspect.view.processes[rank] for rank in suspect.calls}
            if not await self.look_at(
                [one.pid for one in ranks.values() if one.is_inside or one.pid in self._idle]
            ):
                continue
            for rank, one in ranks.items():  # a wait for a device may spin
                call = suspect.calls[rank].call
                self._stacks.setdefault(one.pid, Process(one.pid, catching=_catching(call.file, call.line)))
            self.stopped_for = findings.while_running(self._view(log), time.monotonic(), deadline, _is_caught)
            if self.stopped_for:
                return True
        self._stacks = {}
        return False

    async def look_at(self, pids: Collection[int]) -> bool:
        """Says whether all have answered. A test may catch what its children raise, so their parents count too."""
        lines = {pid: list(self._ancestors(pid)) for pid in pids}
        everyone = list({*pids, *(one for line in lines.values() for one in line)})
        have_answered = await self._gang.ask_for_stacks(everyone, patience=0.3)
        self.read_stacks(pids)
        for pid, line in lines.items():
            frames = (frame for one in (pid, *line) for frame in stacks.users_lines(self._gang.stack_of(one)))
            found = max((_catching(*frame) for frame in frames), default=Catching.NO)
            self._stacks[pid] = replace(self._stacks[pid], catching=found)
        return have_answered

    def read_stacks(self, pids: Iterable[int]) -> None:
        """As they last wrote them."""
        self._stacks = {
            pid: Process(
                pid,
                is_idle_in_torch=stacks.is_in_torch(stack := self._gang.stack_of(pid)),
                has_other_threads=stacks.has_other_threads(stack),
            )
            for pid in pids
        }

    def is_waiting(self, pid: int) -> bool:
        """For its peers. Its stack must be fresh."""
        is_recorded = any(findings.is_waiting(view, rank) for view, rank in self._places(pid))
        return is_recorded or stacks.is_in_rendezvous(self._gang.stack_of(pid))

    def times_out_by_design(self, pid: int, deadline: float) -> bool:
        return any(findings.times_out_by_design(view, rank, deadline) for view, rank in self._places(pid))

    def evidence(self, results: Mapping[int, RankResult]) -> Evidence:
        """Call it once, when the step is over."""
        views = [self._view(log) for log in self._logs.worlds]
        for view in views:
            if all(process.has_finished for process in view.processes.values()):
                view.world.drain()
        return Evidence(views, results, time.monotonic(), _is_caught, self.stopped_for)

    def _places(self, pid: int) -> list[tuple[View, int]]:
        return [
            (self._view(log), rank)
            for log in self._logs.worlds
            for rank, ring in log.rings.items()
            if ring.joined.pid == pid and not ring.has_ended
        ]

    def _view(self, log: WorldLog) -> View:
        known, shells = {}, {worker.pid for worker in self._gang.workers if worker.task.command}
        for rank, ring in log.rings.items():
            pid, left = ring.joined.pid, log.world.ranks[rank].left
            result = self._results.get(ring.joined.parent if ring.joined.parent in shells else pid)
            line = [child for child in map(self._children.get, (pid, ring.joined.parent)) if child]
            line = [child for child in line if not child.ended or child.ended.code]
            known[rank] = replace(
                self._stacks.get(pid) or Process(pid),
                is_inside=ring.is_inside,
                has_finished=ring.has_ended or pid in self._results,
                has_failed=bool(left and left.handling)
                or (result is not None and result.fate not in (Fate.PASSED, Fate.SKIPPED))
                or any(child.noticed or child.signals or child.ended for child in line),
                is_noticed=any(child.noticed for child in line),
            )
        return View(log.world, known)

    def _note_idleness(self) -> None:
        pids = (
            ring.joined.pid for log in self._logs.worlds for ring in log.rings.values() if not ring.has_ended
        )
        earlier = self._ticks
        self._ticks = {process.pid: process.cpu_ticks for process in map(self._gang.look_up, pids) if process}
        self._idle = {
            pid for pid, ticks in self._ticks.items() if pid in earlier and ticks - earlier[pid] <= 1
        }

    def _ancestors(self, pid: int) -> Iterable[int]:
        workers = {worker.pid for worker in self._gang.workers}
        for _ in range(_MOST_ANCESTORS):
            process = self._gang.look_up(pid)
            if pid in workers or process is None or pid == 1:
                return
            pid = process.parent
            yield pid


def _is_caught(call: Call) -> bool:
    return _catching(call.file, call.line) is not Catching.NO


@functools.lru_cache(maxsize=256)
def _catching(file: str, line: int) -> Catching:
    try:
        return catching.around(ast.parse("".join(linecache.getlines(file))), line)
    except (SyntaxError, ValueError, RecursionError):
        return Catching.NO
