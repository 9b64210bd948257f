"""What programs import, as a gang's processes log it and as later processes and runs learn it.

A *program* is a name for processes that are expected to import the same modules: the tests of one
file, the `multiprocessing` children of those tests, or one script.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Union

from ci_lib.model.codec import Codec
from ci_lib.model.text import counted

COLLECTION = "(collection)"
PLUGINS = "(plugins)"
_CHILDREN = " (children)"
_BY_ANOTHER_PROGRAM = "started by a shell or another program that is not Python"


@dataclass(frozen=True)
class Import:
    """A module of the base, for a warm parent to import."""

    module: str
    env: dict[str, str] = field(default_factory=dict)  # what the program sets before it imports the module


@dataclass(frozen=True)
class ProgramBegan:
    """From now on, the process runs this program."""

    pid: int
    parent: int
    program: str
    why_cold: str = ""


@dataclass(frozen=True)
class Imported:
    pid: int
    parent: int
    module: str  # empty for one that is not of the base
    seconds: float = 0.0  # of CPU time; none if a warm parent had imported it
    is_cold: bool = False  # the process is a new interpreter


@dataclass(frozen=True)
class Guessed:
    """The sources of a test file suggest that its tests will import these modules of the base."""

    file: str
    modules: tuple[str, ...]


Entry = Union[ProgramBegan, Imported, Guessed]
ENTRIES: Codec[Entry] = Codec(Entry)


@dataclass
class Learned:
    """This record is stored between runs, so it holds the value of no variable."""

    programs: dict[str, tuple[str, ...]] = field(default_factory=dict)  # each one's modules of the base
    cold: dict[str, str] = field(default_factory=dict)  # programs that must start cold, and why

    def add(self, programs: Mapping[str, Iterable[str]]) -> None:
        for program, modules in programs.items():
            self.programs[program] = tuple(dict.fromkeys((*self.programs.get(program, ()), *modules)))


LEARNED: Codec[Learned] = Codec(Learned)


def children_of(program: str) -> str:
    return program if program.endswith(_CHILDREN) else program + _CHILDREN


class ImportLog:
    """It reads one gang's entries. An import counts for its process's program, and for those that started it."""

    def __init__(self) -> None:
        self.programs: dict[str, dict[str, None]] = {}
        self.repeats: Counter[str] = Counter()  # by module: the processes that had to import it themselves
        self.guesses: dict[str, tuple[str, ...]] = {}  # by test file
        self._begun: dict[int, ProgramBegan] = {}
        self._cold_seconds: dict[int, float] = {}

    def record(self, entry: Entry) -> None:
        if isinstance(entry, Guessed):
            self.guesses[entry.file] = entry.modules
            return
        if isinstance(entry, ProgramBegan):
            self._begun[entry.pid] = entry
            self.programs.setdefault(entry.program, {})
            if parent := self._begun.get(entry.parent):
                self.programs.setdefault(children_of(parent.program), {})
            return
        if entry.pid not in self._begun and entry.parent in self._begun and not entry.is_cold:
            program = children_of(self._begun[entry.parent].program)
            self._begun[entry.pid] = ProgramBegan(entry.pid, entry.parent, program)
        if entry.seconds and entry.module:
            self.repeats[entry.module] += 1
        if entry.is_cold:
            parent = self._begun.get(entry.parent)
            if entry.pid not in self._begun and parent and parent.why_cold:  # it had no warm parent to offer
                program = children_of(parent.program)
                self._begun[entry.pid] = ProgramBegan(entry.pid, entry.parent, program, parent.why_cold)
            self._cold_seconds[entry.pid] = self._cold_seconds.get(entry.pid, 0.0) + entry.seconds
        pid, seen = entry.pid, set()
        while entry.module and pid in self._begun and pid not in seen:
            seen.add(pid)
            self.programs.setdefault(self._begun[pid].program, {})[entry.module] = None
            pid = self._begun[pid].parent

    def program_of(self, pid: int) -> str:
        return self._begun[pid].program if pid in self._begun else ""

    def cold_starts(self) -> list[ColdStart]:
        """Return the cold starts that imported something. A program that imports nothing is quickest cold."""
        return [
            ColdStart(self._begun[pid].why_cold if pid in self._begun else _BY_ANOTHER_PROGRAM, seconds)
            for pid, seconds in self._cold_seconds.items()
            if pid not in self._begun or self._begun[pid].why_cold
        ]


@dataclass(frozen=True)
class ColdStart:
    why: str
    seconds: float


def cold_summary(starts: Iterable[ColdStart], most_reasons: int = 8) -> str:
    """Return a summary for the console, or nothing if there was no cold start."""
    by_reason: dict[str, list[float]] = {}
    for start in starts:
        by_reason.setdefault(start.why, []).append(start.seconds)
    if not by_reason:
        return ""
    count, seconds = sum(map(len, by_reason.values())), sum(map(sum, by_reason.values()))
    lines = [f"{counted(count, 'process')} started cold, and spent {seconds:.1f} s of CPU time on imports:"]
    dearest = sorted(by_reason.items(), key=lambda pair: -sum(pair[1]))
    lines += [f"  {len(times)} ({sum(times):.1f} s): {why}" for why, times in dearest[:most_reasons]]
    if len(dearest) > most_reasons:
        lines.append(f"  and others, for {counted(len(dearest) - most_reasons, 'more reason')}")
    return "\n".join(lines)
