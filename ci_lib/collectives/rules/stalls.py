"""Which ranks wait for calls that can never complete.

A call can complete once its partners have started, or a rank that it lacks can still act. A rank can act if one
of its threads can. Whatever this does not reach is stuck. For a *certain* answer, every doubt counts as progress.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ci_lib.collectives.records import MAIN_THREAD
from ci_lib.collectives.rules.comparison import POINT_TO_POINT
from ci_lib.collectives.rules.matching import Issued, Rank, World, has_raised
from ci_lib.model.timers import SETTLE_SECONDS

_ROOTED = ("broadcast", "scatter", "reduce", "gather")


@dataclass(frozen=True)
class Process:
    """This is what is known of a rank besides its events."""

    pid: int
    finished_at: float | None = None  # when it was found to be through with this test
    has_left: bool = False  # it has closed its connections
    has_failed: bool = False  # it raised or died, or the test ended it
    is_noticed: bool = False  # the test has learned that it failed


@dataclass(frozen=True)
class View:
    world: World
    processes: Mapping[int, Process]  # by rank; one that has not joined is absent
    is_over: bool = False  # then a call that has raised may be what ended the test

    @property
    def gone(self) -> set[int]:
        """Return the ranks that finished well. A failure has its own verdict."""
        return {
            rank
            for rank, process in self.processes.items()
            if process.finished_at is not None and not process.has_failed
            if not ((left := self.world.ranks[rank].left) and left.handling)
        }


@dataclass(frozen=True)
class _State:
    """This is one rank's state, as far as it matters for progress."""

    is_free: bool = True  # it can act without any call completing
    waits: tuple[tuple[Issued, ...], ...] = ()  # it can act once all calls of one of these have completed
    held: tuple[Issued, ...] = ()  # its next call on the device would be queued behind these
    needs: tuple[Issued, ...] = ()  # the test cannot end well unless these complete
    is_still: bool = False  # none of its threads is at work


def certain(view: View, now: float) -> dict[int, Issued]:
    """Return the call at which each stuck rank is stuck."""
    return _stuck(view, {rank: _certain_state(view, rank, now) for rank in view.world.ranks}, is_certain=True)


def suspected(view: View) -> dict[int, Issued]:
    """Return where ranks are stuck if idle threads stay idle, and a device waits for the peers of every call."""
    states = {}
    for rank in view.world.ranks:
        needs = _likely_needs(view, rank)
        states[rank] = _State(not needs and rank not in view.gone, (needs,) if needs else (), needs=needs)
    return _stuck(view, states, is_certain=False)


def awaited(view: View, rank: int) -> Issued | None:
    """Return the earliest unanswered call that the rank seems to wait for."""
    calls = (
        issued for issued in _closure(_likely_needs(view, rank)) if issued.rank == rank and issued.missing
    )
    return min(calls, key=lambda issued: issued.call.number, default=None)


def waits_of(view: View, number: int) -> dict[int, tuple[Issued, ...]]:
    """Return the calls that each waiting thread of the rank waits for."""
    rank, waits = view.world.ranks[number], {}
    for thread, inside in rank.inside.items():
        waits[thread] = tuple(issued for issued in inside.calls if inside.wait or _blocks(view, issued))
    for thread in rank.sample.in_own_call if rank.sample else ():
        if (last := rank.last.get(thread)) and last.call.is_native and not last.channel.is_queued:
            waits.setdefault(thread, (last,))
        waits.setdefault(thread, ())
    for thread, calls in rank.blocked.items() if rank.sample else ():
        waits[thread] = (*waits.get(thread, ()), *calls)
    return waits


def _blocks(view: View, issued: Issued) -> bool:
    """Say whether a thread that is still inside the call waits for its answer.

    A device connects on first use. So once a peer is in any call on the same communicator, both may only be connecting.
    """
    peers = (inside for peer in issued.missing for inside in view.world.ranks[peer].inside.values())
    is_met = any(
        not inside.wait and _communicator(inside.calls[0]) == _communicator(issued) for inside in peers
    )
    return bool(issued.missing) and not (issued.channel.is_queued and is_met)


def _communicator(issued: Issued) -> object:
    """HCCL gives each pair of ranks one of its own for their plain sends and receives."""
    call, channel = issued.call, issued.channel
    is_of_a_pair = channel.backend == "hccl" and call.kind in POINT_TO_POINT and not call.batch
    return (channel, {issued.rank, issued.peer}) if is_of_a_pair else channel


def _on_device(rank: Rank) -> tuple[Issued, ...]:
    """Return the calls that a wait for the device would include. Native code waits for its own calls unseen."""
    native = (issued for issued in rank.last.values() if issued.call.is_native and issued.channel.is_queued)
    return (*(issued for calls in rank.streams.values() for issued in calls), *native)


