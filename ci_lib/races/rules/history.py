"""The accesses that each stream has made, and which of them a new access races with."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple, Protocol

from ci_lib.races.rules.spans import Span, overlap

HOST = 0  # as a stream. What the host does is over before it goes on, so it needs no history.
MOST_KEPT = 4096  # for each stream


class Kind(Enum):
    OPERATOR = "operator"
    CALL = "call"  # a collective, a send or a receive
    COPY = "copy"
    FREE = "free"


class Use(NamedTuple):
    """One piece of work, which may access several tensors."""

    kind: Kind
    name: str
    place: tuple[str, int]  # the user's file and line
    stream: int = HOST
    time: int = 0


class Access(NamedTuple):
    span: Span
    is_write: bool
    use: Use
    storage: Any = None  # a weak reference, if the tensor is known
    is_partial: bool = False  # indices choose some of its elements


class Clock(Protocol):
    def __getitem__(self, stream: int, /) -> int:
        """Return the time up to which that stream's work is sure to be over."""


class History:
    """Its size is bounded: an access replaces the same one of its stream, and the oldest are dropped."""

    def __init__(self) -> None:
        self._logs: dict[
            int, OrderedDict[tuple[Span, bool, bool], Access]
        ] = {}  # by stream, in order of time
        self._latest: dict[int, int] = {}

    def add(self, access: Access) -> None:
        span, is_write, use, _, is_partial = access
        if use.stream == HOST:
            return
        log = self._logs.get(use.stream)
        if log is None:
            log = self._logs[use.stream] = OrderedDict()
        key = span, is_write, is_partial
        log[key] = access
        log.move_to_end(key)
        self._latest[use.stream] = use.time
        if len(log) > MOST_KEPT:
            log.popitem(last=False)

    def remove(self, access: Access) -> None:
        log, key = self._logs[access.use.stream], (access.span, access.is_write, access.is_partial)
        if log.get(key) is access:
            del log[key]

    def is_over(self, clock: Clock) -> bool:
        return all(latest <= clock[stream] for stream, latest in self._latest.items())

    def unordered(self, stream: int, clock: Clock) -> list[Access]:
        """Return the accesses that may still go on when this stream does its next work, each stream's latest first."""
        return [
            access
            for other, latest in self._latest.items()
            if latest > clock[other] and other != stream
            for access in self._after(other, clock[other])
        ]

    def _after(self, stream: int, time: int) -> Iterator[Access]:
        for access in reversed(self._logs[stream].values()):
            if access.use.time <= time:
                return
            yield access


def conflicts(later: Access, unordered: list[Access]) -> list[Access]:
    """Return those that it races with. Writes come first, since they explain the most."""
    (start, end, _), is_write = later.span, later.is_write
    found = [
        earlier
        for earlier in unordered
        if earlier[0][0] < end
        and start < earlier[0][1]
        and (is_write or earlier.is_write)
        and _share_a_byte(earlier, later)
    ]
    return sorted(found, key=lambda earlier: not earlier.is_write) if found else found


def _share_a_byte(one: Access, other: Access) -> bool:
    """Which elements the indices choose is not known. So only an access to all of them is sure to meet one."""
    if not (one.is_partial or other.is_partial):
        return overlap(one.span, other.span)
    part, whole = (one, other) if one.is_partial else (other, one)
    start, end, gaps = whole.span
    covers = whole.span == part.span or (not gaps and start <= part.span[0] and part.span[1] <= end)
    return covers and not whole.is_partial
