"""Which changes of files are saves, and start a round.

Between rounds any change is one, but for an editor's own files. During a round, the tests may be the writers.
What their Python code writes is recorded. Native code and other programs write unseen, so a change then counts
only for an *input*: Python source, a file that a round has read as it found it, or one that rounds have left alone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

TICK_NANOSECONDS = 20_000_000  # a file's time may be this much behind the clock
_MOST_DOUBTFUL_ROUNDS = 2  # in a row, that an unseen writer may have started
_LAG_NANOSECONDS = 1_000_000_000  # after a round, for a program such as `tee` to write its last lines


@dataclass(frozen=True)
class Round:
    """What a round's processes have logged. Times are in nanoseconds, and paths are resolved."""

    began: int = 0
    ended: int = 0
    read: Mapping[str, Collection[str]] = field(default_factory=dict)  # each file's states at those moments
    written: Collection[str] = ()  # files, and new folders
    ran_programs: bool = False  # that are not Python


@dataclass(frozen=True)
class Change:
    path: str
    state: str  # it begins with the time of the change, and is empty if the file is gone
    is_ignored: bool = False  # as an editor's swap file is, or by git


@dataclass(frozen=True)
class Decision:
    saved: tuple[str, ...] = ()
    given_up: tuple[str, ...] = ()  # inputs that count as the tests' output from now on


def time_of(state: str) -> int:
    return int(state.partition(" ")[0] or 0)


class Saves:
    def __init__(self, existing: Iterable[str]) -> None:
        """`existing` are the project's files before the first round."""
        self._round, self._rounds = Round(), 0
        self._read: set[str] = set()  # by any round, as it found them
        self._left_alone = set(existing)  # no round has seen them change
        self._saved: set[str] = set()  # between rounds
        self._outputs: set[str] = set()  # of the last round
        self._given_up: set[str] = set()
        self._doubtful_rounds = 0
        self._is_first_look = False  # since the last round
        self.shares_files = False  # a round has changed a file and read it, so the order of tests may matter

    def end_round(self, ended: Round) -> None:
        self._round, self._outputs, self._is_first_look = ended, set(), True
        self._rounds += 1
        for path, states in ended.read.items():
            times, is_written = list(map(time_of, states)), self._is_written(path)
            if any(0 < time < ended.began for time in times) or (_is_source(path) and not is_written):
                self._read.add(path)
            self.shares_files |= is_written or (not _is_source(path) and max(times) > ended.began)

    def is_read(self, path: str) -> bool:
        return path in self._read or path in self._round.read

    def decide(self, changes: Iterable[Change]) -> Decision:
        """Call it just after each round, and then whenever files have changed."""
        saved, doubtful = [], []
        for change in filter(self._may_matter, changes):
            path = change.path
            if not self._is_during_round(change):
                self._note_save(path)
                saved.append(path)
                continue
            if self._is_written(path) or not self._has_missed(change):
                self._outputs.add(path)
            elif _is_source(path) and (not self._round.ran_programs or path in self._saved):
                saved.append(path)
            else:
                doubtful.append(path)
            self._left_alone.discard(path)
        self._is_first_look = False
        if saved:
            self._doubtful_rounds = 0
        elif doubtful and self._doubtful_rounds == _MOST_DOUBTFUL_ROUNDS:
            self._given_up.update(doubtful)
            self.shares_files = True
            return Decision(given_up=tuple(doubtful))
        elif doubtful:
            self._doubtful_rounds += 1
        return Decision((*saved, *doubtful))

    def _may_matter(self, change: Change) -> bool:
        return self.is_read(change.path) or (bool(change.state) and not change.is_ignored)

    def _is_during_round(self, change: Change) -> bool:
        path, time = change.path, time_of(change.state)
        if not change.state:  # its time has gone with it
            return self._is_first_look and (self._is_written(path) or path not in self._read)
        if time < self._round.began:  # a file keeps its time when its folder is moved
            return self._is_first_look
        lag = _LAG_NANOSECONDS if path in self._outputs and not self.is_read(path) else 0
        return time < self._round.ended + lag

    def _is_written(self, path: str) -> bool:
        while path and path not in self._round.written:
            path = path.rpartition("/")[0]
        return bool(path)

    def _has_missed(self, change: Change) -> bool:
        """Say whether the file is an input that the round has not seen as it is now."""
        path = change.path
        is_input = _is_source(path) or path in self._read or (path in self._left_alone and self._rounds > 1)
        is_seen = set(self._round.read.get(path, ())) == {change.state}
        return is_input and bool(change.state) and not is_seen and path not in self._given_up

    def _note_save(self, path: str) -> None:
        self._saved.add(path)
        self._left_alone.add(path)
        self._given_up.discard(path)


def _is_source(path: str) -> bool:
    return path.endswith(".py")
