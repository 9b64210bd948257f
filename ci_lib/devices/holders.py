"""Who holds devices, or waits for them. Runs leave these records beside their locks, for all to read."""

from __future__ import annotations

import getpass
import os
import time
from dataclasses import dataclass

from ci_lib.model.codec import Codec
from ci_lib.model.text import headline


@dataclass(frozen=True)
class Holder:
    user: str
    pid: int
    suite: str
    test: str
    count: int  # of the devices
    since: float  # seconds since the epoch

    @property
    def seconds(self) -> int:
        return max(0, round(time.time() - self.since))

    def __str__(self) -> str:
        age = f"{self.seconds} s" if self.seconds < 120 else f"{self.seconds // 60} min"
        work = ", ".join(filter(None, (f"suite {self.suite}", self.test)))
        return headline(f"{self.user} (pid {self.pid}), for {age}: {work}", 300)


_HOLDERS: Codec[Holder] = Codec(Holder)
encode = _HOLDERS.encode


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return str(os.getuid())


def this_run(suite: str, test: str, count: int) -> Holder:
    return Holder(user_name(), os.getpid(), suite, test, count, time.time())


def decode(line: bytes) -> Holder | None:
    """Earlier releases left no record."""
    try:
        return _HOLDERS.decode(line)
    except ValueError:
        return None
