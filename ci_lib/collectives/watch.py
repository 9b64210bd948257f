"""Follows the collectives of a gang through one test. This file observes, and `collectives.rules` decides."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ci_lib.children.rules.deaths import Children
from ci_lib.collectives.reader import CallLogs, WorldLog
from ci_lib.collectives.rules import findings, stalls, wording
from ci_lib.collectives.rules.findings import Finding
from ci_lib.collectives.rules.stalls import Process, View
from ci_lib.collectives.rules.verdict import Evidence, revised
from ci_lib.judging import stacks
from ci_lib.judging.joint_verdict import STOPPED
from ci_lib.model.events import Note
from ci_lib.model.results.records import Fate, RankResult, Verdict
from ci_lib.watching import Snapshot, WatchedGang

_MOST_ANCESTORS = 8
_PARENT_SECONDS = 2.0  # for the parent of some ranks to answer, or to end them


class CollectiveWatch:
    """This `Watcher` stops a test whose ranks disagree about a call, or wait for each other in vain."""

    def __init__(
        self, gang: WatchedGang, logs: CallLogs, children: Children, emit: Callable[[Note], None]
    ) -> None:
        self._gang, self._logs, self._children, self._emit = gang, logs, children, emit
        self._began_at = time.monotonic()
        self._results: Mapping[int, RankResult] = {}  # of the workers that are done, by pid
        self._finished_at: dict[str, float] = {}  # by the name of the rank's log
        self._asked_at: dict[int, float] = {}  # the ranks' ancestors that have yet to say what they wait for
        self._notes: set[str] = set()
        self._left_to_a_parent: Finding | None = None
        self._patient_at = 0.0  # when an ancestor was last found in such a wait
        self.stopped_for: Finding | None = None

    def update(self, snapshot: Snapshot) -> None:
        self._results = {pid: snapshot.results[pid] for pid in snapshot.done}
        self._logs.update()
        for known in self._logs.worlds:
            if known.world.gap:
                self._emit(Note(f"some collectives were not checked, since {known.world.gap}", warning=True))

    async def reason_to_stop(self, snapshot: Snapshot) -> str:
        # These have failed as expected, so the calls of their teardown may meet anything.
        excused = [pid for pid, result in snapshot.results.items() if result.is_expected_failure]
        for view in map(self._view, self._logs.worlds):
            for finding, why_not in findings.while_running(view, time.monotonic(), snapshot.deadline):
                if any(map(finding.involves, excused)):
                    continue
                reason = why_not or self._parents_timeout(finding, snapshot.deadline)
                if reason == "":
                    self.stopped_for = finding
                    return STOPPED
                if reason and (note := wording.suspicion(finding, reason)) not in self._notes:
                    self._notes.add(note)
                    self._emit(Note(note))
                break
        return ""

    async def look_at(self, pids: Collection[int]) -> bool:
        """Ask for the stacks that `is_waiting` needs, and say whether all have come."""
        return await self._gang.ask_for_stacks(
            [pid for pid in pids if not self.is_in_a_call(pid)], patience=0.3
        )

    def is_waiting(self, pid: int) -> bool:
        """Say whether it waits for its peers. Only its stack shows that before a world exists, or with no record."""
        return self.is_in_a_call(pid) or stacks.is_in_rendezvous(self._gang.stack_of(pid))

    def times_out_by_design(self, pid: int, deadline: float) -> bool:
        now = time.monotonic()
        return any(
            findings.times_out_by_design(view, rank, now, deadline) for view, rank in self._places(pid)
        )

    def revised(
        self,
        verdict: Verdict,
        results: Mapping[int, RankResult],
        with_output: Callable[[], Sequence[RankResult]],
    ) -> Verdict:
        """Return the verdict as the records explain it, or else the very same object. This ends the test.

        `results` are by pid. `with_output` returns them in the same order, with what the processes have printed.
        """
        views = [replace(self._view(known), is_over=True) for known in self._logs.worlds]
        evidence = Evidence(views, results, time.monotonic(), self.stopped_for, self._left_to_a_parent)
        if revised(verdict, evidence) is not verdict:  # only now are the logs worth reading
            verdict = revised(verdict, replace(evidence, results=dict(zip(results, with_output()))))
        self._logs.end_test()
        return verdict

    def is_in_a_call(self, pid: int) -> bool:
        return any(stalls.awaited(view, rank) for view, rank in self._places(pid))

    def _parents_timeout(self, finding: Finding, deadline: float) -> str | None:
        """A test may start ranks that hang, and catch its own timeout. Return None until that is known."""
        now, answers = time.monotonic(), self._children.waits
        parents = {pid for rank in finding.calls for pid in self._ancestors(finding.view.processes[rank].pid)}
        for pid in parents - self._asked_at.keys():
            answers.pop(pid, None)
            self._asked_at[pid] = now if self._gang.ask_about_waits(pid) else 0.0
        if any(pid not in answers and now - self._asked_at[pid] < _PARENT_SECONDS for pid in parents):
            return None
        timeouts = [answers.pop(pid).raises_after for pid in parents if pid in answers]
        self._asked_at.clear()
        for seconds in timeouts:
            if 0 < seconds < deadline - self._began_at:
                self._left_to_a_parent, self._patient_at = finding, now
                return f"it may catch the timeout of {seconds:g} s with which it waits for these ranks"
        # Once it has caught that timeout, it needs a moment to end them.
        return None if now - self._patient_at < _PARENT_SECONDS else ""

    def _ancestors(self, pid: int) -> Iterator[int]:
        workers = {worker.pid for worker in self._gang.workers}
        for _ in range(_MOST_ANCESTORS):
            process = self._gang.look_up(pid)
            if pid in workers or process is None or process.parent == self._gang.keeper.pid:
                return
            yield (pid := process.parent)

    def _places(self, pid: int) -> list[tuple[View, int]]:
        return [
            (self._view(known), rank)
            for known in self._logs.worlds
            for rank, log in known.logs.items()
            if log.joined.pid == pid and not log.has_ended
        ]

    def _view(self, known: WorldLog) -> View:
        processes, shells = {}, {worker.pid for worker in self._gang.workers if worker.task.command}
        for rank, log in known.logs.items():
            pid, parent = log.joined.pid, log.joined.parent
            result = self._results.get(parent if parent in shells else pid)
            line = [child for child in map(self._children.by_pid.get, (pid, parent)) if child]
            line = [child for child in line if not child.ended or child.ended.code]
            if log.has_ended or pid in self._results:
                self._finished_at.setdefault(log.joined.log, time.monotonic())
            processes[rank] = Process(
                pid,
                self._finished_at.get(log.joined.log),
                has_left=log.has_ended,
                has_failed=(result is not None and result.fate not in (Fate.PASSED, Fate.SKIPPED))
                or any(child.noticed or child.signals or child.ended for child in line),
                is_noticed=any(child.noticed for child in line),
            )
        return View(known.world, processes)
