"""Which deaths among the processes that a test starts itself count against the test.

Every Python process in a gang appends to one ledger; `Children` reads it back.
"""

from __future__ import annotations

import signal
from dataclasses import dataclass, field

from ci_lib.decisions.joint_verdict import lost_its_peer
from ci_lib.model.ipc.child_entries import Born, Conflict, Ended, Entry, Noticed, Signalled, Waiting
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.model.text import ending

# torch's and torch_npu's test harnesses exit with these to say "skipped".
SKIP_CODES = range(72, 90)


@dataclass
class Child:
    pid: int
    born: Born | None = None
    born_in: str = ""  # a test id
    ended: Ended | None = None
    ended_in: str = ""
    signals: set[int] = field(default_factory=set)
    # Places in the ledger, which give the order of things.
    born_at: int = 0
    signalled_at: int = 0
    ended_at: int = 0
    noticed_at: int = 0

    @property
    def noticed(self) -> bool:
        return self.noticed_at > 0

    @property
    def caused(self) -> bool:
        """Whether it died of a signal that the test sent, directly or through its handler."""
        if self.ended is None:
            return False
        if self.ended.code < 0:
            return -self.ended.code in self.signals
        return bool(self.signals & {signal.SIGTERM, signal.SIGINT})

    @property
    def test(self) -> str:
        """The test that answers for it. What a shared fixture starts serves whichever test is running."""
        return self.ended_in if self.born and self.born.by_fixture else self.born_in

    def may_be_peer_of(self, other: Child) -> bool:
        is_own = self.born is not None and not self.born.managed
        return is_own and self.ended_in == other.ended_in and other.born_at < self.ended_at

    def excuses(self, other: Child) -> bool:
        """Whether the test knows of this one's end, and the other's only follows from it or repeats it."""
        if not (self.ended and other.ended and self.ended_in == other.ended_in):
            return False
        if self.noticed and other.ended.code > 0 and not other.ended.message:
            # A harness's own skip code, say. The read cannot speak for a child that came after it.
            return other.ended.code == self.ended.code and other.born_at < self.noticed_at
        is_known = self.noticed or (self.caused and self.signalled_at < other.ended_at)
        return is_known and self.may_be_peer_of(other) and lost_its_peer(other.result())

    def may_hold_up(self, wait: Waiting) -> bool:
        """Whether its death, unnoticed so far, can be why its parent's wait does not end."""
        assert self.born
        assert self.ended
        if self.born.managed:  # only `Pool` waits for ever for a dead worker; the others raise
            return wait.module == "multiprocessing.pool"
        is_skip = self.ended.skipped or self.ended.code in SKIP_CODES
        return not (is_skip and wait.module == "multiprocessing.process")  # `join`, on one that is at work

    def result(self) -> RankResult:
        assert self.born
        assert self.ended
        ended = self.ended
        fate = Fate.SKIPPED if ended.skipped else Fate.FAILED if ended.message else Fate.DIED
        name = f"{self.born.name} (pid {self.pid})"
        if not ended.code:
            return RankResult(None, Fate.PASSED, child=name, at=ended.at)
        message = ended.message or ending(ended.code)
        return RankResult(
            None, fate, message, ended.detail, child=name, at=ended.at, signal=max(0, -ended.code)
        )


class Children:
    def __init__(self) -> None:
        self.by_pid: dict[int, Child] = {}
        self.waits: dict[int, Waiting] = {}
        self.conflicts: list[Conflict] = []
        self._place = 0

    def record(self, entry: Entry, test: str) -> None:
        if isinstance(entry, Waiting):
            self.waits[entry.pid] = entry
            return
        if isinstance(entry, Conflict):
            self.conflicts.append(entry)
            return
        self._place += 1
        child = self.by_pid.setdefault(entry.pid, Child(entry.pid))
        if isinstance(entry, Born):
            if child.born is not None:  # the pid has come round again
                child = self.by_pid[entry.pid] = Child(entry.pid)
            child.born, child.born_in, child.born_at = entry, test, self._place
        elif isinstance(entry, Noticed):
            child.noticed_at = child.noticed_at or self._place
        elif child.ended is not None:
            pass  # nothing that follows a death excuses it, or describes it better
        elif isinstance(entry, Signalled):
            child.signals.add(entry.number)
            child.signalled_at = child.signalled_at or self._place
        else:
            child.ended, child.ended_in, child.ended_at = entry, test, self._place

    def living(self) -> list[Child]:
        return [child for child in self.by_pid.values() if child.born and not child.ended]

    def deaths(self) -> list[Child]:
        """Children that ended badly, and not because the test ended them."""
        return [c for c in self.by_pid.values() if c.born and c.ended and c.ended.code and not c.caused]

    def is_noticed(self, child: Child) -> bool:
        """A test that knows of a process's failure need not know of those inside it."""
        line: list[Child] = [child]
        while line[-1].born and (parent := self.by_pid.get(line[-1].born.parent)) and parent not in line:
            line.append(parent)
        return any(one.noticed for one in line)

    def unnoticed(self) -> list[Child]:
        """The deaths that nothing excuses."""
        return [
            child
            for child in self.deaths()
            if not self.is_noticed(child)
            and not (child.ended and child.ended.code in SKIP_CODES and not child.ended.skipped)
            and not any(other.excuses(child) for other in self.by_pid.values())
        ]

    def forget(self, test: str) -> None:
        """Drops the ended children of a test that has been judged."""
        self.by_pid = {pid: c for pid, c in self.by_pid.items() if not (c.ended and c.test == test)}
