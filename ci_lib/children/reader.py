"""The reading end of a gang's ledger, in the supervisor."""

from __future__ import annotations

import contextlib
import time
from dataclasses import replace
from pathlib import Path

from ci_lib.children.entries import ENTRIES, Ended, Entry
from ci_lib.children.rules.deaths import Child, Children
from ci_lib.judging import stacks
from ci_lib.model.ipc.gang_files import intact_file, ledger_file, programs_file
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.watching import WatchedGang


class LedgerFiles:
    def __init__(self, scratch: str) -> None:
        self._read_to = {programs_file(scratch): 0, ledger_file(scratch): 0}
        self._mark, self._is_torn = Path(intact_file(scratch)), False

    def new_entries(self) -> list[Entry]:
        entries = []
        for path in self._read_to:
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                file.seek(self._read_to[path])
                for line in (line for line in file if line.endswith(b"\n")):
                    self._read_to[path] += len(line)
                    try:
                        entries.append(ENTRIES.decode(line))
                    except ValueError:
                        self._is_torn = True
        return entries

    def has_lost_evidence(self) -> bool:
        """Say whether an entry has been lost since the last call."""
        was_torn, self._is_torn = self._is_torn, False
        if self._mark.exists():
            return was_torn
        self._mark.touch()
        return True


class Ledger(LedgerFiles):
    def __init__(self, gang: WatchedGang) -> None:
        super().__init__(gang.scratch)
        self._gang = gang
        self.children = Children()
        self.test = ""

    def update(self) -> None:
        # Looked at first: what a child says of its own end is in the ledger by the time it is a zombie.
        zombies = [self._gang.look_up(child.pid) for child in self.children.living()]
        for entry in self.new_entries():
            self.children.record(entry, self.test)
        for zombie in zombies:
            if zombie and zombie.exit_code:
                self.children.record(Ended(zombie.pid, zombie.exit_code, time.monotonic()), self.test)

    def result(self, child: Child) -> RankResult:
        result = child.result()
        if result.fate is not Fate.DIED:
            return result
        stack = self._gang.stack_of(child.pid)
        return replace(result, message=result.message + stacks.place(stack), detail=stack)

    def unnoticed(self) -> list[Child]:
        return [child for child in self.children.unnoticed() if child.born and not child.born.managed]

    def stragglers(self) -> list[Child]:
        """Return the living children of the running test itself."""
        own = (
            child
            for child in self.children.living()
            if child.born and not child.born.by_fixture and child.born_in == self.test
        )
        return [child for child in own if self._gang.is_alive(child.pid)]
