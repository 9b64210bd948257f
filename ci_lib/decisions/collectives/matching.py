"""Pairs up the calls of one world's ranks, as their backend would.

A call is *open* until every rank that must answer it has done so. Only open calls and each rank's last few
are kept, so memory does not grow with the length of a test.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from ci_lib.decisions.collectives.comparison import POINT_TO_POINT, Difference, compare, peer_of
from ci_lib.model.ipc.call_log import NOBODY, Call, Event, Gap, Group, Left, Raised, Wait

HISTORY = 5
MOST_OPEN_CALLS = 50_000
# A device may complete these before its peers have come.
_EAGER = ("send", "broadcast", "scatter", "reduce", "gather")


@dataclass(eq=False)
class Channel:
    """One backend of one group, as all its members share it."""

    name: str
    members: tuple[int, ...]
    error_at: float = float("inf")  # after an error, which the test may expect, its calls prove nothing
    takes_any: set[int] = field(default_factory=set)  # ranks that have received from any source


@dataclass(eq=False)
class Issued:
    rank: int
    call: Call
    channel: Channel
    earlier: tuple[tuple[Call, Channel], ...]  # the rank's last calls before this one
    is_blocking: bool = False
    slot: dict[Hashable, Issued] | None = None  # the calls that it pairs up with so far; None once complete

    @property
    def peer(self) -> int:
        return peer_of(self.call, self.channel.members)

    @property
    def missing(self) -> list[int]:
        """The ranks that have yet to answer. Of those for a receive from any source, one is enough."""
        if self.slot is None:
            return []
        if self.call.kind in POINT_TO_POINT and self.peer != NOBODY:
            return [self.peer]
        return [rank for rank in self.channel.members if rank != self.rank and rank not in self.slot]


@dataclass(frozen=True)
class Disagreement:
    calls: dict[int, Issued]
    difference: Difference


@dataclass(eq=False)
class Rank:
    channels: dict[int, Channel] = field(default_factory=dict)  # by serial
    recent: deque[tuple[Call, Channel]] = field(default_factory=lambda: deque(maxlen=HISTORY))
    last: Issued | None = None  # of its main thread
    wait: Wait | None = None  # if one has followed that call
    open: dict[Issued, None] = field(default_factory=dict)
    # A device runs its calls in order, though the process does not wait for it.
    held_by: Issued | None = None
    queued: deque[Issued] = field(default_factory=deque)
    error: str = ""  # the first that a call or a wait raised
    failed: tuple[Issued, ...] = ()  # the open calls that this error may have come from
    left: Left | None = None
    last_at: float = 0.0

    @property
    def awaited(self) -> tuple[Issued, ...]:
        """The open calls that the main thread may be waiting for, given that it is in a call or a wait."""
        if self.wait and not self.wait.is_for_last_call:
            return tuple(self.open)
        return (self.last,) if self.last and self.last in self.open else ()


class World:
    def __init__(self, size: int) -> None:
        self.ranks = {rank: Rank() for rank in range(size)}
        self.gap = ""  # why this world can no longer be judged
        self._channels: dict[Hashable, Channel] = {}
        self._queues: dict[Hashable, _Queue] = {}
        self._disagreements: dict[Channel, Disagreement] = {}  # the first on each

    def record(self, number: int, event: Event) -> None:
        rank = self.ranks[number]
        if isinstance(event, Group):
            channel = self._channels.setdefault(event[1:], Channel(event.name, event.members))
            rank.channels[event.serial] = channel
            return
        rank.last_at = event.at
        if isinstance(event, Left):
            rank.left = event
        elif self.gap:
            pass
        elif isinstance(event, Call):
            self._issue(number, event)
        elif isinstance(event, Wait):
            rank.wait = event
            if event.is_for_last_call and rank.last:
                rank.last.is_blocking = True
                self._hold(rank.last)
        elif isinstance(event, Raised):
            self._fail(rank, event)
        elif isinstance(event, Gap):
            self.gap = event.why

    def disagreements(self) -> list[Disagreement]:
        """Also among calls that still wait for another rank. The earliest comes first."""
        found = dict(self._disagreements)
        for queue in self._queues.values():
            for slot in queue.slots:
                if len(slot) < 2:
                    break
                if disagreement := _disagreement(slot):
                    found.setdefault(next(iter(slot.values())).channel, disagreement)
                    break
        return sorted(found.values(), key=lambda one: max(issued.call.at for issued in one.calls.values()))

    def open_calls(self) -> Iterator[Issued]:
        return (issued for rank in self.ranks.values() for issued in rank.open)

    def drain(self) -> None:
        """The ranks have finished, so their devices were not held up after all: streams may overtake."""
        while held := [rank for rank in self.ranks.values() if rank.held_by]:
            held[0].held_by = None
            self._advance(held[0])

    def forget_findings(self) -> None:
        """Ranks may serve many tests, as a fixture's pool does. One test's fault is not the next one's."""
        self._disagreements.clear()
        for rank in self.ranks.values():
            rank.error, rank.failed = "", ()

    def _issue(self, number: int, call: Call) -> None:
        rank = self.ranks[number]
        issued = Issued(number, call, rank.channels[call.group], tuple(rank.recent), call.is_sync)
        rank.recent.append((call, issued.channel))
        if call.is_on_main_thread:
            rank.last, rank.wait = issued, None
        if call.is_on_main_thread and call.is_on_device:
            rank.queued.append(issued)
            self._advance(rank)
        else:
            self._advance(*self._pair(issued))
        if len(rank.open) + len(rank.queued) > MOST_OPEN_CALLS:
            self.gap = (
                f"rank {number} has more than {MOST_OPEN_CALLS} calls that no recorded rank has answered"
            )

    def _hold(self, issued: Issued) -> None:
        call, rank = issued.call, self.ranks[issued.rank]
        is_ordered = call.is_on_device and call.is_on_main_thread and call.kind not in _EAGER
        if is_ordered and issued.is_blocking and issued in rank.open:
            rank.held_by = issued

    def _advance(self, *ranks: Rank) -> None:
        free = list(ranks)
        while free:
            rank = free.pop()
            while rank.queued and not rank.held_by:
                free += self._pair(rank.queued.popleft())

    def _pair(self, issued: Issued) -> list[Rank]:
        """Returns the ranks whose devices this sets free."""
        call, channel = issued.call, issued.channel
        if call.kind == "recv" and call.peer == NOBODY and issued.rank not in channel.takes_any:
            self._take_any(issued)
        key, role, size = _queue_for(issued)
        queue = self._queues.get(key) or self._queues.setdefault(key, _Queue())
        slot = issued.slot = queue.add(role, issued)
        self.ranks[issued.rank].open[issued] = None
        if len(slot) < size:
            self._hold(issued)
            return []
        queue.pop()
        if not queue.slots:
            del self._queues[key]
        if channel not in self._disagreements and (disagreement := _disagreement(slot)):
            self._disagreements[channel] = disagreement
        freed = []
        for one in slot.values():
            rank, one.slot = self.ranks[one.rank], None
            del rank.open[one]
            if rank.held_by is one:
                rank.held_by = None
                freed.append(rank)
        return freed

    def _take_any(self, receive: Issued) -> None:
        """Which send meets which of this rank's receives is now unknown, so they are only counted."""
        moved = [
            issued
            for issued in self.open_calls()
            if issued.channel is receive.channel and issued.call.kind in POINT_TO_POINT
            if _destination(issued) == receive.rank
        ]
        for issued in moved:
            self._queues.pop(_queue_for(issued)[0], None)
        receive.channel.takes_any.add(receive.rank)
        for issued in moved:
            self._pair(issued)

    def _fail(self, rank: Rank, raised: Raised) -> None:
        is_placed = raised.is_on_main_thread and (not rank.wait or rank.wait.is_for_last_call)
        for channel in [rank.last.channel] if is_placed and rank.last else rank.channels.values():
            channel.error_at = min(channel.error_at, raised.at)
        if not rank.error:
            rank.error, rank.failed = raised.error, rank.awaited if is_placed else tuple(rank.open)


