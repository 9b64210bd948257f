"""What the runner and its workers say to each other.

Every process that the runner starts is a worker with a `Task`. A worker may collect tests, and
then either runs them or becomes a *keeper*: it forks the ranks of one gang at a time, reports
their exits, and adopts whatever they orphan, so that it can sweep up after them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Optional, Union

from ci_lib.model.codec import Codec
from ci_lib.model.gates import Gate
from ci_lib.model.results import RankResult
from ci_lib.model.suite import Debug


@dataclass(frozen=True)
class Session:
    """A pytest session."""

    args: tuple[str, ...]
    seed: int
    late_variables: tuple[str, ...] = ()  # those that ranks get only after a keeper has forked them
    coverage_parts: str = ""  # a folder of coverage data to report on, instead of collecting tests


@dataclass(frozen=True)
class Task:
    """What a new process is to be."""

    log: str
    root: str  # of the project
    workdir: str
    env: dict[str, str] = field(default_factory=dict)
    suite_env: dict[str, str] = field(default_factory=dict)  # may be read on import, unlike `env`
    preload: tuple[str, ...] = ()  # imported first; a fork has them already
    cold: bool = False
    session: Optional[Session] = None  # None if the keeper has collected already
    command: str = ""
    keeper: bool = False
    private_network: bool = False
    warm_spawn: bool = False
    trial: bool = False  # only prove that the device works after a fork
    rank: Optional[int] = None
    world_size: int = 0  # if set, ranks join a process group before their tests
    backend: str = ""
    device_type: str = ""
    store_port: int = 0  # filled in by the keeper, which binds it
    store_fd: int = -1
    debug: Optional[Debug] = None

    @property
    def has_terminal(self) -> bool:
        return self.debug is not None and self.debug.rank == (self.rank or 0)

    @property
    def reports_by_exit_code(self) -> bool:
        return bool(self.command or self.trial or (self.session and self.session.coverage_parts))


@dataclass(frozen=True)
class Test:
    id: str
    file: str
    ranks: Optional[int] = None  # None: unmarked; 0: the suite's
    gates: tuple[Gate, ...] = ()
    reuse: Optional[bool] = None
    timeout: Optional[float] = None


@dataclass(frozen=True)
class Uncollected:
    """A file or folder that failed or skipped itself on import."""

    id: str
    file: str
    result: RankResult


@dataclass(frozen=True)
class Collection:
    tests: tuple[Test, ...] = ()
    deselected: tuple[str, ...] = ()  # a plugin may choose differently among one file's tests than among all
    uncollected: tuple[Uncollected, ...] = ()
    rootdir: str = ""
    inifile: str = ""
    misuse: str = ""  # of a marker or of pytest's command line
    fork_hazard: str = ""
    maxfail: int = 0
    coverage: bool = False

    @property
    def pinned_args(self) -> tuple[str, ...]:
        """These make a session over one file name its tests as this one did."""
        options = (("--rootdir", self.rootdir), ("-c", self.inifile))
        return tuple(word for option in options if option[1] for word in option)

    @cached_property
    def ids(self) -> frozenset[str]:
        return frozenset((*(test.id for test in self.tests), *self.deselected))


# Runner to worker


@dataclass(frozen=True)
class Fork:
    """Comes with the new process's end of its channel."""

    serial: int
    task: Task


@dataclass(frozen=True)
class Sweep:
    """End every descendant, or only those whose worker has died and left them to this keeper."""

    only_orphans: bool = False


@dataclass(frozen=True)
class Compact:
    """Many forks are coming, so it pays to make them cheaper."""


@dataclass(frozen=True)
class Run:
    test: str
    following: str = ""  # pytest keeps the fixtures that this test needs


@dataclass(frozen=True)
class Leave:
    """Close the connections to the other ranks. The end of the channel means: exit."""


# Worker to runner


@dataclass(frozen=True)
class Forked:
    serial: int
    pid: int


@dataclass(frozen=True)
class Exited:
    serial: int
    code: int
    at: float


@dataclass(frozen=True)
class Swept:
    leaks: tuple[str, ...] = ()
    survivors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Collecting:
    """What pytest is importing now, to blame if it crashes or hangs. Empty: no file in particular."""

    id: str = ""
    file: str = ""


@dataclass(frozen=True)
class Failing:
    """Sent at once, since the teardown that comes before `Finished` may hang."""

    result: RankResult


@dataclass(frozen=True)
class Finished:
    result: RankResult
    properties: dict[str, str] = field(default_factory=dict)
    operations: int = 0  # issued on the default group so far


Message = Union[
    Task, Fork, Sweep, Compact, Run, Leave, Forked, Exited, Swept, Collecting, Collection, Failing, Finished
]
MESSAGES: Codec[Message] = Codec(Message)
