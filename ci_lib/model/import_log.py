"""What programs import, as a gang's processes log it and as later processes and runs learn it.

A *program* is a name for processes that are expected to import the same modules: the tests of one
file, the `multiprocessing` children of those tests, or one script.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Union

from ci_lib.model.codec import Codec
from ci_lib.model.text import counted

COLLECTION = "(collection)"
PLUGINS = "(plugins)"
_CHILDREN = " (children)"
_BY_ANOTHER_PROGRAM = "started by a shell or another program that is not Python"
_BY_EXEC = "a program has replaced itself with it"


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


@dataclass(frozen=True)
class HelperBegan:
    """A new interpreter that runs no program of the tests, such as a warm parent."""

    pid: int
    why: str


@dataclass(frozen=True)
class Repeated:
    """A warm child has done some of its first imports itself, since they cannot be shared."""

    why: str
    seconds: float


Entry = Union[ProgramBegan, Imported, Guessed, HelperBegan, Repeated]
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
        self.seconds: dict[str, float] = {}  # by module, of the processes that had to import it themselves
        self.guesses: dict[str, tuple[str, ...]] = {}  # by test file
        self.repeated: list[Repeated] = []
        self._begun: dict[int, ProgramBegan] = {}
        self._cold_seconds: dict[int, float] = {}  # of each new interpreter
        self._helpers: dict[int, str] = {}

    def record(self, entry: Entry) -> None:
        if isinstance(entry, Guessed):
            self.guesses[entry.file] = entry.modules
            return
        if isinstance(entry, Repeated):
            self.repeated.append(entry)
            return
        if isinstance(entry, HelperBegan):
            self._helpers[entry.pid] = entry.why
            self._cold_seconds.setdefault(entry.pid, 0.0)
            return
        if isinstance(entry, ProgramBegan):
            self._begun[entry.pid] = entry
            if entry.parent and entry.why_cold:  # it may be one that we cannot watch
                self._cold_seconds.setdefault(entry.pid, 0.0)
            self.programs.setdefault(entry.program, {})
            if parent := self._begun.get(entry.parent):
                self.programs.setdefault(children_of(parent.program), {})
            return
        if entry.pid not in self._begun and entry.parent in self._begun and not entry.is_cold:
            program = children_of(self._begun[entry.parent].program)
            self._begun[entry.pid] = ProgramBegan(entry.pid, entry.parent, program)
        if entry.seconds and entry.module:
            self.seconds[entry.module] = self.seconds.get(entry.module, 0.0) + entry.seconds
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
        """Return every new interpreter."""
        return [
            ColdStart(self._why_cold(pid), seconds, pid in self._helpers)
            for pid, seconds in self._cold_seconds.items()
        ]

    def _why_cold(self, pid: int) -> str:
        if pid in self._helpers:
            return self._helpers[pid]
        return (self._begun[pid].why_cold or _BY_EXEC) if pid in self._begun else _BY_ANOTHER_PROGRAM


@dataclass(frozen=True)
class ColdStart:
    why: str
    seconds: float  # on slow imports
    is_helper: bool = False


def cold_summary(starts: Sequence[ColdStart], repeated: Sequence[Repeated] = ()) -> str:
    """Return a summary for the console, or nothing. First come the programs that a warm start would speed up."""
    slow = [start for start in starts if start.seconds and not start.is_helper]
    others = [start for start in starts if not start.seconds or start.is_helper]
    lines = _by_reason(f"{counted(len(slow), 'process')} started cold, and", slow)
    lines += _by_reason(counted(len(others), "other new interpreter" if slow else "new interpreter"), others)
    lines += _by_reason(
        f"{counted(len(repeated), 'process')} could not share all first imports, and", repeated
    )
    return "\n".join(lines)


def _by_reason(subject: str, starts: Sequence[ColdStart | Repeated], most_reasons: int = 8) -> list[str]:
    by_reason: dict[str, list[float]] = {}
    for start in starts:
        by_reason.setdefault(start.why, []).append(start.seconds)
    if not by_reason:
        return []
    lines = [f"{subject} spent {sum(start.seconds for start in starts):.1f} s of CPU time on imports:"]
    dearest = sorted(by_reason.items(), key=lambda pair: -sum(pair[1]))
    lines += [f"  {len(times)} ({sum(times):.1f} s): {why}" for why, times in dearest[:most_reasons]]
    if len(dearest) > most_reasons:
        lines.append(f"  and others, for {counted(len(dearest) - most_reasons, 'more reason')}")
    return lines
