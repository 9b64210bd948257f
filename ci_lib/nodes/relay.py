"""Carries the messages of one job between this node's supervisor and a link."""

from __future__ import annotations

import contextlib
import socket

from ci_lib.nodes.link import DATA, MOST_BYTES, Link, in_background


class Relay:
    def __init__(self, link: Link) -> None:
        self._link, self._partial = link, bytearray()
        self._ours, self._theirs = socket.socketpair()
        self.fd = self._theirs.fileno()  # for the supervisor
        self.has_spoken = False  # the supervisor has, so it is listening
        self._sending = in_background(self._send_output)

    def deliver(self, data: bytes) -> None:
        """Give the supervisor only whole lines, so that `hang_up` can add one at any time."""
        self._partial += data
        if b"\n" in data:
            lines, _, self._partial = self._partial.rpartition(b"\n")
            with contextlib.suppress(OSError):
                self._ours.sendall(lines + b"\n", socket.MSG_NOSIGNAL)

    def hang_up(self, last_line: bytes = b"") -> None:
        with contextlib.suppress(OSError):
            self._ours.sendall(last_line, socket.MSG_NOSIGNAL)
            self._ours.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Wait until all that the supervisor has written is sent. Call it once the supervisor has ended."""
        self._theirs.close()
        self._sending.join()
        self._ours.close()

    def _send_output(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._ours.recv(MOST_BYTES):
                self.has_spoken = True
                self._link.send(DATA, data)
