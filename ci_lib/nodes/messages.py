"""All that the nodes of a job say to each other.

Node 0 only names tests. Each node makes its processes' commands, arguments and variables from its own
suite, so no message holds any of those. Times are on the sender's clock, and pids are the sender's.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional, Union

from ci_lib.children import entries
from ci_lib.linux.processes import Process
from ci_lib.model.codec import Codec
from ci_lib.model.events import Note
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
    TraceChunk,
)
from ci_lib.model.nodes import Node

# Between the `ci-lib` processes


@dataclass(frozen=True)
class Hello:
    """A node sends this first. It and `Goodbye` never change, so that any two releases can say how they differ."""

    index: int
    host: str
    facts: dict[str, str]


@dataclass(frozen=True)
class Goodbye:
    """Node 0 sends this last."""

    exit_code: int
    message: str = ""


@dataclass(frozen=True)
class BeginJob:
    suite: str
    cell: str
    run: str
    seed: int
    nodes: tuple[Node, ...]


@dataclass(frozen=True)
class JobOver:
    """Node 0 ends a job with this. Another node sends it once nothing of the job is left there."""

    message: str = ""  # if it has failed
    exit_code: int = 0


@dataclass(frozen=True)
class KeptFiles:
    """This is the next piece of the archive of a cluster node's own results, which are about to be removed."""

    base64: str


Control = Union[Hello, Goodbye, BeginJob, JobOver, KeptFiles]
CONTROLS: Codec[Control] = Codec(Control)


# From node 0's supervisor. A question gets its answer before the next order is carried out.


@dataclass(frozen=True)
class ReadClock:
    sent: float


@dataclass(frozen=True)
class DescribeTests:
    """`Facts` answers it."""


@dataclass(frozen=True)
class Prepare:
    """Lease devices and ports for a gang. `Prepared` answers it."""

    ignored: tuple[str, ...] = ()  # files that crash or hang on import
    # For a batch, its first test in each file, or the place of a command among the suite's.
    tests: tuple[Test, ...] = ()
    command: Optional[int] = None
    collects_all_files: bool = False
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
    """Close the channel to one rank."""


@dataclass(frozen=True)
class Inspect:
    """The node sends all the evidence that is new, and then an `Inspection`."""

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
    """`GangEnded` answers it."""

    is_orderly: bool


@dataclass(frozen=True)
class EndJob:
    pass


# To node 0's supervisor


@dataclass(frozen=True)
class Clock:
    sent: float  # by node 0
    now: float


@dataclass(frozen=True)
class Facts:
    """The facts about the machine come first, unasked."""

    values: dict[str, str]
    root: str = ""


@dataclass(frozen=True)
class Prepared:
    base: int
    chips: tuple[int, ...] = ()
    has_collected: bool = False


@dataclass(frozen=True)
class Inspection:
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
    """This is the next piece of one rank's output."""

    base64: str


@dataclass(frozen=True)
class Stack:
    pid: int
    text: str


@dataclass(frozen=True)
class Calls:
    """This is the next piece of one rank's calls, in `records.as_text`. The first begins with `Joined`."""

    log: str
    events: str
    has_ended: bool = False


@dataclass(frozen=True)
class DeviceLog:
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Lost:
    """Node 0's own `ci-lib` process says that nothing more will come from another node."""

    why: str
    exit_code: int


ToRank = Union[RunTest, Finish, Leave]
FromRank = Union[
    Collecting,
    Collection,
    RestartClock,
    Raising,
    Discarded,
    Failing,
    TraceChunk,
    Finished,
    SessionEnded,
    Exited,
]
Order = Union[
    ReadClock, DescribeTests, Prepare, Start, HangUp, Inspect, AskAboutWaits, EndGang, EndJob, ToRank
]
Answer = Union[Facts, Prepared, Inspection, GangEnded]
Evidence = Union[Processes, Output, Stack, Calls, DeviceLog, entries.Entry]
Report = Union[Clock, Note, Lost, Answer, Evidence, FromRank]
ORDERS: Codec[Order] = Codec(Order)
REPORTS: Codec[Report] = Codec(Report)
NO_RANK = -1
# A node takes its secrets out of these, since node 0 may not know them and the link is not encrypted.
QUOTING_TESTS = (
    *(Note, Inspection, GangEnded, Stack, DeviceLog, Raising, Discarded, Failing, Finished, SessionEnded),
    *(entries.Born, entries.Ended, entries.TaskFailed),
)


def line(rank: int, record: bytes) -> bytes:
    return b"%d %s" % (rank, record)
