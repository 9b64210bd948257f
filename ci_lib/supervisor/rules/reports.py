"""What a gang tells the dispatcher, and what it may ask. It reports facts, and the scoreboard keeps count."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Union

from ci_lib.model.batches import Batch, Case
from ci_lib.model.results.records import Verdict
from ci_lib.supervisor.rules.void_attempts import Reason

# While it lives


@dataclass(frozen=True)
class Began:
    """A test has started."""

    case: Case


@dataclass(frozen=True)
class Attempt:
    """A test has got a result."""

    case: Case
    verdict: Verdict
    has_run: bool = False  # or else the result is that of its import or of a gate
    can_be_retried: bool = False
    plugin_retries: int = 0  # that a pytest plugin asks for, besides the case's own
    discarded: tuple[Verdict, ...] = ()  # earlier failures, after which a plugin ran it again in its process
    stop: str = ""  # why pytest would run no further test


@dataclass(frozen=True)
class VoidAttempt:
    """A recorded fact shows that a result says nothing about its test, so the test runs again."""

    verdict: Verdict
    reason: Reason
    why: str


@dataclass(frozen=True)
class Interrupted:
    """The job was stopped while a test was running."""

    verdict: Verdict


@dataclass(frozen=True)
class FailedLater:
    """A test had passed, and one of its children has died since."""

    verdict: Verdict


@dataclass(frozen=True)
class FailedOutside:
    """Something has gone wrong that belongs to no test, such as a hook at the end of a session."""

    verdict: Verdict


@dataclass(frozen=True)
class Adopted:
    """The gang has collected tests that the job did not know."""

    cases: Batch
    left_out: tuple[str, ...] | None = None
    script: str = ""  # that has started them, and so owes no verdict of its own unless it fails


@dataclass(frozen=True)
class TimeSpent:
    """This counts towards a file's `file_timeout`."""

    file: str
    seconds: float


# When it has ended. `units.next_unit` says what runs after each ending.


@dataclass(frozen=True)
class Done:
    """Its processes have exited in order."""


@dataclass(frozen=True)
class Unfit:
    """Its processes had to be ended: after a crash, after a timeout, or with ranks out of step."""


@dataclass(frozen=True)
class CollectedDifferently:
    """Its files alone do not give the tests that they give among all files."""


@dataclass(frozen=True)
class ImportFailed:
    """It crashed or hung before its first test."""

    verdict: Verdict
    cases: Batch


@dataclass(frozen=True)
class WarmStartFailed:
    """A recorded fact shows that a warm start did not hold. The attempt is void, whatever its outcome."""

    verdict: Verdict
    why: str
    earlier: Batch  # the tests that had not failed on this gang


@dataclass(frozen=True)
class CrashedAtExit:
    """A process has crashed after its tests."""

    verdict: Verdict
    earlier: Batch


@dataclass(frozen=True)
class ScriptEnded:
    """Under `--launch script`, the file's own code has come to its end."""

    script: Case
    verdict: Verdict | None  # None: its tests speak for it
    earlier: Batch
    waiting: Batch  # tests that it had started before, and has not started this time


GangEnd = Union[Done, Unfit, CollectedDifferently, ImportFailed, WarmStartFailed, CrashedAtExit, ScriptEnded]
Progress = Union[Began, Attempt, VoidAttempt, Interrupted, FailedLater, FailedOutside, Adopted, TimeSpent]
Report = Callable[[Union[Progress, GangEnd]], None]


class Standings(Protocol):
    """The questions that the scoreboard answers. None of them changes anything."""

    @property
    def why_stopped(self) -> str:
        """Say why no further test is to start, if that is so."""

    def time_left(self, case: Case) -> float:
        """Return what is left of the limit for the test's file."""

    def may_start(self, case: Case) -> bool:
        """Say whether the job still goes on, and the test's file still has time."""

    def is_due(self, test: str) -> bool:
        """Say whether the test is owed an attempt, be it the first or another."""

    def may_be_set_aside(self, test: str, reason: Reason) -> bool:
        """Say whether the test may have another void attempt for this reason."""

    def awaits_retry(self, test: str) -> bool:
        """Say whether the test has a failure that its next attempt may replace."""

    def verdict_of(self, test: str) -> Verdict | None:
        """Return the verdict that counts so far, without its long texts."""
