"""The lines of a gang's ledger, to which every Python process in the gang appends."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Union

from ci_lib.model.codec import Codec
from ci_lib.model.results.memory import PeakMemory


@dataclass(frozen=True)
class Born:
    pid: int
    parent: int
    name: str
    managed: bool  # by a pool, an executor or a DataLoader, which reports failures itself
    by_fixture: bool  # one that several tests share
    is_program: bool = False  # started by `subprocess`, so it counts only if it turns out to be a rank


@dataclass(frozen=True)
class Ranked:
    """The child says that it is a rank."""

    pid: int
    rank: int
    ancestors: tuple[int, ...]  # its parent first
    has_joined: bool  # a group, so that more than a variable shows it


@dataclass(frozen=True)
class Ended:
    """A child has ended. This is its own report, or the exit status that its parent or /proc gave."""

    pid: int
    code: int
    at: float
    message: str = ""
    detail: str = ""
    skipped: bool = False
    first_error: str = ""
    is_failed_wait: bool = False  # a wait for its peers raised the exception
    place: str = ""
    first_place: str = ""


@dataclass(frozen=True)
class Survived:
    """An exception has ended a thread, or has made a test's example fail. The process goes on."""

    pid: int
    at: float
    message: str
    detail: str
    thread: str = ""  # its name; empty for an example
    is_rank: bool = False
    is_failed_wait: bool = False
    place: str = ""


@dataclass(frozen=True)
class ShellEnded:
    """A call of `os.system` has returned. The pid is the caller's, since the shell's is not known."""

    pid: int
    code: int
    at: float
    is_noticed: bool


@dataclass(frozen=True)
class TaskFailed:
    """A child has caught an exception. A pool's worker lives on, and any other child means to exit."""

    pid: int
    at: float
    message: str
    detail: str
    place: str = ""


@dataclass(frozen=True)
class OutputRead:
    """The test has read a program's output, or has sent it where it may."""

    pid: int


@dataclass(frozen=True)
class Noticed:
    """The test read the exit code, was told by an exception, or declared the death beforehand."""

    pid: int


@dataclass(frozen=True)
class PassedOn:
    """`kit.launch` gives the test an account of this rank's end. So that end neither fails nor explains the test."""

    pid: int


@dataclass(frozen=True)
class Signalled:
    """Another process of the gang sent a signal to a living child."""

    pid: int
    number: int


@dataclass(frozen=True)
class Waiting:
    """A parent says what it waits for. `call` stays the same for as long as one untimed wait lasts."""

    pid: int
    call: int = 0  # 0: not in an untimed wait
    module: str = ""  # of the function that the test called
    raises_after: float = 0.0  # the timeout, if the wait then raises an error


@dataclass(frozen=True)
class Conflict:
    """A warm start has turned out to change what this process does."""

    pid: int
    why: str


@dataclass(frozen=True)
class Raced:
    """The process has used memory too early, and goes on."""

    pid: int
    at: float
    message: str
    detail: str


@dataclass(frozen=True)
class BeyondLease:
    """The test has set a mask that names devices which its gang does not have."""

    setting: str
    needed: int


@dataclass(frozen=True)
class Measured:
    """A rank tells its peak memory in the present test, so far."""

    pid: int
    peak: PeakMemory


Entry = Union[
    Born,
    Ranked,
    Ended,
    TaskFailed,
    OutputRead,
    Noticed,
    PassedOn,
    Signalled,
    Waiting,
    Conflict,
    Raced,
    BeyondLease,
    Survived,
    ShellEnded,
    Measured,
]
ENTRIES: Codec[Entry] = Codec(Entry)
