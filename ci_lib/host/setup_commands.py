"""A suite's `setup` commands, wherever they run."""

from __future__ import annotations

import contextlib
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ci_lib.containers.mirrors import without_logins
from ci_lib.host.cancellation import Cancellation, Cancelled
from ci_lib.linux import guard
from ci_lib.model.errors import CiLibError, Exit
from ci_lib.model.events import Note
from ci_lib.model.pipeline import HostedSuite
from ci_lib.model.text import ending, headline

LOG = "setup.log"
_SECONDS = 3600  # for each command of a suite that has no `job_timeout`


class SetupError(CiLibError):
    """The project does not install, which is the fault of the change under test as often as not."""

    exit_code = Exit.FAILED


@dataclass(frozen=True)
class Command:
    """One that has been started."""

    output: Iterable[bytes]  # by line
    wait: Callable[[], int]
    abandon: Callable[[], None]  # ends the output


def set_up(
    hosted: HostedSuite, start: Callable[[str], Command], folder: Path, stop: Cancellation
) -> Iterator[Note]:
    limit = hosted.job_timeout or _SECONDS
    for text in hosted.setup:
        shown = without_logins(text)
        yield Note(f"setup: {shown}")
        with (folder / LOG).open("a", encoding="utf-8", buffering=1) as log:
            print(f"$ {shown}", file=log)
            tail: deque[str] = deque(maxlen=20)
            command = start(text)
            with _at_most(limit, command, stop) as is_late:
                for line in command.output:
                    tail.append(without_logins(line.decode(errors="replace").rstrip()))
                    print(tail[-1], file=log)
                code = 0 if is_late.is_set() or stop.fault else command.wait()
        if stop.fault:
            raise Cancelled
        if code or is_late.is_set():
            how = ending(code) if code else f"timed out after {limit:g} s"
            summary = f"the setup command `{headline(shown, 100)}` {how}"
            raise SetupError("\n".join([summary, *(line[:500] for line in tail)]))


@contextlib.contextmanager
def _at_most(seconds: float, command: Command, stop: Cancellation) -> Iterator[threading.Event]:
    is_late = threading.Event()

    def give_up() -> None:
        is_late.set()
        command.abandon()

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    try:
        # First, since a signal would otherwise raise inside `start`, and leave the timer running.
        with stop.handled_by(lambda _: command.abandon()):
            timer.start()
            yield is_late
    finally:
        timer.cancel()


def start_here(root: str, env: Mapping[str, str], text: str) -> Command:
    process = subprocess.Popen(
        guard.command(["sh", "-ec", text]),
        cwd=root,
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )

    def output() -> Iterator[bytes]:
        with process:
            yield from process.stdout or ()

    return Command(output(), process.wait, process.terminate)
