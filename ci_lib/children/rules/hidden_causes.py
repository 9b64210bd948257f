"""Whether an exception that no process gave as its result is the cause of a test's failure.

A thread may die while its process goes on. A rank may hold its exception while it tries again or tidies up,
and then meet a second one. What the test reports is then only that ranks waited for each other, or were cut off.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ci_lib.children.entries import Survived
from ci_lib.judging.joint_verdict import lost_its_peer
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import FailureKind, Fate, Outcome, RankResult, Verdict
from ci_lib.model.text import headline

_MOST_SHOWN = 8
_OWN_FAULTS = (FailureKind.RAISED, FailureKind.DIED, FailureKind.STRICT_XFAIL, FailureKind.NO_RESULT)


@dataclass(frozen=True)
class Hidden:
    entry: Survived
    process: RankResult  # what became of the process that it was raised in

    @property
    def result(self) -> RankResult:
        entry, process = self.entry, self.process
        name = f"{process.who}'s thread {entry.thread!r}" if entry.thread else process.child
        result = RankResult(process.rank, Fate.FAILED, entry.message, entry.detail, child=name, at=entry.at)
        return replace(result, is_waiting=entry.is_failed_wait, place=entry.place)


def revised(verdict: Verdict, hidden: Sequence[Hidden]) -> Verdict:
    hidden = sorted(hidden, key=lambda found: found.entry.at)
    threads = [found.result for found in hidden if found.entry.thread]
    if verdict.outcome is Outcome.PASSED:
        return _with_stranded_threads(verdict, hidden)
    if not verdict.outcome.is_bad or not verdict.ranks:
        return verdict
    first, is_symptom = verdict.ranks[0], _is_symptom(verdict)
    first_errors = list(_first_errors(verdict))
    causes = [result for result in (*threads, *first_errors) if is_symptom and _is_own(result)]
    if verdict.kind is FailureKind.TIMED_OUT:  # a rank may have failed before it hung
        causes = [result for result in causes if result.at <= first.at]
    # A rank that replays an example feeds its peers wrong values, so they may fail in any way.
    causes += (result for result in _replayed(hidden) if is_symptom or result.at < first.at)
    if cause := min(causes, key=lambda result: result.at, default=None):
        verdict = verdicts.led_by(cause, verdict)
    others = [thread for thread in threads if thread != cause and not lost_its_peer(thread)]
    others += (replace(error, child=f"{error.who}, earlier") for error in first_errors if error != cause)
    return replace(verdict, ranks=(*verdict.ranks, *others[:_MOST_SHOWN]))


def _is_symptom(verdict: Verdict) -> bool:
    return verdict.kind not in _OWN_FAULTS or not _is_own(verdict.ranks[0])


def _is_own(result: RankResult) -> bool:
    """Say whether the failure is the process's own, and not the end of a wait for another."""
    has_given_up = result.is_waiting and result.fate not in (Fate.STOPPED, Fate.TIMED_OUT)
    return not has_given_up and not lost_its_peer(result)


def _first_errors(verdict: Verdict) -> Iterator[RankResult]:
    """Yield the earlier exceptions of ranks that were then cut off or left waiting.

    An exception that all ranks have kept puts none of them out of step.
    """
    is_uneven = not all(result.first_error for result in verdict.ranks)
    for result in verdict.ranks:
        text = result.first_error
        first = replace(result, fate=Fate.FAILED, message=headline(text), detail=text)
        first = replace(first, output="", log="", is_waiting=False, place=result.first_place)
        is_cut_off = result.fate is Fate.LOST_PEER or not _is_own(result)
        if text and _is_own(first) and (is_cut_off or (result.is_waiting and is_uneven)):
            yield first


def _replayed(hidden: Sequence[Hidden]) -> Iterator[RankResult]:
    """Yield the failed examples. If its process has reported one itself, that is smaller, and so is preferred."""
    for found in hidden:
        process, kind = found.process, found.entry.message.partition(":")[0]
        if found.entry.thread or process.fate in (Fate.PASSED, Fate.SKIPPED) or not _is_own(found.result):
            continue
        is_told = process.fate is Fate.FAILED and _is_own(process) and kind in process.message
        yield replace(process, at=found.entry.at) if is_told else found.result


def _with_stranded_threads(verdict: Verdict, hidden: Sequence[Hidden]) -> Verdict:
    """Fail a pass if one rank's thread has died, and a peer's thread has then died waiting for a collective.

    Ranks whose threads make the collectives would otherwise all pass. Only recorded facts count here.
    """
    threads = [found for found in hidden if found.entry.thread and found.entry.is_rank]
    dead = next((found for found in threads if not found.entry.is_failed_wait), None)
    if dead is None or dead.process.xfail is not None:
        return verdict
    stranded = [
        replace(found.result, fate=Fate.LOST_PEER)
        for found in threads
        if found.entry.is_failed_wait and found.entry.pid != dead.entry.pid and found.entry.at > dead.entry.at
    ]
    return verdicts.failure(verdict.test, Outcome.FAILED, (dead.result, *stranded)) if stranded else verdict
