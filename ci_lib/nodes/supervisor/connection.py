"""A supervisor's end of its connection to another node. The `ci-lib` process above it carries the lines."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import Any, cast

from ci_lib.model.codec import Codec, replacing_folder
from ci_lib.model.secrets import Secrets
from ci_lib.nodes import messages


class Connection(asyncio.Protocol):
    def __init__(
        self,
        sending: Codec[Any],
        receiving: Codec[Any],
        take: Callable[[int, Any], None],
        secrets: Secrets | None = None,
    ) -> None:
        """`take` gets a rank and a record. The record is None at the end, or if a line is none of ours."""
        self._sending, self._receiving, self._take = sending, receiving, take
        self.secrets = secrets or Secrets((), {})
        self._partial, self._unsent = bytearray(), bytearray()
        self._transport: asyncio.Transport
        self._inward: Callable[[bytes], bytes] = bytes
        self._outward: Callable[[bytes], bytes] = bytes

    async def open(self, fd: int) -> None:
        sock = socket.socket(fileno=fd)
        sock.set_inheritable(False)
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=sock)

    def map_root(self, ours: str, theirs: str) -> None:
        """From now on, paths in the other node's project become paths in ours, and back."""
        self._inward, self._outward = replacing_folder(theirs, ours), replacing_folder(ours, theirs)

    def send(self, record: object, rank: int = messages.NO_RANK) -> None:
        """The records of one turn of the loop go together."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self.flush)
        if isinstance(record, messages.QUOTING_TESTS):
            record = self.secrets.hide(record)
        self._unsent += messages.line(rank, self._sending.encode(record))

    def flush(self) -> None:
        if self._unsent and not self._transport.is_closing():
            self._transport.write(self._outward(bytes(self._unsent)))
        self._unsent.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._partial += data
        if b"\n" not in data:
            return
        *lines, self._partial = self._partial.split(b"\n")
        for line in lines:
            rank, _, record = bytes(line).partition(b" ")
            try:
                taken = int(rank), self._receiving.decode(self._inward(record))
            except ValueError:
                self._transport.abort()
                return
            self._take(*taken)

    def connection_lost(self, _: Exception | None) -> None:
        self._take(messages.NO_RANK, None)


async def run_until(end: Awaitable[object], work: Awaitable[None]) -> None:
    """Await `work`, which is cancelled if `end` comes first."""
    ending, working = asyncio.ensure_future(end), asyncio.ensure_future(work)
    try:
        await asyncio.wait([ending, working], return_when=asyncio.FIRST_COMPLETED)
    finally:
        ending.cancel()
        if not working.done():
            working.cancel()
            await asyncio.wait([working])
    if not working.cancelled():
        working.result()
