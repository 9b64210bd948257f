"""What the supervisors of a job's nodes say to each other.

Node 0 only names tests. Each node makes its processes' commands, arguments and variables from its own
suite, so no message holds any of those. Times are on the sender's clock, and pids are the sender's.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional, Union

from ci_lib.children import entries as child_entries
from ci_lib.linux.processes import Process
from ci_lib.model.events import Note
from ci_lib.model.ipc.codec import Codec
from ci_lib.model.ipc.protocol import (
    Collecting,
    Collection,
    Discarded,
    Exited,
    Failing,
    Finish,
    Finished,
    Leave,
    Raising,
    RestartClock,
    RunTest,
    SessionEnded,
    Test,
)

# From node 0. A question gets its answer before the next order is carried out.


@dataclass(frozen=True)
class ReadClock:
    sent: float


@dataclass(frozen=True)
class DescribeTests:
    """Answered by `Facts`."""


@dataclass(frozen=True)
class Prepare:
    """Lease devices and ports for a gang. Answered by `Prepared`."""

    ignored: tuple[str, ...] = ()  # files that crash or hang on import
    # For a batch, its first test in each file, or the place of a command among the suite's.
    tests: tuple[Test, ...] = ()
    command: Optional[int] = None
    is_whole: bool = False
    why_cold: str = ""
    # With neither, the gang collects these files, or all.
    files: tuple[str, ...] = ()
    is_first: bool = False


@dataclass(frozen=True)
class Start:
    bases: tuple[int, ...]
    store_port: int = 0


@dataclass(frozen=True)
class HangUp:
    """On one rank."""


@dataclass(frozen=True)
class Look:
    """Answered by all the evidence that is new, and then by `Looked`."""

    ping: bool = False
    stacks: tuple[int, ...] = ()
    patience: float = 0.0
    in_flight: Optional[int] = None  # a rank
    below: tuple[int, ...] = ()


@dataclass(frozen=True)
class AskAboutWaits:
    pid: int


@dataclass(frozen=True)
class EndGang:
    """Answered by `GangEnded`."""

    is_orderly: bool


@dataclass(frozen=True)
class EndJob:
    pass


# To node 0


@dataclass(frozen=True)
class Clock:
    sent: float  # by node 0
    now: float


@dataclass(frozen=True)
class Facts:
    """Those about the machine come first, unasked."""

    values: dict[str, str]
    root: str = ""


@dataclass(frozen=True)
class Prepared:
    base: int
    chips: tuple[int, ...] = ()
    has_collected: bool = False


@dataclass(frozen=True)
class Looked:
    have_answered: bool = True
    in_flight: str = ""
    below: tuple[Process, ...] = ()


@dataclass(frozen=True)
class GangEnded:
    leaks: tuple[str, ...] = ()


@dataclass(frozen=True)
class Processes:
    pids: tuple[int, ...]  # of the node's ranks, in order
    found: tuple[Process, ...] = ()
    has_lost_evidence: bool = False


@dataclass(frozen=True)
class Output:
    """More of one rank's log."""

    base64: str


@dataclass(frozen=True)
class Stack:
    pid: int
    text: str


@dataclass(frozen=True)
class Calls:
    """More of one rank's log, in `records.as_text`. The first of a log begins with its `Joined`."""

    log: str
    events: str
    has_ended: bool = False


@dataclass(frozen=True)
class DeviceLog:
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Lost:
    """From this node's own `ci-lib` process: nothing more will come."""

    why: str
    exit_code: int


ToRank = Union[RunTest, Finish, Leave]
FromRank = Union[
    Collecting, Collection, RestartClock, Raising, Discarded, Failing, Finished, SessionEnded, Exited
]
Order = Union[ReadClock, DescribeTests, Prepare, Start, HangUp, Look, AskAboutWaits, EndGang, EndJob, ToRank]
Answer = Union[Facts, Prepared, Looked, GangEnded]
Evidence = Union[Processes, Output, Stack, Calls, DeviceLog, child_entries.Entry]
Report = Union[Clock, Note, Lost, Answer, Evidence, FromRank]
ORDERS: Codec[Order] = Codec(Order)
REPORTS: Codec[Report] = Codec(Report)
NO_RANK = -1
# A node takes its secrets out of these, since node 0 may not know them and the link is not encrypted.
QUOTING_TESTS = (
    *(Note, Looked, GangEnded, Stack, DeviceLog, Raising, Discarded, Failing, Finished, SessionEnded),
    *(child_entries.Born, child_entries.Ended, child_entries.TaskFailed),
)


def line(rank: int, record: bytes) -> bytes:
    return b"%d %s" % (rank, record)
