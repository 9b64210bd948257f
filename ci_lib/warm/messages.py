"""What a process and its warm parents say to each other. Descriptors travel with the messages."""

from __future__ import annotations

import array
import pickle
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Union

from ci_lib.model.ipc.protocol import Task
from ci_lib.warm.program import ProgramRequest

MAX_FDS = 250  # what one message can carry
_MAX_BYTES = 150_000


@dataclass(frozen=True)
class ProgramStarted:
    pid: int


@dataclass(frozen=True)
class Refused:
    why: str
    is_final: bool = False  # no other warm parent would do better


@dataclass(frozen=True)
class RecordingBegan:
    """It comes with a connection to the recorder.

    That sends safe points, and then a `Snapshot`, a `Stopped`, or a `Refused` if the base does not suit.
    """

    pid: int


@dataclass(frozen=True)
class SafePoint:
    """The recorder could have become a snapshot just after it had imported this module."""

    module: str


@dataclass(frozen=True)
class Snapshot:
    """The recorder has become a snapshot, and takes requests from now on."""

    key: str
    is_last: bool  # it has stopped within its last step


@dataclass(frozen=True)
class Stopped:
    why: str  # empty if there was nothing slow to share
    safe_point: str = ""  # the last one


@dataclass(frozen=True)
class StartParent:
    """It asks a line of standbys for a new warm parent at its end."""

    env: dict[str, str]
    inherited: tuple[object, ...]  # the traits that it must have
    blocked_signals: frozenset[int]


@dataclass(frozen=True)
class ParentStarted:
    """It comes with a connection to the parent."""

    pid: int
    is_interpreter: bool


@dataclass(frozen=True)
class Inheritance:
    """A process describes its warm parents to its successor. It comes with a connection to each."""

    parents: tuple[tuple[Any, ...], ...]


@dataclass(frozen=True)
class Successor:
    """A process offers its first standby, with a connection to it. A test accepts by sending this back."""

    pid: int


Message = Union[
    ProgramRequest,
    ProgramStarted,
    Refused,
    RecordingBegan,
    SafePoint,
    Snapshot,
    Stopped,
    StartParent,
    ParentStarted,
    Task,
    Inheritance,
    Successor,
]


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def send(connection: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    connection.sendmsg([pickle.dumps(message)], rights, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Message, list[int]]:
    """Raise EOFError when the other end has gone. Only our own processes hold that end."""
    data, fds, _, _ = socket.recv_fds(connection, _MAX_BYTES, MAX_FDS)
    return pickle.loads(data), fds
