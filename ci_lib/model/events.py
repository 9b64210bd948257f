"""The lines of a journal. Class and field names are a stored format: add to them, never rename."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional, Union

from ci_lib.model.codec import Codec
from ci_lib.model.errors import CiLibError
from ci_lib.model.handover import Offered, Settled
from ci_lib.model.import_log import Learned
from ci_lib.model.nodes import NodeError
from ci_lib.model.passes import Passes
from ci_lib.model.results.records import Verdict
from ci_lib.model.showing import Showing
from ci_lib.model.suite import Shard

FORMAT = 1
JOURNAL = "journal.jsonl"


@dataclass(frozen=True)
class JobStarted:
    """The first line."""

    format: int
    run: str
    suite: str
    started: float  # seconds since the epoch
    cell: str = ""  # empty if no cell was named
    axes: dict[str, str] = field(default_factory=dict)
    shard: Optional[Shard] = None
    seed: int = 0
    rerun: tuple[str, ...] = ()  # the command that repeats a test: "{test}" is its id, "{path}" its path
    rank: Optional[int] = None  # under an outside launcher each rank writes a journal of its own
    world_size: int = 0
    # None: all of the suite's tests. Otherwise those within these ids, or with no id, whichever pytest chose.
    only: Optional[tuple[str, ...]] = None
    is_step: Optional[bool] = None  # it runs the commands of a workflow's step, and no suite
    paths: tuple[str, ...] = ()  # that the command named in place of a suite, from the folder that it ran in
    host: str = ""
    commit: str = ""  # that was checked out
    emulated: str = ""  # the kind of its chips, if they are emulated


@dataclass(frozen=True)
class Described:
    """What the job really runs on."""

    backend: str
    device: str = ""  # empty on CPU
    devices: int = 0
    versions: dict[str, str] = field(default_factory=dict)
    stands_in_for: str = ""  # the backend that the suite asked for, if this is its fallback
    hosts: tuple[str, ...] = ()  # of its nodes, if it has several. Each has these devices.


@dataclass(frozen=True)
class Collected:
    """Tests that the job owes a verdict. `elsewhere` are the ones left to other shards."""

    tests: tuple[str, ...]
    elsewhere: tuple[str, ...] = ()
    base: str = ""  # the folder that the ids start from, if it is not the one that the run started in
    # Tests, classes, files and folders that exist, and that the job does not run. None: not known.
    left_out: Optional[tuple[str, ...]] = None
    showing: Optional[Showing] = None


@dataclass(frozen=True)
class Started:
    test: str


@dataclass(frozen=True)
class SetAside:
    """An attempt at a test that is not its verdict."""

    attempt: Verdict
    why: str


@dataclass(frozen=True)
class Note:
    text: str
    warning: bool = False


@dataclass(frozen=True)
class Printed:
    """Lines that a process has just printed. Its log has them, so the journal does not."""

    test: str
    rank: Optional[int]
    text: str


@dataclass(frozen=True)
class Listed:
    """pytest was asked to show something, such as the tests that it collects, and to run none."""


@dataclass(frozen=True)
class Fault:
    """The job as a whole went wrong."""

    message: str
    exit_code: int
    is_decisive: bool = False  # its code holds even if tests have failed, as when a node is lost


@dataclass(frozen=True)
class JobFinished:
    """The last line. A journal without it was cut short."""

    seconds: float


Event = Union[
    JobStarted,
    Described,
    Collected,
    Started,
    Verdict,
    SetAside,
    Note,
    Printed,
    Listed,
    Offered,
    Settled,
    Learned,
    Passes,
    Fault,
    JobFinished,
]
EVENTS: Codec[Event] = Codec(Event)


def fault_of(error: CiLibError) -> Fault:
    return Fault(str(error), error.exit_code, is_decisive=isinstance(error, NodeError))
