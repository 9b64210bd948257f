"""Messages and file descriptors over one end of a socket pair."""

from __future__ import annotations

import os
import socket
import struct
from collections import deque
from collections.abc import Sequence

from ci_lib.model.ipc.protocol import MESSAGES, Message


class Channel:
    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(True)
        self._partial = bytearray()
        self.messages: deque[Message] = deque()
        self.fds: deque[int] = deque()
        self.ended = False

    @classmethod
    def pair(cls) -> tuple[Channel, int]:
        """Return a channel, and the descriptor of its other end."""
        ours, theirs = socket.socketpair()
        return cls(ours.detach()), theirs.detach()

    def fileno(self) -> int:
        return self._socket.fileno()

    def limit_sending(self, seconds: float) -> None:
        """Set the time after which `send` gives up on a process that does not read."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(seconds), 0))

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Sending to a process that has gone is no error: its exit is reported in another way."""
        line = MESSAGES.encode(message)
        try:
            sent = socket.send_fds(self._socket, [line], fds) if fds else 0
            if sent < len(line):
                self._socket.sendall(line[sent:], socket.MSG_NOSIGNAL)
        except OSError:
            return

    def receive(self) -> Message | None:
        """Wait for the next message. None means that the other end has closed."""
        while not self.messages and not self.ended:
            self.read()
        return self.messages.popleft() if self.messages else None

    def read(self, wait: bool = True) -> bool:
        """Add what has arrived to `messages` and `fds`, and say whether anything had."""
        flags = socket.MSG_CMSG_CLOEXEC | (0 if wait else socket.MSG_DONTWAIT)
        try:
            data, extras, _, _ = self._socket.recvmsg(65536, socket.CMSG_SPACE(64), flags)
        except BlockingIOError:
            return False
        except ConnectionError:
            data, extras = b"", []
        for _, _, packed in extras:
            self.fds.extend(memoryview(packed).cast("i"))
        self.ended = not data
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            self.messages.extend(MESSAGES.decode(bytes(line)) for line in lines)
        return bool(data)

    def close(self) -> None:
        self.ended = True
        self._socket.close()
