"""Which deaths among the processes that a test starts itself count against the test.

Every Python process in a gang appends to one ledger; `Children` reads it back.
"""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from ci_lib.children.entries import (
    BeyondLease,
    Born,
    Conflict,
    Ended,
    Entry,
    Measured,
    Noticed,
    OutputRead,
    PassedOn,
    Raced,
    Ranked,
    ShellEnded,
    Signalled,
    Survived,
    TaskFailed,
    Waiting,
)
from ci_lib.judging.joint_verdict import lost_its_peer
from ci_lib.model.nodes import pid_text
from ci_lib.model.results.memory import PeakMemory, by_rank
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.model.text import ending

# Test harnesses like torch's exit with these to say "skipped". To other programs they are errors.
SKIP_CODES = range(72, 90)


@dataclass
class Child:
    pid: int
    born: Born | None = None
    born_in: str = ""  # a test id
    ended: Ended | None = None
    ended_in: str = ""
    signals: set[int] = field(default_factory=set)
    ranked: Ranked | None = None
    is_started_unseen: bool = False  # as by a shell, so `born` is our own guess
    is_launcher: bool = False  # a rank descends from it
    is_output_read: bool = False
    is_passed_on: bool = False
    failed_task: TaskFailed | None = None
    task_failed_in: str = ""
    # Places in the ledger, which give the order of things.
    born_at: int = 0
    signalled_at: int = 0
    ended_at: int = 0
    noticed_at: int = 0

    @property
    def noticed(self) -> bool:
        return self.noticed_at > 0

    @property
    def name(self) -> str:
        assert self.born
        return (
            f"rank {self.ranked.rank}"
            if self.ranked and not self.born.name.startswith("rank")
            else self.born.name
        )

    @property
    def is_program(self) -> bool:
        return self.born is not None and self.born.is_program

    @property
    def is_pooled(self) -> bool:
        return self.born is not None and self.born.managed

    @property
    def is_watched(self) -> bool:
        return self.born is not None and (not self.is_program or self.ranked is not None)

    @property
    def has_failed(self) -> bool:
        return self.ended is not None and self.ended.code != 0

    @property
    def has_skip_code(self) -> bool:
        return self.ended is not None and self.ended.code in SKIP_CODES and not self.ended.skipped

    @property
    def was_ended_by_test(self) -> bool:
        """Say whether it died of a signal that the test sent, directly or through its handler."""
        if self.ended is None:
            return False
        if self.ended.code < 0:
            return -self.ended.code in self.signals
        return bool(self.signals & {signal.SIGTERM, signal.SIGINT})

    @property
    def test(self) -> str:
        """Return the test that is responsible for it.

        What a shared fixture starts serves whichever test is running.
        """
        return self.ended_in if self.born and self.born.by_fixture else self.born_in

    def may_be_peer_of(self, other: Child) -> bool:
        is_own = self.born is not None and not self.born.managed
        return is_own and self.ended_in == other.ended_in and other.born_at < self.ended_at

    def excuses(self, other: Child) -> bool:
        """Say whether the test knows of this one's end, and the other's only follows from it or repeats it."""
        if not (self.ended and other.ended and self.ended_in == other.ended_in):
            return False
        if self.noticed and other.ended.code > 0 and not other.ended.message:
            # A harness's own skip code, say. The read cannot speak for a child that came after it.
            return other.ended.code == self.ended.code and other.born_at < self.noticed_at
        is_known = self.noticed or (self.was_ended_by_test and self.signalled_at < other.ended_at)
        return is_known and self.may_be_peer_of(other) and lost_its_peer(other.result())

    def may_hold_up(self, wait: Waiting) -> bool:
        """Say whether its death, unnoticed so far, can be why its parent's wait does not end."""
        assert self.born
        assert self.ended
        if self.born.managed:  # only `Pool` waits for ever for a dead worker; the others raise
            return wait.module == "multiprocessing.pool"
        is_skip = self.ended.skipped or self.ended.code in SKIP_CODES
        return not (is_skip and wait.module == "multiprocessing.process")  # `join`, on one that is at work

    def as_ended_by_task(self) -> Child:
        assert self.failed_task
        task = self.failed_task
        return replace(self, ended=Ended(self.pid, 1, task.at, task.message, task.detail, place=task.place))

    def result(self) -> RankResult:
        assert self.born
        assert self.ended
        ended, caught = self.ended, self.failed_task
        if caught and self.is_program and ended.code > 0 and not ended.message:
            ended = replace(
                ended, at=caught.at, message=caught.message, detail=caught.detail, place=caught.place
            )
        fate = Fate.SKIPPED if ended.skipped else Fate.FAILED if ended.message else Fate.DIED
        name = f"{self.name} ({pid_text(self.pid)})"
        if not ended.code and not ended.skipped:
            return RankResult(None, Fate.PASSED, child=name, at=ended.at)
        message = ended.message or ending(ended.code)
        return RankResult(
            None,
            fate,
            message,
            ended.detail,
            child=name,
            at=ended.at,
            signal=max(0, -ended.code),
            is_waiting=ended.is_failed_wait,
            first_error=ended.first_error,
            place=ended.place,
            first_place=ended.first_place,
        )


