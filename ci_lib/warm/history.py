"""The supervisor learns from each gang's import log what later gangs and runs should have preloaded."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace

from ci_lib.imports import kinds, sources
from ci_lib.model.import_log import (
    COLLECTION,
    ENTRIES,
    LEARNED,
    PLUGINS,
    ColdStart,
    ImportLog,
    Learned,
    Repeated,
    children_of,
)
from ci_lib.model.ipc.gang_files import import_log_file, learned_file
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.slugs import digest
from ci_lib.warm import guesses

_MAX_PROGRAMS, _MAX_SCRIPTS = 10_000, 300
_OFTEN = 5
_EARLIER = " (found by an earlier run; delete imports.json in the results to try again)"


class ImportHistory:
    def __init__(self, spec: JobSpec) -> None:
        self._root = spec.root
        # `ci-lib test` has one name for all its suites.
        self.collection = (
            f"{COLLECTION} {digest(repr((spec.suite.tests, spec.suite.pytest_args, spec.files)))}"
        )
        # An old record may name other modules than those of the base.
        programs = {
            name: tuple(filter(kinds.is_base, modules)) for name, modules in spec.learned.programs.items()
        }
        cold = {name: why.removesuffix(_EARLIER) + _EARLIER for name, why in spec.learned.cold.items()}
        self.learned = Learned(programs, cold)
        self.cold_starts: list[ColdStart] = []
        self.repeated: list[Repeated] = []
        self._this_run = Learned()
        self._gangs_that_imported: Counter[str] = Counter()  # by module: the gangs that had to import it
        self._guesses: dict[str, tuple[str, ...]] = {}  # by test file
        self._guess_counts: Counter[str] = Counter()  # by module: the files that seem to use it

    def program_of(self, file: str) -> str:
        return os.path.relpath(file, self._root)

    def write_hints(self, gang: str, files: Iterable[str]) -> None:
        """Give a gang what is known of its children."""
        known = self.learned
        scripts = [program for program in known.programs if program.startswith("python ")][-_MAX_SCRIPTS:]
        tests = list(map(self.program_of, files))
        programs = (*scripts, *map(children_of, tests), *map(guesses.launchers_of, tests))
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

    def merge_log(self, gang: str, is_first_session: bool = False) -> None:
        """Learn from the gang's log, and remove it so that no entry counts twice."""
        log = self.read(gang)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(import_log_file(gang))
        programs = dict(log.programs)
        collected = programs.pop(COLLECTION, None)
        if is_first_session and collected is not None:
            programs[self.collection] = collected
        self.learned.add(programs)
        self._this_run.add(programs)
        self._gangs_that_imported.update(log.seconds.keys() - (collected or ()))
        for file in log.guesses.keys() - self._guesses.keys():
            self._guesses[file] = log.guesses[file]
            self._guess_counts.update(log.guesses[file])
        self.cold_starts += log.cold_starts()
        self.repeated += log.repeated

    def mark_cold(self, gang: str, pid: int, why: str) -> None:
        """From now on, start cold the program that this process of the gang was running."""
        if program := self.read(gang).program_of(pid):
            self.learned.cold[program] = why

    def why_cold(self, file: str) -> str:
        return self.learned.cold.get(self.program_of(file), "") if self.learned.cold and file else ""

    def for_first_session(self, paths: Iterable[str]) -> list[str]:
        """Return what collection imported in an earlier run, or guess from each path's first file and conftests."""
        if self.collection in self.learned.cold:
            return []
        if self.collection in self.learned.programs:
            return list(self.learned.programs[self.collection])
        places = dict.fromkeys(
            os.path.abspath(os.path.join(self._root, path.partition("::")[0])) for path in paths
        )
        files = [file for place in places for file in itertools.islice(sources.test_files(place), 1)]
        conftests = dict.fromkeys(
            conftest for file in files for conftest in sources.conftests_above(file, self._root)
        )
        source = "\n".join(map(sources.read, (*conftests, *files)))
        return [] if guesses.prepares_for_torch(source) else guesses.on_import(source)

    def may_start_children(self, paths: Collection[str]) -> bool:
        """Say no only for files that have run before, and have never started any."""
        files = [self.program_of(os.path.join(self._root, path.partition("::")[0])) for path in paths]
        known = self.learned.programs
        return not files or any(file not in known or children_of(file) in known for file in files)

    def for_sessions(self) -> list[str]:
        return list(self.learned.programs.get(PLUGINS, ()))

    def for_tests(self, file: str, is_repeated: bool) -> list[str]:
        """Return what the file's processes will import later on. A repeated file has many gangs in turn."""
        own = self.learned.programs.get(self.program_of(file))
        if own is None:
            guessed = self._guesses.get(file, ())
            own = tuple(module for module in guessed if is_repeated or self._guess_counts[module] > 1)
        return [*own, *(module for module, count in self._gangs_that_imported.items() if count > 1)]

    def often_imported(self) -> set[str]:
        """Return the modules that have by now cost about as much as new warm parents for children would."""
        return {module for module, count in self._gangs_that_imported.items() if count >= _OFTEN}

    def for_all(self, paths: Iterable[str]) -> list[str]:
        """Return all that the job is expected to import, for a parent that outlives it."""
        if self.collection in self.learned.cold:
            return []
        known = (module for modules in self._this_run.programs.values() for module in modules)
        guessed = (module for modules in self._guesses.values() for module in modules)
        return list(dict.fromkeys((*self.for_first_session(paths), *known, *guessed)))

    def to_remember(self) -> Learned:
        """A program that ran is remembered as it ran, so that what it no longer imports is forgotten."""
        ran = self._this_run.programs
        older = {name: modules for name, modules in self.learned.programs.items() if name not in ran}
        return replace(self.learned, programs=dict(list({**older, **ran}.items())[-_MAX_PROGRAMS:]))
