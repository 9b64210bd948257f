"""A connection between two holders of the token.

Each side proves that it knows the token, without sending it. After that every frame is signed, so nobody
else can add, change or repeat one. Nothing is parsed before its signature has been checked.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

from ci_lib.linux.liveness import answer_seconds

CONTROL, DATA, _BEAT = b"C", b"D", b"B"
_GREETING = b"ci-lib nodes 1\n"
_SIZE = 32  # of a nonce, a proof and a signature
_HANDSHAKE_SECONDS, MOST_BYTES = 10, 1 << 20


class LinkError(Exception):
    """Its text says what the other side did."""


class WrongToken(LinkError):
    pass


class Link:
    def __init__(self, sock: socket.socket, token: str, is_first_node: bool) -> None:
        """Raise LinkError unless the other side knows the token."""
        self._socket, self._sending = sock, threading.Lock()
        self._sent = self._received = 0
        self._closed = threading.Event()
        try:
            sock.settimeout(None)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.own_address, self.their_address = sock.getsockname()[0], sock.getpeername()[0]
            self._own_key, self._their_key = self._shake_hands(os.fsencode(token), is_first_node)
        except OSError as error:
            raise LinkError(f"broke the connection ({error.strerror})") from None
        in_background(self._beat)

    def send(self, kind: bytes, payload: bytes) -> None:
        """Sending to a node that has gone is no error: `frames` reports that."""
        with self._sending, contextlib.suppress(OSError):
            head = kind + len(payload).to_bytes(4, "big")
            self._socket.sendall(
                head + _sign(self._own_key, self._sent, head + payload) + payload, socket.MSG_NOSIGNAL
            )
            self._sent += 1

    def frames(self) -> Iterator[tuple[bytes, bytes]]:
        """Yield the kind and the payload of each frame. It ends only by raising LinkError."""
        while True:
            head = self._read(5 + _SIZE)
            size = int.from_bytes(head[1:5], "big")
            payload = self._read(size) if size <= MOST_BYTES else b""
            if not hmac.compare_digest(head[5:], _sign(self._their_key, self._received, head[:5] + payload)):
                raise LinkError("sent a message that was changed on its way")
            self._received += 1
            if head[:1] != _BEAT:
                yield head[:1], payload

    def close(self) -> None:
        self._closed.set()
        shut(self._socket)

    def _shake_hands(self, token: bytes, is_first_node: bool) -> tuple[bytes, bytes]:
        """Node 0 gives its proof last, so that a stranger gets nothing to guess the token from."""
        nonce, deadline = os.urandom(_SIZE), time.monotonic() + _HANDSHAKE_SECONDS
        self._socket.sendall(_GREETING + nonce, socket.MSG_NOSIGNAL)
        for expected in _GREETING:
            if self._read(1, deadline)[0] != expected:
                raise LinkError("is not a node of ci-lib")
        theirs = self._read(_SIZE, deadline)

        def derived(purpose: bytes, is_own: bool) -> bytes:
            nonces = nonce + theirs if is_first_node else theirs + nonce
            return hmac.digest(token, purpose + bytes([is_own == is_first_node]) + nonces, "sha256")

        if not is_first_node:
            self._socket.sendall(derived(b"proof", True), socket.MSG_NOSIGNAL)
        is_right = hmac.compare_digest(self._read(_SIZE, deadline), derived(b"proof", False))
        if is_first_node:
            self._socket.sendall(derived(b"proof", True) if is_right else bytes(_SIZE), socket.MSG_NOSIGNAL)
        if not is_right:
            raise WrongToken("has another token")
        return derived(b"key", True), derived(b"key", False)

    def _read(self, size: int, deadline: float = float("inf")) -> bytes:
        data, poll = bytearray(), select.poll()
        poll.register(self._socket, select.POLLIN)
        while len(data) < size:
            # In steps, so that a pause of this process counts as one second.
            if not any(poll.poll(1000) or time.monotonic() > deadline for _ in range(answer_seconds())):
                raise LinkError(f"is cut off or frozen: it gave no sign of life for {answer_seconds()} s")
            if time.monotonic() > deadline:
                raise LinkError("did not say who it is")
            try:
                data += (chunk := self._socket.recv(size - len(data)))
            except OSError:
                chunk = b""
            if not chunk:
                raise LinkError("has died: its connection was closed")
        return bytes(data)

    def _beat(self) -> None:
        while not self._closed.wait(0.5):
            self.send(_BEAT, b"")


def shut(sock: socket.socket) -> None:
    """Shut the socket down. Unlike closing, that wakes the threads that use the socket."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def in_background(work: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they must wake the main thread
        work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread


def _sign(key: bytes, number: int, content: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8, "big") + content, "sha256")
