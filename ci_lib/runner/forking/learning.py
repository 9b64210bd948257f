"""Learns from each gang's import log what later gangs, and later runs, should have preloaded."""

from __future__ import annotations

import contextlib
import copy
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from ci_lib.imports import kinds, prediction
from ci_lib.model.ipc.gang_files import import_log_file, learned_file
from ci_lib.model.ipc.import_log import (
    COLLECTION,
    ENTRIES,
    LEARNED,
    PLUGINS,
    ColdStart,
    Import,
    ImportLog,
    Learned,
    children_of,
)
from ci_lib.model.slugs import digest
from ci_lib.model.suite import JobSpec

_MAX_PROGRAMS, _MAX_SCRIPTS = 10_000, 300
_EARLIER = " (found by an earlier run; delete imports.json in the results to try again)"


class Learning:
    def __init__(self, spec: JobSpec) -> None:
        self._root = spec.root
        # `ci-lib test` has one name for all its suites.
        self.collection = (
            f"{COLLECTION} {digest(repr((spec.suite.tests, spec.suite.pytest_args, spec.files)))}"
        )
        self.learned = replace(
            copy.deepcopy(spec.learned), programs=self._with_folders(spec.learned.programs, True)
        )

        for name, why in spec.learned.cold.items():
            self.learned.cold[name] = why.removesuffix(_EARLIER) + _EARLIER
        self.cold_starts: list[ColdStart] = []
        self._this_run = Learned()
        self._repeats: Counter[str] = Counter()  # by module: the gangs that had to import it

    def program_of(self, file: str) -> str:
        return os.path.relpath(file, self._root)

    def tell(self, gang: str, files: Iterable[str]) -> None:
        """Gives a gang what is known of its children."""
        known = self.learned
        scripts = [program for program in known.programs if program.startswith("python ")][-_MAX_SCRIPTS:]
        programs = (*scripts, *(children_of(self.program_of(file)) for file in files))
        theirs = {program: known.programs[program] for program in programs if program in known.programs}
        with open(learned_file(gang), "wb") as file:
            file.write(LEARNED.encode(replace(known, programs=theirs)))

    def read(self, gang: str) -> ImportLog:
        log = ImportLog()
        with contextlib.suppress(FileNotFoundError), open(import_log_file(gang), "rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):
                    log.record(ENTRIES.decode(line))
        return log

    def absorb(self, gang: str, is_first_session: bool = False) -> None:
        """Takes the gang's log away, so that no entry counts twice."""
        log = self.read(gang)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(import_log_file(gang))
        programs = dict(log.programs)
        collected = programs.pop(COLLECTION, None)
        if is_first_session and collected is not None:
            programs[self.collection] = collected
        self.learned.add(programs)
        self._this_run.add(programs)
        self._repeats.update(log.repeats.keys() - (collected or ()))
        self.cold_starts += log.cold_starts()

    def start_cold(self, gang: str, pid: int, why: str) -> None:
        """From now on, for the program that this process of the gang was running."""
        if program := self.read(gang).program_of(pid):
            self.learned.cold[program] = why

    def why_cold(self, file: str) -> str:
        return self.learned.cold.get(self.program_of(file), "") if self.learned.cold and file else ""

    def for_first_session(self) -> list[Import]:
        return [one for one in self.learned.imports_of(self.collection) if not one.folder]

    def for_sessions(self) -> list[Import]:
        return self.learned.imports_of(PLUGINS)

    def for_tests(self, file: str, is_repeated: bool) -> list[Import]:
        """What the file's processes will import later on. `is_repeated`: it has many gangs, one after another."""
        program = self.program_of(file)
        own = self.learned.imports_of(program)
        if is_repeated and program not in self.learned.programs:
            own = prediction.on_use(prediction.read(file))
        common = (Import(module) for module, count in self._repeats.items() if count > 1)
        return [
            *(one for one in own if is_repeated or kinds.is_trusted(one.module)),
            *(
                one
                for one in common
                if kinds.is_trusted(one.module) and not self.learned.is_unsafe(one.module)
            ),
        ]

    def to_remember(self) -> Learned:
        """A program that ran is remembered as it ran, so that what it no longer imports is forgotten."""
        older = {
            name: one for name, one in self.learned.programs.items() if name not in self._this_run.programs
        }
        programs = [(name, one) for name, one in {**older, **self._this_run.programs}.items() if one]
        return replace(self.learned, programs=self._with_folders(dict(programs[-_MAX_PROGRAMS:]), False))

    def _with_folders(
        self, programs: dict[str, dict[str, str]], are_absolute: bool
    ) -> dict[str, dict[str, str]]:
        def convert(folder: str) -> str:
            whole = os.path.normpath(os.path.join(self._root, folder))
            return whole if are_absolute else os.path.relpath(whole, self._root)

        return {
            name: {module: folder and convert(folder) for module, folder in modules.items()}
            for name, modules in programs.items()
        }
