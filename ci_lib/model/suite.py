"""A suite: which tests to run, and how. Times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Optional

from ci_lib.model.gates import Gate
from ci_lib.model.keys import (
    AnyText,
    Arguments,
    Count,
    Day,
    Duration,
    ExistingPath,
    Fallback,
    Reason,
    Variable,
    key,
)
from ci_lib.model.nodes import MAX_NODES
from ci_lib.model.options import OptionKind, option, options_of

DEFAULT_RANKS, MAX_RANKS = 2, 256
MAX_RETRIES = 10

DeviceCount = Annotated[int, Count(1, MAX_RANKS)]
Retries = Annotated[int, Count(0, MAX_RETRIES)]


@dataclass(frozen=True)
class Override:
    """Settings for the tests whose id matches `pattern`, in which `*` and `?` are wildcards."""

    pattern: str
    requires: Gate = key("Further gates for these tests.", factory=Gate)
    timeout: Optional[Duration] = key("In place of the suite's.", None)
    devices: Optional[DeviceCount] = key("The devices that these tests lease.", None)
    alone: bool = key("Run nothing beside these tests.", False)
    disabled: Optional[Reason] = key("Skip these tests, for this reason.", None)
    expect_deaths: bool = key("A child process that dies is no failure.", False)
    retries: Optional[Retries] = key("In place of the suite's.", None)
    ignore_collectives: bool = key("Do not record or check these tests' collectives.", False)
    ignore_races: bool = key("Do not check these tests for races.", False)
    env: dict[Variable, AnyText] = key(
        "Further variables. These tests get processes of their own.", factory=dict
    )
    xfail: Optional[Reason] = key("These tests are expected to fail, for this reason.", None)
    inputs: tuple[str, ...] = key(
        "For `affected`: further globs and $VARIABLES that these tests depend on.", ()
    )
    quarantine: Optional[Reason] = key(
        "These tests run, but their failures do not count, for this reason.", None
    )
    until: Day = key("The last day of the quarantine, in UTC.", "")


@dataclass(frozen=True)
class Suite:
    """Which tests to run, and how. It has either `tests` or `commands`."""

    name: str
    tests: tuple[str, ...] = key(
        "Files, folders, pytest node ids and globs. ! excludes, and @ reads a file.", (), is_form=True
    )
    excluded: tuple[str, ...] = ()  # paths or node ids within `tests`
    commands: tuple[str, ...] = key(
        "Shell commands. Each is one case, run as `ranks` processes.", (), name="command", is_form=True
    )
    pytest_args: Arguments = key(
        "A list of arguments, or one text to split as a shell does.", (), only_with="tests"
    )
    ranks: Optional[int] = option(
        None,
        OptionKind.COUNT,
        "The default world size, and the devices that an unmarked test gets.",
        limits=(1, MAX_RANKS),
        may_be_axis=True,
    )
    nodes: int = option(
        1,
        OptionKind.COUNT,
        "The hosts that each test's ranks are spread over.",
        limits=(1, MAX_NODES),
        has_flag=False,
    )
    backend: Optional[str] = option(None, OptionKind.BACKEND, "By default, that of the machine's devices.")
    fallback: tuple[Fallback, ...] = key(
        "With no cell named and no device: gloo, emulated, or [emulated, gloo] for the first that is at hand.",
        (),
    )
    emulate: Optional[str] = option(
        None,
        OptionKind.CHIP,
        "Run on eight emulated chips of this kind, A2 or A3.",
        has_key=False,  # a step's `emulate` and a suite's `fallback` set it
    )
    launch: Optional[str] = option(
        None,
        OptionKind.LAUNCHER,
        "torchrun: every rank runs each file. script: each file runs as `python FILE`.",
        only_with="tests",
    )
    span_files: bool = option(
        False,
        OptionKind.SWITCH,
        "Give all files one pytest session, as plain pytest does.",
        only_with="tests",
    )
    requires: Gate = key("Gates on devices and versions.", factory=Gate)
    overrides: tuple[Override, ...] = key(
        "Settings for the tests whose id matches a pattern.", (), written=dict[str, Override]
    )
    env: dict[Variable, AnyText] = key(
        "Values may hold placeholders such as {rank}, and {env:NAME}.", factory=dict
    )
    secret_names: tuple[str, ...] = ()  # the variables whose values are written nowhere
    cwd: ExistingPath = key("The working folder of the tests. By default, the project's root.", "")
    timeout: float = option(300.0, OptionKind.SECONDS, "The time limit for each test.")
    file_timeout: Optional[float] = option(
        None, OptionKind.SECONDS, "The time limit for all the tests of one file."
    )
    grace: float = option(
        10.0, OptionKind.SECONDS, "How long a process may wait for a dead rank, or take to exit."
    )
    device_wait: float = option(600.0, OptionKind.SECONDS, "How long to wait for free devices.")
    retries: int = option(
        0, OptionKind.COUNT, "How many more times to try a test that fails.", limits=(0, MAX_RETRIES)
    )
    jobs: Optional[int] = option(
        None,
        OptionKind.COUNT_OR_AUTO,
        "How many files and marked tests may run at once. By default, unmarked files run one at a time.",
        limits=(1, 1024),
    )
    threads: Optional[int] = option(
        None, OptionKind.COUNT, "The OpenMP threads of each process.", limits=(1, 4096)
    )
    reuse: bool = option(
        False,
        OptionKind.SWITCH,
        "Keep ranks and their process group from one marked test to the next.",
    )
    cold: bool = option(False, OptionKind.SWITCH, "Start new interpreters instead of forking.")
    ignore_collectives: bool = option(
        False,
        OptionKind.SWITCH,
        "Do not record collectives, or check that the ranks agree.",
    )
    check_races: bool = option(
        False,
        OptionKind.SWITCH,
        "Fail a test that uses memory while a call on it is pending. Emulated chips always check.",
    )
    ignore_races: bool = option(False, OptionKind.SWITCH, "Do not check for races, even on emulated chips.")
    affected: bool = option(
        False, OptionKind.SWITCH, "Leave out the tests that have passed, and that no change since can affect."
    )
    audit_affected: bool = option(
        False, OptionKind.SWITCH, "Run every test, and report the failures that `affected` would have missed."
    )
    inputs: tuple[str, ...] = key(
        "For `affected`: globs and $VARIABLES that only native code reads. `!` rules out a program or a $VARIABLE.",
        (),
    )
    preload: tuple[str, ...] = key("Modules for the warm parent to import.", ())
    private_network: bool = option(
        False, OptionKind.SWITCH, "Give the processes of each test a network namespace.", has_flag=False
    )

    @property
    def world_size(self) -> int:
        """Return the size for a test that needs ranks, and does not say how many."""
        return self.ranks or max(DEFAULT_RANKS, self.nodes)

    @property
    def records_passes(self) -> bool:
        return self.affected or self.audit_affected

    @property
    def values_of_env(self) -> list[str]:
        return [
            *self.env.values(),
            *(value for override in self.overrides for value in override.env.values()),
        ]


OPTIONS = options_of(Suite)
# These only choose, order or repeat tests. Every other field may change a result. So a change of it ends the passes
# that `affected` has recorded, and its flag is part of the command that reproduces a failure.
SCHEDULING_FIELDS = (
    "name",
    "tests",
    "excluded",
    "retries",
    "jobs",
    "device_wait",
    "affected",
    "audit_affected",
)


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


ANY_RANK = -1  # to debug: in each gang, the first that stops


@dataclass(frozen=True)
class Debug:
    """Lends the caller's terminal to one rank."""

    rank: int
    stdin: str  # paths that open the caller's streams
    stdout: str
    is_post_mortem: bool = False  # the rank also stops where an exception ends it

    @property
    def is_for_any_rank(self) -> bool:
        return self.rank == ANY_RANK
