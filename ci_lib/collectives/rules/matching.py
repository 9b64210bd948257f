"""Pairs up the calls of one world's ranks, as their backend would.

A rank's calls on one group take their places in the order issued, from whichever thread. A call is *open* until
every rank that must answer it has done so. Only open calls and recent ones are kept, so memory does not grow
with the length of a test.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from ci_lib.collectives import records
from ci_lib.collectives.records import MAIN_THREAD, NOBODY, Call, Event, Wait
from ci_lib.collectives.rules.comparison import POINT_TO_POINT, Difference, compare, peer_of
from ci_lib.model.timers import SETTLE_SECONDS

HISTORY = 4
RECENT_CALLS = 2048  # about what a device can queue, so an older call has run if it has been answered
MOST_OPEN_CALLS = 50_000  # while a rank is not recorded, and so seems to answer none
_MOST_DISAGREEMENTS = 16


@dataclass(eq=False)
class Channel:
    """A channel is one backend of one group, which all its members share."""

    name: str
    backend: str
    members: tuple[int, ...]
    is_queued: bool
    failed_at: float = math.inf  # when a wait first raised. Programs abandon their other calls after that.
    takes_any: set[int] = field(default_factory=set)  # ranks that have received from any source


@dataclass(eq=False)
class Issued:
    rank: int
    call: Call
    channel: Channel
    earlier: tuple[tuple[Call, Channel], ...]  # the rank's last calls before this one
    slot: dict[Hashable, Issued] = field(default_factory=dict)  # itself, and the calls that it pairs up with
    after: tuple[Issued, ...] = ()  # the rank's calls that its device must finish first
    is_paired: bool = False
    is_awaited: bool = False  # by the main thread
    has_future: bool = False
    has_completed: bool = False  # a wait has proved it
    has_raised: bool = False

    @property
    def peer(self) -> int:
        return peer_of(self.call, self.channel.members)

    @property
    def missing(self) -> list[int]:
        """List the ranks that have yet to answer. For a receive from any source, one of them is enough."""
        if self.is_paired:
            return []
        if self.call.kind in POINT_TO_POINT and self.peer != NOBODY:
            return [self.peer]
        return [rank for rank in self.channel.members if rank != self.rank and rank not in self.slot]


@dataclass(frozen=True)
class Disagreement:
    calls: dict[int, Issued]
    difference: Difference


@dataclass(frozen=True)
class Inside:
    """A thread is in these calls, or in a wait for them."""

    calls: tuple[Issued, ...]
    wait: Wait | None = None


@dataclass(eq=False)
class Rank:
    channels: dict[int, Channel] = field(default_factory=dict)  # by serial
    recent: deque[tuple[Call, Channel]] = field(default_factory=lambda: deque(maxlen=HISTORY))
    calls: dict[int, Issued] = field(default_factory=dict)  # the recent ones, by number
    open: dict[int, Issued] = field(default_factory=dict)
    last: dict[int, Issued] = field(default_factory=dict)  # by thread
    inside: dict[int, Inside] = field(default_factory=dict)  # by thread
    streams: dict[int, tuple[Issued, ...]] = field(default_factory=dict)  # the calls that each waits for
    links: dict[Hashable, list[Issued]] = field(default_factory=dict)  # the last batch on each communicator
    sample: records.Sample | None = None  # of its threads, if no other event has come since
    blocked: dict[int, tuple[Issued, ...]] = field(default_factory=dict)  # by thread, as that sample says
    still_since: float = 0.0  # when it last wrote an event, or its threads last changed their states
    error: str = ""  # the first that a call or a wait raised
    failed: tuple[Issued, ...] = ()  # the calls that this error came from
    was_refused: bool = False  # they raised at once
    left: records.Left | None = None

    def find(self, numbers: Iterable[int]) -> tuple[Issued, ...]:
        return tuple(filter(None, (self.calls.get(number) or self.open.get(number) for number in numbers)))

    def handed_over(self, thread: int, at: float) -> tuple[Issued, ...]:
        """Return the call that the thread was making at that time, with the rest of its batch."""
        known = [issued for issued in {**self.open, **self.calls}.values() if issued.call.thread == thread]
        last = max(
            (issued for issued in known if issued.call.at <= at),
            key=lambda issued: issued.call.at,
            default=None,
        )
        if last is None or not last.channel.is_queued:
            return ()
        return (
            tuple(issued for issued in known if issued.call.batch == last.call.batch)
            if last.call.batch
            else (last,)
        )

    def take_stalls(self, sample: records.Sample) -> None:
        """The device's own word adds the order that events make, and the waits that leave no record."""
        self.blocked = {}
        for thread, at, running_thread, running_at in sample.stalls:
            blockers = self.handed_over(running_thread, running_at)
            if blockers and not at:
                self.blocked[thread] = blockers
            for issued in self.handed_over(thread, at) if at else ():
                if issued not in blockers:  # one call may be several on the device
                    issued.after = tuple(dict.fromkeys((*issued.after, *blockers)))

    def forget_order(self) -> None:
        """Note that the device has got through its calls, whatever their order seemed to say."""
        self.streams, self.links = dict.fromkeys(self.streams, ()), {}

    def hold(self, stream: int, calls: tuple[Issued, ...]) -> None:
        """Make later work on the stream wait for these calls, and so for all that they wait for."""
        implied = {earlier for issued in calls for earlier in (issued, *issued.after)}
        kept = (issued for issued in self.streams.get(stream, ()) if issued not in implied)
        self.streams[stream] = (*kept, *calls)[-RECENT_CALLS:]


