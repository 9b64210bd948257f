"""What a rank records of its collectives.

A *world* is the ranks of one default process group. A process that joins one appends `Joined` to the gang's
list, and then writes its events to a ring in a mapped file, so that they outlive a crash.

Every process that imports torch imports this file, and each call pays for `encode`. So the records are tuples.
"""

from __future__ import annotations

import marshal
from collections.abc import Iterable
from typing import Any, NamedTuple, Union

RING_BYTES = 1 << 22  # some 25,000 calls, and the supervisor reads twice a second
# The ring's file starts with two numbers of 8 bytes: how much has been written so far, and whether the
# main thread is now inside its last call or wait.
WRITTEN, IS_INSIDE, HEADER_BYTES = 0, 1, 16
NOBODY = -1  # in place of a root, or of the source of a receive that takes any


class Joined(NamedTuple):
    ring: str  # the file's name
    pid: int
    parent: int
    store: str  # where the ranks met, which tells worlds apart
    rank: int
    size: int


class Group(NamedTuple):
    """One backend of a process group. It is written before the first call on it."""

    serial: int  # within this ring
    name: str
    backend: str
    members: tuple[int, ...]  # the world's ranks, in the group's order


class Call(NamedTuple):
    at: float
    group: int  # a serial
    kind: str
    dtype: str
    # Element counts, for each member. One number stands for all of them, and none for "unknown".
    gives: tuple[int, ...]
    takes: tuple[int, ...]
    op: str  # empty if there is none, or it is unknown
    peer: int  # the root, source or destination, as a rank of the group
    tag: int
    is_on_device: bool  # then it is only queued, and returning from it proves nothing
    is_sync: bool  # as far as torch's schema says; else a `Wait` tells
    is_on_main_thread: bool
    timeout: float
    file: str  # the user's line
    line: int
    handling: str  # the exception that was in flight


class Wait(NamedTuple):
    """The main thread waits for a work, or for a future."""

    at: float
    is_for_last_call: bool = True  # torch's own wait, in a synchronous call
    timeout: float = 0.0  # 0: the call's


class Raised(NamedTuple):
    at: float
    error: str
    is_on_main_thread: bool  # then it comes from its last call or wait


class Left(NamedTuple):
    at: float
    handling: str


class Gap(NamedTuple):
    """Events are missing from here on."""

    at: float
    why: str


Event = Union[Group, Call, Wait, Raised, Left, Gap]
JOINED, GROUP, CALL, WAIT, RAISED, LEFT, GAP = range(7)
_TYPES: tuple[Any, ...] = (Joined, Group, Call, Wait, Raised, Left, Gap)


def encode(record: tuple[Any, ...]) -> bytes:
    """`record` is the number of its type, and then its fields. Any Python reads this version of the format."""
    data = marshal.dumps(record, 2)
    return len(data).to_bytes(4, "little") + data


def decode(data: bytes) -> tuple[list[Any], int]:
    """The whole records, and how many bytes they take."""
    records, start = [], 0
    while 0 < (size := int.from_bytes(data[start : start + 4], "little")) <= len(data) - start - 4:
        number, *fields = marshal.loads(data[start + 4 : start + 4 + size])
        records.append(_TYPES[number](*fields))
        start += 4 + size
    return records, start


def as_text(records: Iterable[tuple[Any, ...]]) -> str:
    """For another node, which must not be given anything that could hold code."""
    import json

    return json.dumps([(_TYPES.index(type(record)), *record) for record in records], ensure_ascii=False)


def from_text(text: str) -> list[Any]:
    import json

    return [
        _TYPES[number](*(tuple(one) if isinstance(one, list) else one for one in fields))
        for number, *fields in json.loads(text)
    ]