class Children:
    def __init__(self) -> None:
        self.by_pid: dict[int, Child] = {}
        self.waits: dict[int, Waiting] = {}
        self.conflicts: list[Conflict] = []
        self.survived: list[Survived] = []  # since the last test was judged
        self.memory: tuple[PeakMemory, ...] = ()  # likewise
        self.races: dict[tuple[int, str], Raced] = {}  # by pid and message, since the last test was judged
        self.has_killed = False  # a signal has ended a child, which may have held a device
        self._mask: BeyondLease | None = None
        self._place = 0

    def record(self, entry: Entry, test: str) -> None:
        if isinstance(entry, Waiting):
            self.waits[entry.pid] = entry
            return
        if isinstance(entry, Conflict):
            self.conflicts.append(entry)
            return
        if isinstance(entry, BeyondLease):
            self._mask = self._mask or entry
            return
        if isinstance(entry, Survived):
            self.survived.append(entry)
            return
        if isinstance(entry, Measured):
            self.memory = by_rank((*self.memory, entry.peak))
            return
        if isinstance(entry, Raced):
            self.races.setdefault((entry.pid, entry.message), entry)
            return
        if isinstance(entry, ShellEnded):
            self._record_shell(entry, test)
            return
        self.has_killed |= isinstance(entry, Signalled) or (isinstance(entry, Ended) and entry.code < 0)
        self._place += 1
        child = self.by_pid.setdefault(entry.pid, Child(entry.pid))
        if isinstance(entry, Born):
            if child.born is not None and not child.is_started_unseen:  # the pid has come round again
                child = self.by_pid[entry.pid] = Child(entry.pid)
            child.born, child.born_in, child.born_at, child.is_started_unseen = (
                entry,
                test,
                self._place,
                False,
            )
        elif isinstance(entry, Ranked):
            self._record_rank(child, entry, test)
        elif isinstance(entry, TaskFailed):
            child.failed_task, child.task_failed_in = entry, test
        elif isinstance(entry, OutputRead):
            child.is_output_read = True
        elif isinstance(entry, (Noticed, PassedOn)):
            child.noticed_at = child.noticed_at or self._place
            child.is_passed_on |= isinstance(entry, PassedOn)
        elif child.ended is not None:
            pass  # nothing that follows a death excuses it, or describes it better
        elif isinstance(entry, Signalled):
            child.signals.add(entry.number)
            child.signalled_at = child.signalled_at or self._place
        else:
            child.ended, child.ended_in, child.ended_at = entry, test, self._place

    def _record_rank(self, child: Child, entry: Ranked, test: str) -> None:
        child.ranked = entry if entry.has_joined else child.ranked or entry
        for ancestor in filter(None, map(self.by_pid.get, entry.ancestors)):
            ancestor.is_launcher = True
        if child.born is None:
            child.born = Born(entry.pid, entry.ancestors[0], "program", False, False, is_program=True)
            child.born_in, child.born_at, child.is_started_unseen = test, self._place, True

    def _record_shell(self, entry: ShellEnded, test: str) -> None:
        """The shell is the caller's child that a rank descends from, and that nobody has reported so far."""
        for rank in list(self.by_pid.values()):
            line = (rank.pid, *rank.ranked.ancestors) if rank.ranked and rank.born_in == test else ()
            if entry.pid not in line[1:]:
                continue
            pid = line[line.index(entry.pid) - 1]
            shell = self.by_pid.get(pid)
            if shell is None or shell.born is None or shell.is_started_unseen:
                self.record(Born(pid, entry.pid, "program", False, False, is_program=True), test)
                self.record(Ended(pid, entry.code, entry.at), test)
                if entry.is_noticed:
                    self.record(Noticed(pid), test)

    def take_mask(self) -> BeyondLease | None:
        mask, self._mask = self._mask, None
        return mask

    def living(self) -> list[Child]:
        return [
            child
            for child in self.by_pid.values()
            if child.born and (child.is_watched or child.is_launcher) and not child.ended
        ]

    def deaths(self) -> list[Child]:
        """Return the children that ended badly or skipped, and not because the test ended them."""
        ended = (
            child
            for child in self.by_pid.values()
            if child.is_watched and child.ended and (child.ended.code or child.ended.skipped)
        )
        return [child for child in ended if not child.was_ended_by_test and not child.is_passed_on]

    def failed_tasks(self, test: str) -> list[Child]:
        """Return the workers of pools whose tasks have failed, the earliest first."""
        failed = (
            child.as_ended_by_task()
            for child in self.by_pid.values()
            if child.is_pooled and child.task_failed_in == test and child.failed_task
        )
        return sorted(failed, key=lambda child: child.result().at)

    def is_noticed(self, child: Child) -> bool:
        """A test that knows of a process's failure need not know of those inside it."""
        if child.is_program:
            return self._is_reported(child)
        line: list[Child] = [child]
        while line[-1].born and (parent := self.by_pid.get(line[-1].born.parent)) and parent not in line:
            line.append(parent)
        return any(member.noticed or (member.has_failed and member.is_output_read) for member in line)

    def _is_reported(self, program: Child) -> bool:
        """A launcher passes its rank's failure on by failing too. What a shell has looked at is not known."""
        assert program.ranked
        known = (self.by_pid.get(pid) for pid in (program.pid, *program.ranked.ancestors))
        line = [member for member in known if member and member.born and not member.is_started_unseen]
        failed = list(takewhile(lambda member: member.has_failed, line))
        if not failed or not program.ranked.has_joined:
            return True
        return any(
            member.noticed or member.was_ended_by_test or member.is_output_read
            for member in line[len(failed) - 1 :]
        )

    def unnoticed(self) -> list[Child]:
        """Return the deaths that nothing excuses. It is no excuse that a launcher knows of its rank's end."""
        others = [
            child
            for child in self.by_pid.values()
            if not child.is_program or (child.ranked and self.is_noticed(child))
        ]
        return [
            child
            for child in self.deaths()
            if not self.is_noticed(child) and not any(other.excuses(child) for other in others)
        ]

    def forget_attempt(self, test: str, ended_at: float) -> None:
        """Drop the children of an attempt that a plugin has discarded."""
        self.survived = [entry for entry in self.survived if entry.at >= ended_at]
        for child in list(self.by_pid.values()):
            if child.test == test and child.ended and child.ended.at < ended_at:
                del self.by_pid[child.pid]

    def forget(self, test: str) -> None:
        """Drop the ended children of a test that has been judged. A launcher's ranks may outlive it."""
        self.survived, self.memory = [], ()
        self.races = {}
        needed = {pid for child in self.living() if child.ranked for pid in child.ranked.ancestors}
        self.by_pid = {
            pid: child
            for pid, child in self.by_pid.items()
            if pid in needed or not (child.ended and child.test == test)
        }


def underlying_failure(failure: RankResult, known: Sequence[Child]) -> RankResult | None:
    """Return the child's failure that the test's own only passes on. `known` are the children that it has noticed."""
    is_about_exit = failure.message.startswith("torch.multiprocessing.spawn.ProcessExitedException")
    is_hang = failure.fate is Fate.TIMED_OUT

    def may_be_cause(child: Child, result: RankResult) -> bool:
        if child.is_program:  # any program that a rank starts inherits its `RANK`
            has_joined = bool(child.ranked and child.ranked.has_joined)
            return has_joined or failure.rank is None or child.is_started_unseen
        return (
            is_about_exit
            or (is_hang and child.is_pooled)
            or bool(result.detail and result.message in failure.raised)
        )

    results = ((child, child.result()) for child in known)
    causes = [
        result for child, result in results if result.fate is not Fate.SKIPPED and may_be_cause(child, result)
    ]
    return min(causes, key=lambda result: (lost_its_peer(result), result.at), default=None)