class World:
    def __init__(self, size: int) -> None:
        self.ranks = {rank: Rank() for rank in range(size)}
        self.gap = ""  # why this world can no longer be judged
        self._channels: dict[Hashable, Channel] = {}
        self._queues: dict[Hashable, _Queue] = {}
        self._disagreements: list[Disagreement] = []

    def record(self, number: int, event: Event) -> None:
        rank = self.ranks[number]
        if isinstance(event, records.Sample):
            if rank.sample and _states(rank, event) != _states(rank, rank.sample):
                rank.still_since = event.at
            if rank.sample is None or event.stalls != rank.sample.stalls:
                rank.take_stalls(event)
            rank.sample = event
            return
        rank.sample, rank.still_since = None, event.at
        if isinstance(event, records.Left):
            rank.left = event
        elif self.gap:
            pass
        elif isinstance(event, Call):
            self._issue(number, event)
        elif isinstance(event, Wait):
            rank.inside[event.thread] = Inside(calls := rank.find(event.calls), event)
            for issued in calls:
                issued.is_awaited |= event.thread == MAIN_THREAD
            if event.stream != NOBODY:
                rank.hold(event.stream, calls)
        elif isinstance(event, records.Returned):
            if (inside := rank.inside.pop(event.thread, None)) and inside.wait:
                for issued in inside.calls:
                    issued.has_completed = not issued.channel.is_queued
                    if issued.channel.is_queued and issued.call.kind == "barrier":  # its wait blocks the host
                        rank.forget_order()
        elif isinstance(event, records.Raised):
            self._fail(rank, event)
        elif isinstance(event, records.FutureTaken):
            for issued in rank.find(event.calls):
                issued.has_future = True
        elif isinstance(event, records.Group):
            rank.channels[event.serial] = self._channels.setdefault(event[2:], Channel(*event[2:]))
        else:
            self.gap = event.why

    def disagreements(self) -> list[Disagreement]:
        """List them, also among calls that still wait for another rank. The earliest comes first."""
        incomplete = (_disagreement(queue.slots[0]) for queue in self._queues.values())
        found = [*self._disagreements, *filter(None, incomplete)]
        return sorted(found, key=lambda found: max(issued.call.at for issued in found.calls.values()))

    def open_calls(self) -> Iterator[Issued]:
        return (issued for rank in self.ranks.values() for issued in rank.open.values())

    def forget_findings(self) -> None:
        """Ranks may serve many tests, as a fixture's pool does. One test's fault is not the next one's."""
        self._disagreements.clear()
        for rank in self.ranks.values():
            rank.error, rank.failed = "", ()
            rank.forget_order()

    def _issue(self, number: int, call: Call) -> None:
        rank = self.ranks[number]
        channel = rank.channels[call.group]
        issued = rank.calls[call.number] = rank.last[call.thread] = Issued(
            number, call, channel, (*rank.recent,)
        )
        rank.recent.append((call, channel))
        inside = rank.inside.get(call.thread) if call.batch else None
        rank.inside[call.thread] = Inside((*inside.calls, issued) if inside else (issued,))
        if channel.is_queued:
            _queue_on_device(rank, issued)
        if call.kind == "recv" and call.peer == NOBODY and number not in channel.takes_any:
            # Which send meets which receive is now unknown, so they are only counted.
            channel.takes_any.add(number)
            self._pair_again(channel, ())
        self._pair(issued)
        if len(rank.calls) > RECENT_CALLS:
            old = rank.calls.pop(next(iter(rank.calls)))
            old.after, old.slot = (), {} if old.is_paired else old.slot
        if len(rank.open) > MOST_OPEN_CALLS and not all(
            self.ranks[peer].still_since for peer in issued.missing
        ):
            self.gap = f"rank {number} has made {MOST_OPEN_CALLS} calls to ranks that are not recorded"

    def _pair(self, issued: Issued) -> None:
        key, role, size = _queue_for(issued)
        queue = self._queues.get(key) or self._queues.setdefault(key, _Queue())
        issued.slot, issued.is_paired = queue.add(role, issued), False
        self.ranks[issued.rank].open[issued.call.number] = issued
        if len(issued.slot) < size:
            return
        queue.pop()
        if not queue.slots:
            del self._queues[key]
        for partner in issued.slot.values():
            partner.is_paired = True
            del self.ranks[partner.rank].open[partner.call.number]
        if disagreement := _disagreement(issued.slot):
            unexplained = (known for known in self._disagreements if not has_raised(known.calls.values()))
            if len(list(unexplained)) < _MOST_DISAGREEMENTS:
                self._disagreements.append(disagreement)

    def _pair_again(self, channel: Channel, refused: Iterable[Issued]) -> None:
        """Pair the channel's open calls anew. A refused call gives up its place, and its partners open again."""
        calls = {issued for issued in self.open_calls() if issued.channel is channel}
        for issued in refused:
            calls.update(issued.slot.values())
            self.ranks[issued.rank].open.pop(issued.call.number, None)
        self._queues = {key: queue for key, queue in self._queues.items() if queue.channel is not channel}
        for issued in sorted(calls.difference(refused), key=lambda issued: issued.call.number):
            self._pair(issued)

    def _fail(self, rank: Rank, raised: records.Raised) -> None:
        inside = rank.inside.pop(raised.thread, None)
        if not (inside and inside.calls):
            return
        channel = inside.calls[0].channel
        for issued in inside.calls:
            issued.has_raised = True
        if inside.wait:
            channel.failed_at = min(channel.failed_at, raised.at)
        else:
            if disagreement := _disagreement(inside.calls[0].slot):
                self._disagreements.append(disagreement)
            self._pair_again(channel, inside.calls)
        if not rank.error:
            call = inside.calls[0].call
            rank.error, rank.failed = raised.error, inside.calls
            rank.was_refused = not inside.wait and raised.at - call.at < min(call.timeout, SETTLE_SECONDS)


