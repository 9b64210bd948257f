"""A pytest plugin that notes what importing the tests does, so that the runner can tell who may be forked."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pytest

from ci_lib.imports import kinds, prediction
from ci_lib.model.ipc.import_log import Import
from ci_lib.model.ipc.protocol import ImportEffects
from ci_lib.worker.forking import fork_safety, preloaded, variables
from ci_lib.worker.patches import imports
from ci_lib.worker.plugins import shared_state


class ImportWatch:
    """Make it before pytest starts, since conftests are imported first."""

    def __init__(self) -> None:
        self._env, self._path, self._first_import = dict(os.environ), list(sys.path), len(imports.logged)
        self._resources = fork_safety.Resources()
        self._folder, self._entries = os.getcwd(), set(os.listdir())
        self._read: set[str] = set()
        self._has_read_pid = False
        self._sets_variables: list[str] = []
        self._watching = contextlib.ExitStack()
        self._watching.enter_context(variables.on_read(self._note_read))
        self._watching.enter_context(fork_safety.on_call(os, "getpid", self._note_pid))

    def _note_read(self, name: str) -> None:
        if not kinds.is_trusted(fork_safety.caller(("os", "collections"))[0]):
            self._read.add(name)

    def _note_pid(self) -> None:
        module, file = fork_safety.caller()
        self._has_read_pid |= kinds.is_project(file) and not kinds.is_trusted(module)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        """What an installed plugin starts for itself, such as a server for xdist's workers, harms no fork."""
        for hook in config.hook.pytest_configure.get_hookimpls():
            if kinds.is_library(shared_state.file_of(hook.function)):
                hook.function = self._excused(hook.function)  # type: ignore[misc]
        yield

    def _excused(self, function: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(function)
        def excused(*args: object) -> object:
            with self._resources.excused():
                return function(*args)

        return excused

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        self._entries = set(os.listdir(self._folder))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Iterator[None]:
        """Alone, the file would have set the variable in time. An earlier file has imported torch."""
        before = dict(os.environ) if isinstance(collector, pytest.Module) and "torch" in sys.modules else None
        yield
        if before is not None and variables.changed(before, now := dict(os.environ)):
            everything = preloaded.closure("torch")
            if preloaded.changed_variable(everything, now) != preloaded.changed_variable(everything, before):
                self._sets_variables.append(str(collector.path))

    def effects(self, session: pytest.Session) -> ImportEffects:
        """Ends the watch."""
        self._watching.close()
        folder, entries = self._folder, self._entries
        made = set(os.listdir(folder)) - entries - shared_state.CACHES
        hazard = self._resources.hazard()
        if made or os.getcwd() != folder:
            hazard = hazard or "changed the work folder"
        own_process = "an import reads the process's id" if self._has_read_pid else ""
        if hook := shared_state.end_hook(session.config):
            own_process = f"{hook} must run at the end of each"
        sources = _sources_by_file(session.items)
        return ImportEffects(
            hazard,
            tuple(self._read | preloaded.variables_read()),
            needs_own_process=own_process,
            sets_variables=tuple(self._sets_variables),
            starts_processes=tuple(
                file for file, files in sources.items() if any(map(_mentions_processes, files))
            ),
            imports=tuple(self._imports()),
            path=tuple(entry for entry in dict.fromkeys(sys.path) if entry not in self._path),
        )

    def _imports(self) -> Iterator[Import]:
        for one in imports.logged[self._first_import :]:
            env = {os.fsdecode(name): os.fsdecode(value) for name, value in one.env.items()}
            set_by_then = (name for name in variables.changed(self._env, env) if name in env)
            yield Import(
                one.module, one.folder, {name: env[name] for name in set_by_then if "PYTEST" not in name}
            )


def _sources_by_file(items: Sequence[pytest.Item]) -> dict[str, set[str]]:
    """Each test file, with the files of what it uses directly."""
    sources: dict[str, set[str]] = {}
    seen: set[object] = set()
    for item in items:
        files = sources.setdefault(str(item.path), {str(item.path)})
        info = getattr(item, "_fixtureinfo", None)
        if (item.parent, id(info)) not in seen:
            fixtures = [one.func for group in info.name2fixturedefs.values() for one in group] if info else []
            files.update(filter(kinds.is_project, map(shared_state.file_of, fixtures)))
        if item.parent not in seen:
            used = [*vars(getattr(item, "module", None) or object).values()]
            used += getattr(getattr(item, "cls", None), "__mro__", ())
            files.update(filter(None, map(_source_of, used)))
        seen.update((item.parent, (item.parent, id(info))))
    return sources


def _source_of(thing: Any) -> str:
    """The project's modules, and the modules of functions and classes but for torch's and Python's own."""
    if type(thing) is type(sys):
        file = kinds.path_of(thing)
        return file if kinds.is_project(file) and not kinds.is_trusted(thing.__name__) else ""
    if type(thing) is type(_source_of) or issubclass(type(thing), type):
        module = str(getattr(thing, "__module__", ""))
        file = kinds.path_of(sys.modules.get(module))
        return "" if kinds.is_trusted(module) or kinds.is_standard(file) else file
    return ""


@functools.cache
def _mentions_processes(file: str) -> bool:
    return prediction.may_start_processes(prediction.read(file))
