"""What the supervisor and its workers say to each other.

Every process that the supervisor starts is a worker with a `Task`. A worker may collect tests, and
then either runs them or becomes a *keeper*: it forks the ranks of one gang at a time, reports
their exits, and adopts whatever they orphan, so that it can sweep up after them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Optional, Union

from ci_lib.model.codec import Codec
from ci_lib.model.gates import Gate
from ci_lib.model.handover import Offered
from ci_lib.model.import_log import Import
from ci_lib.model.nodes import LOOPBACK
from ci_lib.model.results.memory import PeakMemory
from ci_lib.model.results.records import RankResult, Verdict
from ci_lib.model.showing import Showing
from ci_lib.model.suite import Debug
from ci_lib.model.training import Likeness, Recording


@dataclass(frozen=True)
class Session:
    """A pytest session."""

    args: tuple[str, ...]
    seed: int
    files: tuple[str, ...] = ()  # collect only these, of all that `args` name
    path: tuple[str, ...] = ()  # folders that the other files would have put on `sys.path`
    ignored: tuple[str, ...] = ()  # files that crash or hang on import, even where `args` name them
    is_first: bool = False  # its collection decides which tests there are
    owns_cache: bool = True  # or else another session tells pytest's cache what has failed
    may_be_forked: bool = False
    makes_offer: bool = False  # for the plain pytest that has started the job
    worker_input: str = ""  # as JSON, if the session stands for one of xdist's workers
    coverage_parts: str = ""  # a folder of coverage data to report on, instead of collecting tests


@dataclass(frozen=True)
class Script:
    """A file to run as `python FILE`."""

    file: str
    args: tuple[str, ...]
    seed: int


@dataclass(frozen=True)
class Task:
    """What a new process is to be."""

    log: str
    root: str  # of the project
    cwd: str
    env: dict[str, str] = field(default_factory=dict)
    suite_env: dict[str, str] = field(default_factory=dict)  # may be read on import, unlike `env`
    required: tuple[str, ...] = ()  # modules that it must have; a fork has them already
    preload: tuple[Import, ...] = ()  # modules that a keeper imports for its forks
    why_cold: str = ""  # if set, the process is a new interpreter
    session: Optional[Session] = None  # None if the keeper has collected already
    script: Optional[Script] = None
    command: str = ""
    keeper: bool = False
    is_root: bool = False  # of the job's process tree
    private_network: bool = False
    warm_parent: bool = False  # fork one for the tests' children, before the tests are imported
    standbys: int = 0  # how many later test files may use the warm parents of its children
    trial: bool = False  # only prove that the device works after a fork
    rank: Optional[int] = None
    local_rank: int = 0
    world_size: int = 0  # if set, ranks join a process group before their tests
    backend: str = ""
    device_type: str = ""
    backend_modules: tuple[str, ...] = ()  # the modules that teach torch that type
    installed_devices: int = 0  # on this machine
    open_retry_delays: tuple[float, ...] = ()  # between tries to open a device that is still taken
    workdir: str = ""  # what `world.workdir` names
    store_address: str = LOOPBACK
    store_port: int = 0  # filled in by the keeper of rank 0, which binds it
    store_fd: int = -1
    debug: Optional[Debug] = None

    @property
    def has_terminal(self) -> bool:
        """Say whether it has it for all its life. Any other process borrows it while it is stopped in pdb."""
        return (
            self.debug is not None and not self.debug.is_for_any_rank and self.rank in (None, self.debug.rank)
        )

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
    timeout: Optional[float] = None  # 0: no limit
    marks: str = ""  # their names, to show that another session has the same
    likeness: Optional[Likeness] = None


@dataclass(frozen=True)
class Uncollected:
    """A file or folder that failed or skipped itself on import."""

    id: str
    file: str
    result: RankResult
    began: float = 0.0  # its import, on the clock that the ranks share


@dataclass(frozen=True)
class ImportEffects:
    """What importing the tests did, as far as it decides who may be forked from the session."""

    hazard: str = ""  # to any fork
    variables: tuple[str, ...] = ()  # that it read
    differs_by_rank: str = ""  # what else ranks would wrongly share
    library_modules: int = 0  # that it imported from outside the base
    is_seeded: bool = False
    needs_own_process: str = ""  # why a fork would not do for a file's session
    sets_variables: tuple[str, ...] = ()  # files that set one which torch had read already
    starts_processes: tuple[str, ...] = ()  # files whose tests seem to
    imports: tuple[Import, ...] = ()
    path: tuple[str, ...] = ()  # what it added to `sys.path`
    why_cold: str = ""


@dataclass(frozen=True)
class XdistWorker:
    env: dict[str, str]
    input: str  # JSON


@dataclass(frozen=True)
class Collection:
    tests: tuple[Test, ...] = ()
    deselected: tuple[Test, ...] = ()  # a hook may choose differently among one file's tests than among all
    uncollected: tuple[Uncollected, ...] = ()
    files: tuple[str, ...] = ()  # all that were imported, with or without tests
    left_out: tuple[str, ...] = ()  # tests, classes, files and folders
    last_failed_file: str = ""  # in pytest's cache
    rootdir: str = ""
    inifile: str = ""
    misuse: str = ""  # of a marker or of pytest's command line
    notices: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    effects: ImportEffects = field(default_factory=ImportEffects)
    shared_state: dict[str, tuple[str, ...]] = field(
        default_factory=dict
    )  # by description: the files that use it
    xdist_workers: tuple[XdistWorker, ...] = ()  # with `--dist=each`
    maxfail: int = 0
    timeout: float = 0.0  # pytest-timeout's, for tests without its marker
    coverage: bool = False
    measures_libraries: bool = False  # coverage is asked for more than the project's folders
    showing: Showing = field(default_factory=Showing)
    offered: Offered = field(default_factory=Offered)

    @property
    def pinned_args(self) -> tuple[str, ...]:
        """These make a session over one file name its tests as this one did."""
        options = (("--rootdir", self.rootdir), ("-c", self.inifile))
        return tuple(word for option in options if option[1] for word in option)

    @cached_property
    def by_id(self) -> dict[str, Test]:
        return {test.id: test for test in (*self.deselected, *self.tests)}


# Supervisor to worker


@dataclass(frozen=True)
class Fork:
    """Start a process. The new process's end of its channel comes with this message."""

    serial: int
    task: Task