class _Queue:
    """The n-th call in each role goes to the n-th slot."""

    def __init__(self) -> None:
        self.slots: deque[dict[Hashable, Issued]] = deque()
        self._popped = 0
        self._added: dict[Hashable, int] = {}

    @property
    def channel(self) -> Channel:
        return next(iter(self.slots[0].values())).channel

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


def has_raised(calls: Iterable[Issued]) -> bool:
    return any(issued.has_raised for issued in calls)


def _queue_on_device(rank: Rank, issued: Issued) -> None:
    """A call runs after those that its stream waits for, and after the last one on its communicator."""
    call = issued.call
    has_own_link = call.kind in POINT_TO_POINT and not call.batch
    link = (issued.channel, issued.peer if has_own_link else NOBODY)
    last = rank.links.get(link, [])
    if call.batch and last and last[0].call.batch == call.batch:
        issued.after = last[0].after
        last.append(issued)
    else:
        issued.after, rank.links[link] = (*rank.streams.setdefault(call.stream, ()), *last), [issued]
    if call.is_sync:
        rank.hold(call.stream, (issued,))


def _states(rank: Rank, sample: records.Sample) -> list[object]:
    kinds = (sample.active, sample.native, sample.in_own_call)
    return [*(set(threads) - rank.inside.keys() for threads in kinds), sample.stalls]


def _queue_for(issued: Issued) -> tuple[Hashable, Hashable, int]:
    """Return the queue's key, the call's role in it, and how many roles there are."""
    call, channel = issued.call, issued.channel
    if call.kind not in POINT_TO_POINT:
        return channel, issued.rank, len(channel.members)
    source, destination = issued.rank if call.kind == "send" else issued.peer, _destination(issued)
    source = NOBODY if destination in channel.takes_any else source
    return (channel, source, destination, call.tag), call.kind, 2


def _destination(issued: Issued) -> int:
    return issued.peer if issued.call.kind == "send" else issued.rank


def _disagreement(slot: dict[Hashable, Issued]) -> Disagreement | None:
    first = next(iter(slot.values()))
    if first.call.kind in POINT_TO_POINT and _destination(first) in first.channel.takes_any:
        return None
    difference = compare({issued.rank: issued.call for issued in slot.values()}, first.channel.members)
    return Disagreement({issued.rank: issued for issued in slot.values()}, difference) if difference else None