class _Queue:
    """The n-th call in each role goes to the n-th slot."""

    def __init__(self) -> None:
        self.slots: deque[dict[Hashable, Issued]] = deque()
        self._popped = 0
        self._added: dict[Hashable, int] = {}

    def add(self, role: Hashable, issued: Issued) -> dict[Hashable, Issued]:
        number = self._added.get(role, 0)
        self._added[role] = number + 1
        if number - self._popped == len(self.slots):
            self.slots.append({})
        slot = self.slots[number - self._popped]
        slot[role] = issued
        return slot

    def pop(self) -> None:
        self.slots.popleft()
        self._popped += 1


def _queue_for(issued: Issued) -> tuple[Hashable, Hashable, int]:
    """The queue's key, the call's role in it, and how many roles there are."""
    call, channel = issued.call, issued.channel
    if call.kind not in POINT_TO_POINT:
        return channel, issued.rank, len(channel.members)
    source, destination = issued.rank if call.kind == "send" else issued.peer, _destination(issued)
    return (
        (channel, NOBODY if destination in channel.takes_any else source, destination, call.tag),
        call.kind,
        2,
    )


def _destination(issued: Issued) -> int:
    return issued.peer if issued.call.kind == "send" else issued.rank


def _disagreement(slot: dict[Hashable, Issued]) -> Disagreement | None:
    first = next(iter(slot.values()))
    channel = first.channel
    if first.call.kind in POINT_TO_POINT and _destination(first) in channel.takes_any:
        return None
    difference = compare({one.rank: one.call for one in slot.values()}, channel.members)
    return Disagreement({one.rank: one for one in slot.values()}, difference) if difference else None
