"""A suite and a job, as the runner is told about them. Times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Optional

from ci_lib.model.gates import Gate
from ci_lib.model.ipc.codec import Codec
from ci_lib.model.ipc.import_log import Learned

MAX_RANKS = 256
# "torchrun": every rank runs the unmarked tests. "script": each file runs as `python FILE`.
LAUNCHERS = ("torchrun", "script")


@dataclass(frozen=True)
class Override:
    """Settings for the tests whose id matches `pattern`, in which `*` and `?` are wildcards."""

    pattern: str
    requires: Gate = field(default_factory=Gate)
    timeout: Optional[float] = None
    devices: Optional[int] = None
    alone: bool = False
    disabled: Optional[str] = None  # the reason
    expect_deaths: bool = False
    retries: Optional[int] = None


@dataclass(frozen=True)
class Suite:
    """Which tests to run, and how. It has either `tests` or `commands`."""

    name: str
    tests: tuple[str, ...] = ()  # paths or pytest node ids
    commands: tuple[str, ...] = ()  # shell commands, each run as `ranks` processes
    pytest_args: tuple[str, ...] = ()
    ranks: Optional[int] = None
    backend: Optional[str] = None  # None: what the machine has
    fallback: Optional[str] = None
    launch: Optional[str] = None  # one of LAUNCHERS
    span_files: bool = False  # unmarked tests of all files share one pytest session
    requires: Gate = field(default_factory=Gate)
    overrides: tuple[Override, ...] = ()
    env: dict[str, str] = field(default_factory=dict)  # values may hold placeholders such as {rank}
    cwd: str = ""  # the tests' working folder, from the project's root
    timeout: float = 300.0
    file_timeout: Optional[float] = None
    grace: float = 10.0  # for a parent that waits on a dead rank, and for a process that is exiting
    device_wait: float = 600.0
    retries: int = 0
    jobs: Optional[int] = None
    threads: Optional[int] = None
    reuse: bool = False
    cold: bool = False
    preload: tuple[str, ...] = ()
    private_folder: bool = True
    private_network: bool = False


@dataclass(frozen=True)
class Cell:
    """One point of a matrix. Axes besides CLAIMED_AXES are the user's own, and reach the environment."""

    id: str
    axes: dict[str, str] = field(default_factory=dict)


CLAIMED_AXES = ("device", "cann", "torch", "torch_npu", "python")


@dataclass(frozen=True)
class Shard:
    index: int  # from 1
    count: int


@dataclass(frozen=True)
class Debug:
    """Lends the caller's terminal to one rank, and suspends every deadline."""

    rank: int
    stdin: str  # paths that open the caller's streams
    stdout: str


@dataclass(frozen=True)
class JobSpec:
    """All that the runner needs. Paths are absolute, as the runner sees them."""

    suite: Suite
    root: str  # where pytest starts, and what the suite's paths are relative to
    results: str  # the job's folder, for logs and kept files
    seed: int
    cell: Optional[Cell] = None  # a named cell, which the machine must match
    shard: Optional[Shard] = None
    durations: dict[str, float] = field(default_factory=dict)  # by test id
    only: tuple[str, ...] = ()  # test ids; empty means all
    stands_in_for: str = ""  # the backend that the suite asked for, if `suite` is its fallback
    debug: Optional[Debug] = None
    learned: Learned = field(default_factory=Learned)  # by earlier runs
    files: tuple[str, ...] = ()  # import only these: the caller's own session has chosen the tests


SPECS: Codec[JobSpec] = Codec(JobSpec)
