"""When to stop waiting for the ranks of a gang, and what each of them is then said to have done.

`decide` takes the state, one observation and the time. It returns the next state, and what to do.
A process without a rank counts as rank 0 here.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Union

from ci_lib.judging import stacks
from ci_lib.judging.joint_verdict import STOPPED, lost_its_peer
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.model.text import ending

PEER_SECONDS = 1.0  # what the others get once a rank has failed
_FINE = (Fate.PASSED, Fate.SKIPPED)


@dataclass(frozen=True)
class Limits:
    size: int
    timeout: float
    grace: float
    is_last: bool = False  # the gang ends after this, so a rank that has passed needs its peers no more
    debugged_rank: int | None = None  # it has the terminal, and no deadline holds


@dataclass(frozen=True)
class Progress:
    limits: Limits
    limit: float  # the seconds that `deadline` stands for
    deadline: float
    results: Mapping[int, RankResult] = field(default_factory=dict)
    raised: Mapping[int, Raised] = field(default_factory=dict)  # with no report so far
    done: frozenset[int] = frozenset()
    left: frozenset[int] = frozenset()  # they closed their connections while others were still at work
    failed_at: float = math.inf
    stood_still_at: float = -math.inf  # when a process was last stopped in a debugger
    cpu_ticks: int | None = None  # of the unfinished ranks, at the last sample
    busy_at: float = math.inf  # when a sample last found them at work
    outside_at: float = math.inf  # when a sample last found one outside a collective

    @property
    def unfinished(self) -> list[int]:
        return [rank for rank in range(self.limits.size) if rank not in self.done]

    def latest_result(self, rank: int) -> RankResult | None:
        """A failure in the teardown outranks an expected one in the test."""
        reported, raised = self.results.get(rank), self.raised.get(rank)
        return raised.result if raised and (reported is None or reported.is_expected_failure) else reported


@dataclass(frozen=True)
class Reported:
    result: RankResult
    is_done: bool = True  # if not, its teardown is still to come


@dataclass(frozen=True)
class Raised:
    """A rank has raised an exception on which pytest has not reported yet.

    With no result, it has not become a failure.
    """

    rank: int
    result: RankResult | None
    may_be_expected: bool = False


@dataclass(frozen=True)
class ProcessEnded:
    result: RankResult


@dataclass(frozen=True)
class NewLimit:
    seconds: float | None = None  # None: the usual one


@dataclass(frozen=True)
class Silence:
    """No message has come for a while."""


@dataclass(frozen=True)
class Debugged:
    """A process of the gang is stopped in a debugger. Every clock starts again."""


@dataclass(frozen=True)
class Sample:
    """This is what the unfinished ranks are doing."""

    cpu_ticks: int
    in_collective: bool = False  # all of them
    awaits_timeout: bool = False  # one of them does, and its test may catch that


@dataclass(frozen=True)
class Release:
    """Tell this finished rank to close its connections. A peer that waits for it then fails at once."""

    rank: int


@dataclass(frozen=True)
class Stop:
    """Give every unfinished rank this fate."""

    fate: Fate
    why: str


Observation = Union[Reported, Raised, ProcessEnded, NewLimit, Silence, Debugged, Sample]
Action = Union[Release, Stop]


def begin(limits: Limits, now: float) -> Progress:
    return Progress(limits, limits.timeout, now + limits.timeout)


def decide(state: Progress, seen: Observation, now: float) -> tuple[Progress, list[Action]]:
    if isinstance(seen, Reported):
        return _with_result(state, seen.result, seen.is_done, now), []
    if isinstance(seen, Raised):
        others = {rank: raised for rank, raised in state.raised.items() if rank != seen.rank}
        return replace(state, raised={**others, seen.rank: seen} if seen.result else others), []
    if isinstance(seen, ProcessEnded):
        was_told_to = seen.result.rank in state.left
        return state if was_told_to else _with_result(state, seen.result, True, now), []
    if isinstance(seen, NewLimit):
        limit = seen.seconds or state.limits.timeout
        return replace(state, limit=limit, deadline=now + limit), []
    if isinstance(seen, Debugged):
        deadline = max(state.deadline, now + state.limit)
        return replace(state, deadline=deadline, stood_still_at=now, cpu_ticks=None), []
    if isinstance(seen, Sample):
        return _after_sample(state, seen, now)
    if now < stop_at(state):
        return state, []
    if now >= _deadline(state):
        return state, [Stop(Fate.TIMED_OUT, f"timed out after {state.limit:g} s")]
    return state, [Stop(Fate.STOPPED, STOPPED)]


def stop_at(state: Progress) -> float:
    """Return the time at which silence ends the wait."""
    limits = state.limits
    if limits.debugged_rank in state.unfinished:
        return math.inf
    if limits.size == 1:
        return _deadline(state)
    # With every rank in its teardown, nobody is waiting for a failed one.
    patience = limits.grace if len(state.results) == limits.size else PEER_SECONDS
    unreported = (
        raised.result.at for raised in state.raised.values() if raised.result and not raised.may_be_expected
    )
    failed_at, raised_at = (
        max(at, state.stood_still_at) for at in (state.failed_at, min(unreported, default=math.inf))
    )
    return min(_deadline(state), failed_at + patience, raised_at + limits.grace)


def wants_sample(state: Progress) -> bool:
    """Say whether the unfinished ranks may be waiting for one that has finished well, or has failed as expected."""
    has_one = bool(state.done) or any(result.is_expected_failure for result in state.results.values())
    return (
        has_one
        and state.limits.size > 1
        and state.limits.debugged_rank is None
        and state.failed_at == math.inf
    )


def is_idle(state: Progress, cpu_ticks: int) -> bool:
    """A waiting process still wakes now and then, so each may use one tick between two samples."""
    return state.cpu_ticks is not None and 0 <= cpu_ticks - state.cpu_ticks <= len(state.unfinished)


def exit_result(rank: int | None, code: int, at: float, stack: str, by_exit_code: bool) -> RankResult:
    """`by_exit_code` says that the process is a program whose exit code is its result."""
    if by_exit_code and code >= 0:
        return RankResult(rank, Fate.FAILED if code else Fate.PASSED, ending(code) if code else "", at=at)
    return death(rank, code, at, stack, " before it finished" if code >= 0 else "")


def death(rank: int | None, code: int, at: float, stack: str, when: str = "") -> RankResult:
    message = ending(code) + when + stacks.place(stack)
    return RankResult(rank, Fate.DIED, message, stack, at=at, signal=max(0, -code))


def stopped_result(
    rank: int | None, earlier: RankResult | None, stop: Stop, stack: str, now: float, is_waiting: bool = False
) -> RankResult:
    """`earlier` is what the rank said before it hung, in its teardown or in a `finally`."""
    result = RankResult(rank, stop.fate, stop.why + stacks.place(stack), stack, at=now, is_waiting=is_waiting)
    if earlier is None:
        return result
    if earlier.is_expected_failure:  # its teardown may wait for peers that are still in the test
        return earlier if is_waiting else _followed_by(earlier, result)
    return _followed_by(earlier, result) if stop.fate is Fate.TIMED_OUT else earlier


def _deadline(state: Progress) -> float:
    return state.deadline if state.limits.debugged_rank is None else math.inf


def _with_result(state: Progress, result: RankResult, is_done: bool, now: float) -> Progress:
    rank, failed_at = result.rank or 0, state.failed_at
    if result.fate not in _FINE:
        earlier = state.latest_result(rank) if result.fate is Fate.DIED else state.results.get(rank)
        was_expected = any(other.is_expected_failure for other in state.results.values())
        is_excused = result.is_expected_failure or (was_expected and lost_its_peer(result))
        failed_at = failed_at if is_excused else min(failed_at, now)
        if earlier and earlier.fate in (Fate.FAILED, Fate.ERROR):
            result = (
                _followed_by(earlier, result) if result.fate is Fate.DIED else replace(result, at=earlier.at)
            )
    done = state.done | {rank} if is_done else state.done
    raised = {other: seen for other, seen in state.raised.items() if other != rank}
    return replace(
        state, results={**state.results, rank: result}, raised=raised, done=done, failed_at=failed_at
    )


def _followed_by(earlier: RankResult, later: RankResult) -> RankResult:
    """The rank's own account comes first."""
    message, detail = f"{earlier.message}; then {later.message}", f"{earlier.detail}\n\n{later.detail}"
    had_failed = earlier.fate not in _FINE
    return replace(
        later, message=message, detail=detail, at=earlier.at, place=earlier.place, had_failed=had_failed
    )


def _after_sample(state: Progress, sample: Sample, now: float) -> tuple[Progress, list[Action]]:
    was_idle, grace = is_idle(state, sample.cpu_ticks) and not sample.awaits_timeout, state.limits.grace
    busy_at = state.busy_at if was_idle else now
    outside_at = state.outside_at if was_idle and sample.in_collective else now
    idle, in_collective = now - busy_at, now - outside_at
    # Closing connections costs a fresh gang nothing. Any other gang ends with it, so there a pass stays.
    if state.limits.is_last and idle > PEER_SECONDS / 2:
        leaving = set(state.done)
    elif in_collective > PEER_SECONDS or idle > grace:
        leaving = {rank for rank in state.done if state.results[rank].fate is not Fate.PASSED}
    else:
        leaving = set()
    actions: list[Action] = [Release(rank) for rank in sorted(leaving - state.left)]
    if in_collective > grace + PEER_SECONDS:
        leaving = set(state.done)
        actions.append(Stop(Fate.TIMED_OUT, "waited for a rank that had finished"))
    left = state.left | leaving
    return replace(
        state, left=left, cpu_ticks=sample.cpu_ticks, busy_at=busy_at, outside_at=outside_at
    ), actions