@dataclass(frozen=True)
class Sweep:
    """End every descendant, or only those whose worker has died and left them to this keeper."""

    only_orphans: bool = False


@dataclass(frozen=True)
class Ping:
    """A keeper answers with an empty `Swept`."""


@dataclass(frozen=True)
class Compact:
    """Many forks are coming, so it pays to make them cheaper."""


@dataclass(frozen=True)
class RunTest:
    test: str
    following: str = ""  # pytest keeps the fixtures that this test needs
    recording: Optional[Recording] = None  # of its training


@dataclass(frozen=True)
class RunAhead:
    """After each of these, go on to the next without an order, for as long as there is nothing to judge."""

    tests: tuple[str, ...]


@dataclass(frozen=True)
class BecomeKeeper:
    """Become a keeper, with the tests imported."""


@dataclass(frozen=True)
class Finish:
    """End the session. `verdicts` are those of its tests that other processes ran."""

    verdicts: tuple[Verdict, ...] = ()
    worker_outputs: tuple[str, ...] = ()  # of xdist's workers, as JSON


@dataclass(frozen=True)
class Leave:
    """Close the connections to the other ranks. The end of the channel means: exit."""


# Worker to supervisor


@dataclass(frozen=True)
class Forked:
    serial: int
    pid: int
    store_port: int = 0


@dataclass(frozen=True)
class Exited:
    serial: int
    code: int
    at: float
    fork_error: str = ""  # if set, the process never began
    lost: str = ""  # if set, nothing is known of it, since this has become of its node


@dataclass(frozen=True)
class Swept:
    leaks: tuple[str, ...] = ()
    survivors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ready:
    """A keeper has done its imports. With a hazard, it must not be used."""

    hazard: str = ""
    variables: tuple[str, ...] = ()  # that native code has read, and so its forks cannot change
    misuse: str = ""


@dataclass(frozen=True)
class RestartClock:
    """The test's deadline starts again, with this limit. None: the test's usual one."""

    seconds: Optional[float] = None


@dataclass(frozen=True)
class SessionEnded:
    status: int = 0  # what pytest's exit status became after its tests, if not what they gave
    said: str = ""  # by the hooks that ran at the end
    warnings: tuple[str, ...] = ()
    changed_state: tuple[str, ...] = ()  # of plugins
    is_listing: bool = False  # pytest was asked to show something instead of running tests
    worker_output: str = ""  # as JSON, if the session stood for one of xdist's workers


@dataclass(frozen=True)
class Collecting:
    """What pytest is importing now, to blame if it crashes or hangs. Empty: no file in particular."""

    id: str = ""
    file: str = ""
    at: float = 0.0


@dataclass(frozen=True)
class Raising:
    """A test has raised.

    This comes before pytest formats the traceback, which can take minutes. A plugin may yet change the outcome.
    """

    result: Optional[RankResult] = None  # None: it has not become a failure
    may_be_expected: bool = False
    reruns: int = 0  # that a plugin is sure to want, should the rank be stopped before it can say so


@dataclass(frozen=True)
class Discarded:
    """A plugin runs the test again, in the same process."""

    result: RankResult
    at: float


@dataclass(frozen=True)
class Failing:
    """A test has failed. This is sent at once, since the teardown that comes before `Finished` may hang."""

    result: RankResult


@dataclass(frozen=True)
class TraceChunk:
    """A rank on another node sends what it has recorded of its training, before `Finished`."""

    name: str
    text: str


@dataclass(frozen=True)
class Finished:
    result: RankResult
    properties: dict[str, str] = field(default_factory=dict)
    operations: int = 0  # issued on the default group so far
    warnings: tuple[str, ...] = ()
    stop: str = ""  # why pytest would run no further test
    is_ahead: bool = False  # the next test has begun, so the supervisor cannot measure the following
    seconds: float = 0.0
    log_size: int = 0
    reruns: int = 0  # a plugin wants to run the test again, up to this often
    memory: Optional[PeakMemory] = None  # of a rank
    suite_properties: tuple[tuple[str, ...], ...] = ()


Message = Union[
    Task,
    Fork,
    Sweep,
    Ping,
    Compact,
    RunTest,
    RunAhead,
    BecomeKeeper,
    Finish,
    Leave,
    Forked,
    Exited,
    Swept,
    Ready,
    RestartClock,
    SessionEnded,
    Collecting,
    Collection,
    Raising,
    Discarded,
    Failing,
    TraceChunk,
    Finished,
]
MESSAGES: Codec[Message] = Codec(Message)
