"""The standard streams of a process in a container, over the engine's connection."""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Callable, Iterator
from typing import Any

from ci_lib.linux.liveness import answer_seconds

STDOUT = 1


class Stream:
    def __init__(self, connection: Any, when_quiet: Callable[[], object]) -> None:
        """`when_quiet` should raise if the engine has gone, which a silent connection does not show."""
        self._connection = connection  # which closes the socket when it is dropped
        self._socket = getattr(connection, "_sock", connection)
        self._socket.settimeout(answer_seconds())
        self.when_quiet = when_quiet

    def send(self, data: bytes) -> None:
        """A process that has ended says so through its output, not here."""
        with contextlib.suppress(OSError):
            self._socket.sendall(data)

    def end_input(self) -> None:
        # Not the socket's own method, which over TLS would also stop decrypting.
        with contextlib.suppress(OSError, TypeError):
            socket.socket.shutdown(self._socket, socket.SHUT_WR)

    def cut(self) -> None:
        """Close the connection. This also wakes a reader, so a signal handler or a timer may call it."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def chunks(self) -> Iterator[bytes]:
        """Yield the output of a process that has a terminal."""
        while True:
            try:
                chunk = self._socket.recv(1 << 16)
            except TimeoutError:
                self.when_quiet()
                continue
            except OSError:
                return
            if not chunk:
                return
            yield chunk

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Yield the output of a process that has no terminal, each piece with the number of its stream."""
        pending = bytearray()
        for chunk in self.chunks():
            pending += chunk
            while len(pending) >= 8:
                which, size = struct.unpack_from(">BxxxL", pending)
                if len(pending) < 8 + size:
                    break
                yield which, bytes(pending[8 : 8 + size])
                del pending[: 8 + size]

    def lines(self) -> Iterator[tuple[int, bytes]]:
        unfinished: dict[int, bytes] = {}
        for which, data in self.frames():
            *lines, unfinished[which] = (unfinished.get(which, b"") + data).split(b"\n")
            yield from ((which, line) for line in lines)
        yield from ((which, rest) for which, rest in unfinished.items() if rest)
