"""How ci-lib's own processes show that they are not frozen, and how long each waits for another."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import threading
import time
from collections.abc import Iterator

VARIABLE = "CI_LIB_ANSWER_TIMEOUT"
_BEAT_SECONDS = 1.0
writing = threading.Lock()  # to standard output


def answer_seconds() -> int:
    given = os.environ.get(VARIABLE, "")
    return max(2, int(given)) if given.isdecimal() else 30


def start_beating() -> None:
    """Write empty lines. A thread does it, since the supervisor may be busy moving files for minutes."""

    def beat() -> None:
        with contextlib.suppress(OSError):
            while True:
                time.sleep(_BEAT_SECONDS)
                with writing:
                    os.write(1, b"\n")

    try:
        threading.Thread(target=beat, daemon=True).start()
    except RuntimeError as error:
        raise OSError(errno.EAGAIN, str(error)) from None


def lines_of(pipe: int) -> Iterator[bytes]:
    """Yield the lines that are not empty. Raise TimeoutError if nothing at all comes in time."""
    poll, pending = select.poll(), bytearray()
    poll.register(pipe, select.POLLIN)
    # In steps, so that a pause of this process counts as one second.
    while any(poll.poll(1000) for _ in range(answer_seconds())):
        if not (chunk := os.read(pipe, 1 << 16)):
            yield from filter(None, [bytes(pending)])
            return
        pending += chunk
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            yield from map(bytes, filter(None, lines))
    raise TimeoutError
