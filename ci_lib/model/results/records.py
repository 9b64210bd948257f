"""What became of each rank of a test, and of the test. These records are stored in journals."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Optional

from ci_lib.model.results.memory import PeakMemory


class Fate(Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    FAILED = "failed"  # the test raised
    ERROR = "error"  # its setup or teardown raised
    DIED = "died"  # the process ended in the test or its teardown, perhaps after it `had_failed`
    TIMED_OUT = "timed out"
    LOST_PEER = "lost its peer"
    STOPPED = "stopped"  # by ci-lib


class Outcome(Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    XFAILED = "xfailed"
    FAILED = "failed"
    ERROR = "error"

    @property
    def is_bad(self) -> bool:
        return self in (Outcome.FAILED, Outcome.ERROR)


class FailureKind(Enum):
    RAISED = "raised"  # or, for a command, exited with an error
    DIED = "died"
    TIMED_OUT = "timed out"
    LOST_PEER = "lost peer"  # every process that failed only saw another go
    LEFT_PEERS = "left peers"  # a rank finished while others waited for it
    MISMATCH = "mismatch"  # ranks disagree about a collective
    DEADLOCK = "deadlock"
    NEVER_ANSWERED = "never answered"  # a rank finished without making a call that others made
    RACE = "race"  # memory was used while other work on it was pending
    STRICT_XFAIL = "strict xfail"
    INTERRUPTED = "interrupted"
    NO_RESULT = "no result"


_BETWEEN_RANKS = (
    FailureKind.LEFT_PEERS,
    FailureKind.MISMATCH,
    FailureKind.DEADLOCK,
    FailureKind.NEVER_ANSWERED,
)


class Phase(Enum):
    START = "before any test ran"
    IMPORT = "on import"
    SETUP = "setup"
    TEST = "test"
    TEARDOWN = "teardown"
    AFTER_TEST = "after the test had returned"
    SESSION_END = "at the end of the session"
    EXIT = "after its tests"

    @property
    def prefix(self) -> str:
        """Return the start of a message. Within a test there is none, since the traceback shows the phase."""
        return "" if self in (Phase.SETUP, Phase.TEST, Phase.TEARDOWN) else f"{self.value}: "


@dataclass(frozen=True)
class RankResult:
    """One process's part in a test. Texts are bounded; the whole output is in `log`."""

    rank: Optional[int]  # None: the one process of an unmarked test, or a child that the test started
    fate: Fate
    message: str = ""  # one line
    detail: str = ""  # traceback or stack
    output: str = ""
    log: str = ""  # relative to the job's folder
    child: str = ""  # names a process that the test started itself
    at: float = 0.0  # when, on the clock that the ranks share
    xfail: Optional[str] = None  # the reason of an xfail that covers this fate
    strict: bool = False  # that xfail forbids a pass
    phase: Phase = Phase.TEST
    signal: int = 0  # that killed it
    is_waiting: bool = False  # for its peers, when it was stopped
    node: str = ""  # its number and host, in a job with several
    had_failed: bool = False  # by itself, before it died or hung
    # An exception before this fate: the start of a group or a chain, or one that it kept.
    first_error: str = ""
    # The user's lines that raised its exception and that first one. No message has them, so that a failure keeps
    # its signature when a line moves.
    place: str = ""
    first_place: str = ""

    @property
    def raised(self) -> str:
        """Return its exceptions' whole texts, without the source code and the values that a traceback quotes."""
        lines = self.detail.splitlines()
        marked = [line for line in lines if line.startswith("E ")]  # by pytest
        return "\n".join([self.message, *(marked or (line for line in lines if not line.startswith(" ")))])

    @property
    def is_expected_failure(self) -> bool:
        return self.fate in (Fate.FAILED, Fate.ERROR) and self.xfail is not None

    @property
    def who(self) -> str:
        return self.child or ("the test process" if self.rank is None else f"rank {self.rank}")


@dataclass(frozen=True)
class Verdict:
    """One attempt at one test. `ranks` leads with the cause, and is empty for a plain pass."""

    test: str  # pytest's node id; a file's path if it could not be collected; or a command
    outcome: Outcome
    message: str = ""  # one line: the cause of a failure, or the reason for a skip
    seconds: float = 0.0
    ranks: tuple[RankResult, ...] = ()
    hints: tuple[str, ...] = ()
    infrastructure: bool = False  # the machine is to blame
    attempt: int = 1
    properties: dict[str, str] = field(default_factory=dict)  # from pytest's record_property
    warnings: tuple[str, ...] = ()  # as pytest would show them
    # Of a failure. Journals from before these four were recorded have the defaults.
    kind: Optional[FailureKind] = None
    phase: Phase = Phase.TEST
    rank: Optional[int] = None  # that is to blame
    signal: int = 0
    calls: str = ""  # the ranks' last collectives, side by side
    earlier_tests: tuple[str, ...] = ()  # that had run on the same ranks
    chips: tuple[int, ...] = ()  # the physical ids of its gang's devices
    host: str = ""  # in a job with several nodes, that of the rank to blame. `chips` are that host's.
    # Of a skip by `--affected`: the run in which the test passed, and the time that it took there.
    passed_in: str = ""
    saved: float = 0.0
    # Until when, and why. A failure is then recorded as an expected one, with its `kind`.
    quarantine: str = ""
    reason: str = ""  # why this attempt took place, if it is not the first
    suite_properties: tuple[tuple[str, ...], ...] = ()  # name and value, from record_testsuite_property
    memory: tuple[PeakMemory, ...] = ()  # in rank order
    gaps: tuple[str, ...] = ()  # of a skip on emulated chips: what the test uses and the emulator lacks

    @property
    def is_quarantined_failure(self) -> bool:
        return bool(self.quarantine) and self.outcome is Outcome.XFAILED and self.kind is not None

    @property
    def is_own_failure(self) -> bool:
        """Say whether the test ran and failed, and the machine is not to blame."""
        return self.outcome.is_bad and not self.infrastructure and self.kind is not FailureKind.NO_RESULT

    @property
    def is_fault_of_calls(self) -> bool:
        """Say whether the ranks' collectives did not fit together, whatever a device has then said."""
        return bool(self.calls) and self.outcome is Outcome.FAILED

    @property
    def cause(self) -> str:
        """Return the message without the rank, so that one fault reads alike on whichever rank it strikes."""
        first = self.ranks[0] if self.ranks else None
        if first and first.rank is not None and first.message and self.kind not in _BETWEEN_RANKS:
            return self.phase.prefix + first.message
        return self.message