def _likely_needs(view: View, number: int) -> tuple[Issued, ...]:
    rank, process = view.world.ranks[number], view.processes.get(number)
    if process is None or view.world.gap:
        return ()
    failed = tuple(issued for issued in rank.failed if issued.missing and view.is_over)
    if rank.was_refused:  # so it has waited for nobody, though a peer that has gone may be the reason
        failed = tuple(issued for issued in failed if view.gone.intersection(issued.missing))
    if process.finished_at is not None:
        return failed
    waits, sample = waits_of(view, number), rank.sample
    if MAIN_THREAD in waits or failed:
        return waits.get(MAIN_THREAD) or failed
    if sample and MAIN_THREAD in sample.native and _on_device(rank):
        return _on_device(rank)
    # A thread that only listens holds nobody up, unless the main thread waits for it.
    is_parked = sample and MAIN_THREAD not in (*sample.active, *sample.native)
    return tuple(
        issued for calls in waits.values() for issued in calls if is_parked or issued.call.kind != "recv"
    )


def _certain_state(view: View, number: int, now: float) -> _State:
    rank, process = view.world.ranks[number], view.processes.get(number)
    sample = rank.sample
    if process is None or view.world.gap:
        return _State()
    if process.finished_at is not None:
        is_settled = now - max(process.finished_at, rank.left.at if rank.left else 0) >= SETTLE_SECONDS
        is_alone = process.has_left or bool(sample and set(sample.active) <= {MAIN_THREAD})
        return _State(is_free=not (number in view.gone and is_settled and is_alone))
    if sample is None or sample.at - rank.still_since < SETTLE_SECONDS:
        return _State()
    waits = waits_of(view, number)
    active, native = set(sample.active) - waits.keys(), set(sample.native) - waits.keys()
    is_free = bool(active or native) or not waits or not all(waits.values())
    on_device = _on_device(rank) if native and not active else ()
    held = next(iter(rank.streams.values())) if on_device and len(rank.streams) == 1 else ()
    # The answer to a call with a future may start a callback, on a thread that does not exist yet.
    callbacks = (
        (issued,) for issued in rank.open.values() if issued.has_future and not issued.channel.is_queued
    )
    is_parked = MAIN_THREAD not in (*active, *native, *waits)
    needs = (
        issued
        for thread, calls in waits.items()
        for issued in calls
        if thread == MAIN_THREAD
        or issued.call.kind != "recv"
        or (is_parked and not is_free and len(waits) == 1)
    )
    return _State(is_free, (*waits.values(), *callbacks), held, (*needs, *on_device), not active)


def _stuck(view: View, states: Mapping[int, _State], is_certain: bool) -> dict[int, Issued]:
    if not any(state.needs for state in states.values()):
        return {}
    on_host = {issued for state in states.values() for calls in state.waits for issued in calls}
    pending = _closure([*on_host, *(issued for state in states.values() for issued in state.needs)])

    def can_answer(state: _State, issued: Issued) -> bool:
        can_act = state.is_free or any(map(pending.isdisjoint, state.waits))
        return can_act and (not issued.channel.is_queued or pending.isdisjoint(state.held))

    def can_complete(issued: Issued) -> bool:
        partners = issued.slot.values()
        if is_certain and issued.is_paired and not all(states[partner.rank].is_still for partner in partners):
            return True  # the order on a device is only inferred, so it never counts against a rank at work
        if is_certain and issued not in on_host and (_may_be_buffered(issued) or has_raised(partners)):
            return pending.isdisjoint(issued.after)
        have_started = all(pending.isdisjoint(partner.after) for partner in partners)
        return have_started and (
            issued.is_paired or any(can_answer(states[peer], issued) for peer in issued.missing)
        )

    in_order, size = sorted(pending, key=_paired_at), -1
    while size != (size := len(pending)):
        for issued in in_order:
            if issued in pending and can_complete(issued):
                pending.remove(issued)
    stuck = {}
    for rank, state in states.items():
        if own := [issued for issued in _closure(state.needs) & pending if issued.rank == rank]:
            stuck[rank] = min(own, key=lambda issued: issued.call.number)
    return stuck


def _paired_at(issued: Issued) -> float:
    return max((partner.call.at for partner in issued.slot.values()), default=0.0)


def _may_be_buffered(issued: Issued) -> bool:
    """A device may complete some calls before its peers have come. HCCL's sends wait for their receives."""
    kind, channel = issued.call.kind, issued.channel
    return channel.is_queued and (kind in _ROOTED or (kind == "send" and channel.backend != "hccl"))


def _closure(calls: Iterable[Issued]) -> set[Issued]:
    """Return these calls, and all those that must complete before they can."""
    found, todo = set(), list(calls)
    while todo:
        if (issued := todo.pop()) not in found:
            found.add(issued)
            todo += (earlier for partner in issued.slot.values() for earlier in partner.after)
    return found
