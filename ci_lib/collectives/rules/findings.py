"""What is wrong with a world's calls, and whether that is certain enough to stop a test for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ci_lib.collectives.rules import stalls
from ci_lib.collectives.rules.comparison import POINT_TO_POINT, Difference, OddOneOut
from ci_lib.collectives.rules.matching import Disagreement, Issued, has_raised
from ci_lib.collectives.rules.stalls import View
from ci_lib.model.results.records import FailureKind
from ci_lib.model.timers import SETTLE_SECONDS

_ERROR_SECONDS = 2.0  # for the backend to raise an error of its own, which the test may expect


@dataclass(frozen=True)
class Finding:
    kind: FailureKind
    view: View
    calls: Mapping[int, Issued]  # by rank: those that disagree, or that wait
    culprits: Sequence[int]
    difference: Difference | None = None
    # In a deadlock, whom each rank waits for.
    awaited: Mapping[int, Sequence[int]] = field(default_factory=dict)

    @property
    def at(self) -> float:
        return max(issued.call.at for issued in self.calls.values())

    @property
    def errors(self) -> list[str]:
        return [rank.error for rank in self.view.world.ranks.values() if rank.error]

    @property
    def has_error(self) -> bool:
        """Say whether the program got an error from one of these calls, or abandoned one after an error."""
        calls = self.calls.values()
        return has_raised(calls) or any(_is_abandoned(self.view, issued) for issued in calls)

    def involves(self, pid: int) -> bool:
        ranks = (self.view.processes.get(rank) for rank in (*self.calls, *self.culprits))
        return any(process and process.pid == pid for process in ranks)


def while_running(view: View, now: float, deadline: float) -> Iterator[tuple[Finding, str]]:
    """Yield each fault, with the reason why the test should go on. With no reason, it should stop."""
    for finding in _mismatches(view):
        unproven = [issued for issued in finding.calls.values() if not issued.has_completed]
        # On the host, an error is still to come for a call that nobody has waited for yet.
        is_due = all(issued.channel.is_queued or issued.call.is_native for issued in unproven)
        is_due = is_due or any(_is_entered(view, issued) for issued in unproven)
        if is_due and not finding.has_error and now - finding.at >= _ERROR_SECONDS:
            yield finding, _timeout_to_come(view, unproven, now, deadline)
    if stall := _stall(view, stalls.certain(view, now)):
        yield stall, _timeout_to_come(view, list(stall.calls.values()), now, deadline)
    elif stall := _stall(view, stalls.suspected(view)):
        ranks = (view.world.ranks[rank] for rank in (*stall.calls, *stall.culprits))
        if not stall.has_error and all(now - rank.still_since >= 2 * SETTLE_SECONDS for rank in ranks):
            yield stall, "another thread or stream may still make the missing call"


def of_a_pass(view: View, now: float) -> Finding | None:
    """Return a fault that the test has not seen. One whose error it has caught is none."""
    processes = view.processes.values()
    for finding in (*_mismatches(view), *_unanswered(view)):
        unproven = [issued for issued in finding.calls.values() if not issued.has_completed]
        if finding.has_error or any(process.is_noticed for process in processes):
            continue
        if unproven and any(process.has_failed for process in processes):
            continue
        if not any(_may_have_raised_unseen(view, issued, now) for issued in finding.calls.values()):
            return finding
    return None


def of_a_failure(view: View) -> list[Finding]:
    """List what may explain it, the likeliest first."""
    mismatches = [
        finding
        for finding in _mismatches(view)
        if all(finding.at < issued.channel.failed_at for issued in finding.calls.values())
        or not finding.has_error
    ]
    mismatches.sort(key=lambda finding: finding.has_error)
    return [*mismatches, *filter(None, (_stall(view, stalls.suspected(view)), _late(view)))]


def times_out_by_design(view: View, rank: int, now: float, deadline: float) -> bool:
    """Say whether the rank waits for a timeout that its test may be about to catch."""
    issued = stalls.awaited(view, rank)
    return bool(issued and _timeout_to_come(view, [issued], now, deadline))


def _mismatches(view: View) -> list[Finding]:
    return [
        Finding(FailureKind.MISMATCH, view, found.calls, _odd_ones(found), found.difference)
        for found in view.world.disagreements()
    ]


def _odd_ones(disagreement: Disagreement) -> list[int]:
    """Return nobody, if no value is more common than all others."""
    if not isinstance(disagreement.difference, OddOneOut):
        return []
    values = disagreement.difference.values
    (usual, most), (_, second) = Counter(values.values()).most_common(2)
    return [rank for rank, value in values.items() if value != usual] if most > second else []


def _is_entered(view: View, issued: Issued) -> bool:
    return any(issued in calls for calls in stalls.waits_of(view, issued.rank).values())


def _is_abandoned(view: View, issued: Issued) -> bool:
    has_failed = issued.channel.failed_at != float("inf")
    return has_failed and not issued.has_completed and not _is_entered(view, issued)


def _may_have_raised_unseen(view: View, issued: Issued, now: float) -> bool:
    """Native code, a future and a device can each hand on an error without a recorded wait."""
    is_native = issued.call.is_native and not issued.channel.is_queued
    has_lost_a_peer = any(view.processes[peer].has_left for peer in issued.missing if peer in view.processes)
    if (is_native and issued.missing) or (issued.has_future and has_lost_a_peer):
        return True
    return (
        is_native or issued.has_future or issued.channel.is_queued
    ) and now - issued.call.at > issued.call.timeout


def _timeout_to_come(view: View, calls: Sequence[Issued], now: float, deadline: float) -> str:
    """The test may catch the error, so a timeout before its limit is waited for, unless it is long overdue."""
    for issued in calls:
        inside = view.world.ranks[issued.rank].inside.values()
        wait = next((thread.wait for thread in inside if issued in thread.calls), None)
        began, seconds = wait.at if wait else issued.call.at, (wait and wait.timeout) or issued.call.timeout
        if began + seconds < deadline and now < began + 2 * seconds + _ERROR_SECONDS:
            return f"it may catch the timeout of {seconds:g} s on rank {issued.rank}"
    return ""


def _stall(view: View, stuck: Mapping[int, Issued]) -> Finding | None:
    gone = view.gone - stuck.keys()
    if left := {rank: issued for rank, issued in stuck.items() if gone.intersection(issued.missing)}:
        leavers = gone.intersection(peer for issued in left.values() for peer in issued.missing)
        return Finding(FailureKind.LEFT_PEERS, view, left, sorted(leavers))
    awaited = {
        rank: issued.missing or sorted({partner.rank for partner in issued.slot.values()} - {rank})
        for rank, issued in stuck.items()
    }
    return Finding(FailureKind.DEADLOCK, view, stuck, (), awaited=awaited) if stuck else None


def _unanswered(view: View) -> Iterator[Finding]:
    gone = view.gone
    for issued in () if view.world.gap else view.world.open_calls():
        kind, leavers = issued.call.kind, [rank for rank in issued.missing if rank in gone]
        # A receive that the test does not wait for is only an offer, and a device makes a group without its peers.
        is_optional = (kind == "recv" and not issued.is_awaited) or kind == "new_group"
        # Receives from any source are only counted.
        was_answered = kind in POINT_TO_POINT and issued.has_completed
        if leavers and issued.rank in gone and not is_optional and not was_answered:
            calls = {partner.rank: partner for partner in issued.slot.values()}
            yield Finding(FailureKind.NEVER_ANSWERED, view, calls, leavers)


def _late(view: View) -> Finding | None:
    """Find the ranks that others wait for, and that do not wait themselves."""
    waiting = {rank: issued for rank in view.world.ranks if (issued := stalls.awaited(view, rank))}
    late = sorted(
        {peer for issued in waiting.values() for peer in issued.missing} - waiting.keys() - view.gone
    )
    calls = {rank: issued for rank, issued in waiting.items() if set(issued.missing) & set(late[:1])}
    return Finding(FailureKind.TIMED_OUT, view, calls, late) if late else None
