"""A pytest plugin that notes what importing the tests does, so that the supervisor can tell who may be forked."""

from __future__ import annotations

import contextlib
import functools
import os
import posix
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

from ci_lib.imports import kinds
from ci_lib.imports import sources as source_files
from ci_lib.model.import_log import Import
from ci_lib.model.ipc.protocol import ImportEffects
from ci_lib.warm import fork_safety, generators, guesses, hidden, hints, imports, variables, watching


class ImportWatch:
    """Make it before pytest starts, since conftests are imported first."""

    def __init__(self) -> None:
        self._env, self._path = posix.environ.copy(), list(sys.path)
        self._first_import = len(imports.base_imports)
        self._resources = fork_safety.Resources()
        self._folder = os.getcwd()
        self._read: set[str] = set()
        self._earlier_modules: set[str] = set()
        # What each process would have for itself, and a module that has read it.
        self._unique: dict[str, str] = {}
        self._sets_variables: list[str] = []
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(generators.watched())

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        """Installed plugins have been imported by now. They serve the session, and not its tests."""
        generators.forget_draws()
        self._earlier_modules = set(sys.modules)
        self._watching.enter_context(variables.on_read(self._note_read, self._note_walk))
        self._watching.enter_context(watching.on_identity(self._note_unique))

    def _note_read(self, name: str, is_copy: bool) -> None:
        if not is_copy and name not in self._read and watching.is_outside_base():
            self._read.add(name)

    def _note_walk(self) -> None:
        if watching.is_unknown_read() and not watching.sought_prefix():
            self._note_unique("the whole environment")

    def _note_unique(self, what: str) -> None:
        self._unique.setdefault(what, watching.importing())

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        """What an installed plugin starts for itself, such as a server for xdist's workers, harms no fork."""
        for hook in config.hook.pytest_configure.get_hookimpls():
            if kinds.is_library(kinds.file_of(hook.function)):
                hook.function = self._excused(hook.function)  # type: ignore[misc]
        yield

    def _excused(self, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def excused(*args: object) -> object:
            with self._resources.excused():
                return function(*args)

        return excused

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Iterator[None]:
        """Alone, the file would have set the variable in time. An earlier file has imported torch."""
        before = dict(os.environ) if isinstance(collector, pytest.Module) and "torch" in sys.modules else None
        yield
        if before is not None and variables.changed(before, now := dict(os.environ)):
            everything = hidden.closure("torch")
            if hidden.changed_variable(everything, now) != hidden.changed_variable(everything, before):
                self._sets_variables.append(str(collector.path))

    def effects(self, session: pytest.Session, end_hook: str) -> ImportEffects:
        """End the watch. `end_hook` names a hook of the project's that runs at the end of a session, if any."""
        unique = [f"of {module} read {what}" for what, module in self._unique.items()]
        unique += ["drew from a generator that nobody had seeded"] if generators.has_drawn() else []
        self._watching.close()
        hazard = self._resources.hazard()
        if os.getcwd() != self._folder:
            hazard = hazard or "changed the work folder"
        own_process = ""
        if module := self._unique.get(watching.PID):
            own_process = f"the import of {module} reads {watching.PID}"
        if end_hook:
            own_process = f"{end_hook} must run at the end of each"
        sources = _sources_by_file(session.items)
        for file, module in {str(item.path): getattr(item, "module", None) for item in session.items}.items():
            hints.guess_for(file, [*filter(kinds.is_project, sources[file]), *_libraries_named_in(module)])
        return ImportEffects(
            hazard,
            tuple(self._read),
            differs_by_rank=unique[0] if unique else "",
            library_modules=sum(map(_is_of_library, sys.modules.keys() - self._earlier_modules)),
            needs_own_process=own_process,
            sets_variables=tuple(self._sets_variables),
            starts_processes=tuple(
                file for file, files in sources.items() if any(map(_mentions_processes, files))
            ),
            imports=tuple(self._imports()),
            path=tuple(entry for entry in dict.fromkeys(sys.path) if entry not in self._path),
        )

    def _imports(self) -> Iterator[Import]:
        for module, before in imports.base_imports[self._first_import :]:
            set_by_then = sorted(
                pair for pair in before.items() - self._env.items() if b"PYTEST" not in pair[0]
            )
            yield Import(module, {os.fsdecode(name): os.fsdecode(value) for name, value in set_by_then})


def _is_of_library(module: str) -> bool:
    return not kinds.is_base(module) and kinds.is_library(kinds.path_of(sys.modules.get(module)))


def _sources_by_file(items: Sequence[pytest.Item]) -> dict[str, set[str]]:
    """Return each test file, with the files of what it uses directly."""
    sources: dict[str, set[str]] = {}
    seen: set[object] = set()
    for item in items:
        files = sources.setdefault(str(item.path), {str(item.path)})
        info = getattr(item, "_fixtureinfo", None)
        if (item.parent, id(info)) not in seen:
            fixtures = (
                [fixture.func for group in info.name2fixturedefs.values() for fixture in group]
                if info
                else []
            )
            files.update(filter(kinds.is_project, map(kinds.file_of, fixtures)))
        if item.parent not in seen:
            used = [*vars(getattr(item, "module", None) or object).values()]
            used += getattr(getattr(item, "cls", None), "__mro__", ())
            files.update(filter(None, map(_source_of, used)))
        seen.update((item.parent, (item.parent, id(info))))
    return sources


def _libraries_named_in(module: object) -> list[str]:
    """Return the files of the installed modules that are among a test module's globals."""
    named = [value for value in getattr(module, "__dict__", {}).values() if type(value) is type(sys)]
    files = [kinds.path_of(value) for value in named if not kinds.is_base(value.__name__)]
    return list(filter(kinds.is_library, files))


def _source_of(thing: Any) -> str:
    """Return the file of a project's module, or of a function or class that is not the base's or Python's."""
    if type(thing) is type(sys):
        file = kinds.path_of(thing)
        return file if kinds.is_project(file) and not kinds.is_base(thing.__name__) else ""
    if type(thing) is type(_source_of) or issubclass(type(thing), type):
        module = str(getattr(thing, "__module__", ""))
        file = kinds.path_of(sys.modules.get(module))
        return "" if kinds.is_base(module) or kinds.is_standard(file) else file
    return ""


@functools.cache
def _mentions_processes(file: str) -> bool:
    return guesses.starts_processes(source_files.read(file))
