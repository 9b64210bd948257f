"""Shell commands that the host starts itself: a suite's `setup`, and a workflow's steps."""

from __future__ import annotations

import contextlib
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO

from ci_lib.execution.cancellation import Cancellation
from ci_lib.linux import guard


def start_guarded(
    words: Sequence[str], cwd: str, env: Mapping[str, str] | None = None, output: IO[bytes] | None = None
) -> subprocess.Popen[bytes]:
    """Start a command whose processes all end when it ends, when it is terminated, or when we die.

    Both of its streams go to `output`, or else to one pipe.
    """
    return subprocess.Popen(
        guard.command(words),
        cwd=cwd,
        env=env,
        stdin=subprocess.PIPE,
        stdout=output or subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


@contextlib.contextmanager
def time_limit(seconds: float, end: Callable[[], None], stop: Cancellation) -> Iterator[threading.Event]:
    """Call `end` when the time is up, or the run is stopped. The event is set if the time was up."""
    is_late = threading.Event()

    def expire() -> None:
        is_late.set()
        end()

    timer = threading.Timer(seconds, expire)
    timer.daemon = True
    try:
        # First, since a signal would otherwise raise inside `start`, and leave the timer running.
        with stop.handled_by(lambda _: end()):
            timer.start()
            yield is_late
    finally:
        timer.cancel()
