"""What is wrong with a world's calls, and whether that is certain enough to stop a test for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ci_lib.decisions.collectives.catching import Catching
from ci_lib.decisions.collectives.comparison import Difference, OddOneOut
from ci_lib.decisions.collectives.matching import Disagreement, Issued, World
from ci_lib.model.ipc.call_log import Call
from ci_lib.model.results.records import FailureKind

SETTLE_SECONDS = 2.0  # for the backend to raise an error of its own, which the test may expect
SHORT_SECONDS = 10.0  # a group's timeout that is no longer than this is always waited for


@dataclass(frozen=True)
class Process:
    """What is known of a rank besides its events."""

    pid: int
    is_inside: bool = False  # its last call or wait
    is_idle_in_torch: bool = False  # as when DDP waits in C++, where no event tells of it
    has_other_threads: bool = False  # in the user's code, which may yet make a call
    catching: Catching = Catching.NO  # by its own stack, and by those of the processes that started it
    has_finished: bool = False  # it will make no further call in this test
    has_failed: bool = False  # it raised or died, or the test ended it
    is_noticed: bool = False  # the test has learned that it failed


@dataclass(frozen=True)
class View:
    world: World
    processes: Mapping[int, Process]  # by rank; one that has not joined is absent


@dataclass(frozen=True)
class Finding:
    kind: FailureKind
    view: View
    calls: Mapping[int, Issued]  # by rank: those that disagree, or that wait
    culprits: Sequence[int]
    difference: Difference | None = None

    @property
    def at(self) -> float:
        return max(issued.call.at for issued in self.calls.values())

    @property
    def errors(self) -> list[str]:
        return [rank.error for rank in self.view.world.ranks.values() if rank.error]

    @property
    def error_at(self) -> float:
        return min(issued.channel.error_at for issued in self.calls.values())

    @property
    def has_error(self) -> bool:
        return self.error_at != float("inf")

    def involves(self, pid: int) -> bool:
        ranks = (self.view.processes.get(rank) for rank in (*self.calls, *self.culprits))
        return any(process and process.pid == pid for process in ranks)


IsCaught = Callable[[Call], bool]  # whether the call's own line is ready for an error


def while_running(view: View, now: float, deadline: float, is_caught: IsCaught) -> Finding | None:
    """A reason to stop the test now."""
    ranks, processes = view.world.ranks, view.processes
    for finding in _mismatches(view):
        if finding.has_error or now - finding.at < SETTLE_SECONDS:
            continue
        stuck = [rank for rank in finding.calls if _is_waiting(view, rank)]
        if all(_has_returned(view, issued) for issued in finding.calls.values()):
            return finding
        if stuck and not any(_may_get_an_error(view, finding.calls[rank], deadline) for rank in stuck):
            return finding
        has_moved_on = all(
            ranks[rank].last is not one or one.is_blocking for rank, one in finding.calls.items()
        )
        if not stuck and has_moved_on and not any(is_caught(one.call) for one in finding.calls.values()):
            return finding
    stall = _stall(view, _blocked(view))
    if stall is None or stall.has_error:
        return None
    is_settled = all(now - ranks[rank].last_at >= SETTLE_SECONDS for rank in (*stall.calls, *stall.culprits))
    may_go_on = any(
        processes[rank].has_other_threads or _may_get_an_error(view, issued, deadline)
        for rank, issued in stall.calls.items()
    )
    return stall if is_settled and not may_go_on else None


def of_a_pass(view: View, now: float, is_caught: IsCaught) -> Finding | None:
    """A fault that the test has not seen. One that it may have provoked and caught is none."""
    for finding in filter(None, (*_mismatches(view), _unanswered(view))):
        processes = view.processes.values()
        unproven = [issued.call for issued in finding.calls.values() if not _has_returned(view, issued)]
        if finding.has_error or any(process.is_noticed for process in processes):
            continue
        if unproven and any(process.has_failed for process in processes):
            continue
        if not any(is_caught(call) or now - call.at > call.timeout for call in unproven):
            return finding
    return None


def of_a_failure(view: View) -> list[Finding]:
    """What may explain it, the likeliest first."""
    blocked = _blocked(view)
    for number, rank in view.world.ranks.items():
        if failed := tuple(issued for issued in rank.failed if issued.missing):
            blocked[number] = failed
    mismatches = [finding for finding in _mismatches(view) if finding.at < finding.error_at]
    return [*mismatches, *filter(None, (_stall(view, blocked), _awaited(view, blocked)))]


def is_waiting(view: View, rank: int) -> bool:
    """For its peers."""
    return rank in _blocked(view)


def times_out_by_design(view: View, rank: int, deadline: float) -> bool:
    """Whether the rank waits for a timeout that its test may be about to catch."""
    return any(_times_out(view, issued, deadline) for issued in _blocked(view).get(rank, ()))


def _mismatches(view: View) -> list[Finding]:
    return [
        Finding(FailureKind.MISMATCH, view, one.calls, _odd_ones(one), one.difference)
        for one in view.world.disagreements()
    ]


def _odd_ones(disagreement: Disagreement) -> list[int]:
    """Nobody, if no value is more common than all others."""
    if not isinstance(disagreement.difference, OddOneOut):
        return []
    values = disagreement.difference.values
    (usual, most), (_, second) = Counter(values.values()).most_common(2)
    return [rank for rank, value in values.items() if value != usual] if most > second else []


def _is_waiting(view: View, rank: int) -> bool:
    process = view.processes[rank]
    return not process.has_finished and (process.is_inside or process.is_idle_in_torch)


def _has_returned(view: View, issued: Issued) -> bool:
    """Whether the call is known to have completed."""
    is_still_in_it = view.world.ranks[issued.rank].last is issued and view.processes[issued.rank].is_inside
    return issued.is_blocking and not issued.call.is_on_device and not is_still_in_it


def _may_get_an_error(view: View, issued: Issued, deadline: float) -> bool:
    return view.processes[issued.rank].catching is Catching.YES or _times_out(view, issued, deadline)


def _times_out(view: View, issued: Issued, deadline: float) -> bool:
    wait = view.world.ranks[issued.rank].wait
    began, seconds = (
        (wait.at, wait.timeout) if wait and wait.timeout else (issued.call.at, issued.call.timeout)
    )
    is_expected = seconds <= SHORT_SECONDS or view.processes[issued.rank].catching is not Catching.NO
    return is_expected and began + seconds < deadline


def _blocked(view: View) -> dict[int, tuple[Issued, ...]]:
    """For each rank that cannot go on, the open calls of which it needs at least one."""
    blocked = {}
    for number, process in view.processes.items():
        rank = view.world.ranks[number]
        calls = rank.awaited if process.is_inside else tuple(rank.open) if process.is_idle_in_torch else ()
        calls = (rank.held_by,) if rank.held_by else calls
        if calls and not process.has_finished and not view.world.gap:
            blocked[number] = calls
    return blocked


def _gone(view: View) -> set[int]:
    """Those that finished well. A failure has its own verdict."""
    return {
        rank for rank, process in view.processes.items() if process.has_finished and not process.has_failed
    }


def _stall(view: View, blocked: Mapping[int, Sequence[Issued]]) -> Finding | None:
    """The ranks that wait only for each other, or for ranks that have finished."""
    stuck, gone = set(blocked), _gone(view) - blocked.keys()
    needs = {rank: {other for issued in calls for other in issued.missing} for rank, calls in blocked.items()}
    while free := {rank for rank in stuck if not needs[rank] <= stuck | gone}:
        stuck -= free
    if not stuck:
        return None
    calls = {rank: blocked[rank][0] for rank in sorted(stuck)}
    if deserters := sorted(gone & {other for issued in calls.values() for other in issued.missing}):
        left = {rank: issued for rank, issued in calls.items() if set(issued.missing) & gone}
        return Finding(FailureKind.LEFT_PEERS, view, left, deserters)
    return Finding(FailureKind.DEADLOCK, view, calls, ())


def _unanswered(view: View) -> Finding | None:
    """A receive that is never waited for is only an offer."""
    gone = _gone(view)
    for issued in () if view.world.gap else view.world.open_calls():
        deserters = [rank for rank in issued.missing if rank in gone]
        is_offer = issued.call.kind == "recv" and not issued.is_blocking
        if deserters and issued.rank in gone and not is_offer and issued.channel.error_at == float("inf"):
            calls = {one.rank: one for one in (issued.slot or {}).values()}
            return Finding(FailureKind.NEVER_ANSWERED, view, calls, deserters)
    return None


def _awaited(view: View, blocked: Mapping[int, Sequence[Issued]]) -> Finding | None:
    """The ranks that others wait for, and that do not wait themselves."""
    firsts = {rank: calls[0] for rank, calls in sorted(blocked.items())}
    late = sorted(
        {other for issued in firsts.values() for other in issued.missing} - blocked.keys() - _gone(view)
    )
    calls = {rank: issued for rank, issued in firsts.items() if set(issued.missing) & set(late[:1])}
    return Finding(FailureKind.TIMED_OUT, view, calls, late) if late else None
