"""What the resident and each round's supervisor ask of the library parent. It answers each with a text."""

from __future__ import annotations

import contextlib
import pickle
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Union

from ci_lib.model.import_log import Import


@dataclass(frozen=True)
class Check:
    """The answer is a path that has changed since it was loaded, or nothing."""


@dataclass(frozen=True)
class BeginRound:
    """It comes with the channel of the round's root."""

    imports: tuple[Import, ...]  # that the tests are expected to need


@dataclass(frozen=True)
class EndRound:
    """The answer comes when the round's processes and folders are gone."""

    imports: tuple[Import, ...]  # with those that the round has shown


Request = Union[Check, BeginRound, EndRound]
_SIZE_BYTES = 4


def ask(connection: socket.socket, request: Request, fds: Sequence[int] = ()) -> str | None:
    """Return None if the library parent has gone."""
    with contextlib.suppress(OSError, EOFError):
        send(connection, request, fds)
        return str(receive(connection)[0])
    return None


def send(connection: socket.socket, message: Request | str, fds: Sequence[int] = ()) -> None:
    data = pickle.dumps(message)
    socket.send_fds(connection, [len(data).to_bytes(_SIZE_BYTES, "big")], fds)
    connection.sendall(data)


def receive(connection: socket.socket) -> tuple[Request | str, list[int]]:
    """Raise EOFError when the other end has gone. Only our own processes hold that end."""
    size, fds, _, _ = socket.recv_fds(connection, _SIZE_BYTES, 1)
    if not size:
        raise EOFError
    return pickle.loads(connection.recv(int.from_bytes(size, "big"), socket.MSG_WAITALL)), fds
