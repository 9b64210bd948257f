"""What a rank records of its collectives.

A *world* is the ranks of one default process group. A process that joins one appends `Joined` to the gang's
list, and then writes its events to mapped files, so that they outlive a crash.

Every process that imports torch imports this file, and each call pays for `encode`. So the records are tuples.
"""

from __future__ import annotations

import marshal
from collections.abc import Iterable
from typing import Any, NamedTuple, Union

HEADER_BYTES = 8  # each file of a log starts with the number of bytes that have been written after these
NOBODY = -1  # in place of a root, a stream, or the source of a receive that takes any
MAIN_THREAD = 0
BATCH_TAG = -1  # HCCL ignores tags, but a message in a batch meets only one in another batch


class Joined(NamedTuple):
    log: str  # the name of its files
    pid: int
    parent: int
    store: str  # where the ranks met, which tells worlds apart
    rank: int
    size: int


class Group(NamedTuple):
    """This describes one backend of a process group, and is written before the first call on it."""

    at: float
    serial: int  # within this log
    name: str
    backend: str  # empty while the group is being made
    members: tuple[int, ...]  # the world's ranks, in the group's order
    is_queued: bool  # a device runs its calls later, so returning from one proves nothing


class Call(NamedTuple):
    """A thread enters a call. It stays there until `Returned` or `Raised`."""

    at: float
    thread: int
    number: int  # within this log
    group: int  # a serial
    kind: str
    dtype: str
    # Element counts, for each member. One number stands for all of them, and none for "unknown".
    gives: tuple[int, ...]
    takes: tuple[int, ...]
    op: str  # empty if there is none, or it is unknown
    peer: int  # the root, source or destination, as a rank of the group
    tag: int
    stream: int
    batch: int  # calls that share this number start together; 0 for a call on its own
    is_sync: bool  # its stream waits for it, with no `Wait`
    is_native: bool  # native code made it, as DDP does, and gets its error unseen
    timeout: float
    file: str  # the user's line, from the project's root
    line: int
    handling: str  # the exception that was in flight
    callers: tuple[str, ...] = ()  # the places of the user's calls that led there, the innermost first


class Wait(NamedTuple):
    """A thread enters a wait for these calls. It stays there until `Returned` or `Raised`."""

    at: float
    thread: int
    calls: tuple[int, ...]
    stream: int = NOBODY
    timeout: float = 0.0  # 0: that of the calls


class Returned(NamedTuple):
    at: float
    thread: int


class Raised(NamedTuple):
    """The thread's call or wait has handed an error to the program."""

    at: float
    thread: int
    error: str


class FutureTaken(NamedTuple):
    """From now on, these calls may start callbacks, and native code may get their errors unseen."""

    at: float
    calls: tuple[int, ...]


class Sample(NamedTuple):
    """This says what the threads are doing while no event is written. One that only a thread can wake is left out."""

    at: float
    active: tuple[int, ...]  # they run, sleep or poll, so they may yet make a call
    native: tuple[int, ...]  # they stay in one native function, which may be a wait for the device
    in_own_call: tuple[int, ...] = ()  # they idle in the native function that made their last call
    # What a device says cannot go on, each with the running call that holds it up. Both are a thread and the time
    # at which it handed the call over. A time of 0 stands for the thread itself, in a wait for the device.
    stalls: tuple[tuple[int, float, int, float], ...] = ()


class Left(NamedTuple):
    at: float
    handling: str


class Gap(NamedTuple):
    """Events are missing from here on."""

    at: float
    why: str


Event = Union[Group, Call, Wait, Returned, Raised, FutureTaken, Sample, Left, Gap]
JOINED, GROUP, CALL, WAIT, RETURNED, RAISED, FUTURE_TAKEN, SAMPLE, LEFT, GAP = range(10)
_TYPES: tuple[Any, ...] = (Joined, Group, Call, Wait, Returned, Raised, FutureTaken, Sample, Left, Gap)


def encode(record: tuple[Any, ...]) -> bytes:
    """`record` is the number of its type, and then its fields. Any Python reads this version of the format."""
    data = marshal.dumps(record, 2)
    return len(data).to_bytes(4, "little") + data


def decode(data: bytes) -> tuple[list[Any], int]:
    """Return the whole records, and how many bytes they take."""
    records, start = [], 0
    while 0 < (size := int.from_bytes(data[start : start + 4], "little")) <= len(data) - start - 4:
        number, *fields = marshal.loads(data[start + 4 : start + 4 + size])
        records.append(_TYPES[number](*fields))
        start += 4 + size
    return records, start


def as_text(records: Iterable[tuple[Any, ...]]) -> str:
    """Encode them for another node, which must not be given anything that could hold code."""
    import json

    return json.dumps([(_TYPES.index(type(record)), *record) for record in records], ensure_ascii=False)


def from_text(text: str) -> list[Any]:
    import json

    return [
        _TYPES[number](*(tuple(field) if isinstance(field, list) else field for field in fields))
        for number, *fields in json.loads(text)
    ]
