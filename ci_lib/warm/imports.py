"""This sees every import of a module that is not in `sys.modules`, and logs the slow ones."""

from __future__ import annotations

import contextlib
import importlib
import os
import posix
import site
import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from os import getpid, getppid  # by name: tests patch the modules

from ci_lib.imports import kinds
from ci_lib.linux import gang_env
from ci_lib.linux.clock import thread_time
from ci_lib.model.ipc.gang_files import import_log_file

_SLOW_SECONDS = 0.015

# The interpreter as it started.
START_ENV = dict(os.environ)
STARTING_FINDERS = tuple(sys.meta_path)
_GIVEN = set(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
INSTALLED = tuple(entry for entry in sys.path if entry not in _GIVEN or entry in site.getsitepackages())


class Observer:
    """An observer hears of the imports of the main thread."""

    def begin(self, name: str, is_preloaded: bool) -> None:
        pass

    def end(self, name: str) -> None:
        pass

    def reuse(self, name: str) -> None:
        """The module is imported already."""


class _TimedImport:
    def __init__(self, name: str, is_preloaded: bool) -> None:
        self.name, self.is_preloaded, self.is_base = name, is_preloaded, kinds.is_base(name)
        self.started, self.env = thread_time(), posix.environ.copy()
        self.logged = 0.0  # the part of its time that inner imports have logged


class _Logger(Observer):
    """It logs the outermost imports, and the outermost ones of the base."""

    def __init__(self) -> None:
        self._stack: list[_TimedImport] = []

    def begin(self, name: str, is_preloaded: bool) -> None:
        self._stack.append(_TimedImport(name, is_preloaded))

    def end(self, name: str) -> None:
        done = self._stack.pop()
        seconds = thread_time() - done.started - done.logged
        is_outermost = not any(outer.is_base or not done.is_base for outer in self._stack)
        is_slow = name in sys.modules and (done.is_preloaded or seconds >= _SLOW_SECONDS)
        if is_outermost and is_slow and not name.startswith("ci_lib") and not _is_standard(name):
            if done.is_base:
                base_imports.append((name, done.env))
            done.logged += seconds
            _log_import(name if done.is_base else "", 0.0 if done.is_preloaded else round(seconds, 3))
        if self._stack:
            self._stack[-1].logged += done.logged


def _is_standard(name: str) -> bool:
    return kinds.is_standard(kinds.path_of(sys.modules[name]))


def _log_import(module: str, seconds: float) -> None:
    from ci_lib.model.import_log import ENTRIES, Imported

    _append(ENTRIES.encode(Imported(getpid(), getppid(), module, seconds, _is_new())))


def _is_new() -> bool:
    return (getpid(), gang_env.gang()) == _started_as


observer: Observer = _Logger()
reveal: Callable[[str], bool] = lambda name: False  # noqa: E731
# These are the worker's part in a warm start, which `startup.install` sets and describes.
on_parent: Callable[[], None]
on_environment: Callable[[dict[str, str]], None]
on_program: Callable[[Sequence[str]], None]
on_late_conflict: Callable[[str], None]
after_import: dict[str, list[Callable[[], None]]] = {}  # by module; each is called once
base_imports: list[tuple[str, dict[bytes, bytes]]] = []  # each with the environment before it
_started_as = (0, "")  # this interpreter's pid and gang


def install() -> None:
    bootstrap = importlib._bootstrap
    find_and_load, main_thread = bootstrap._find_and_load, get_ident()  # type: ignore[attr-defined]

    def observed_find_and_load(name: str, import_: object) -> object:
        watching = observer if get_ident() == main_thread else Observer()
        if name in sys.modules:
            watching.reuse(name)
            return find_and_load(name, import_)
        watching.begin(name, reveal(name))
        try:
            return find_and_load(name, import_)
        finally:
            watching.end(name)
            if name in after_import and name in sys.modules:
                for call in after_import.pop(name):
                    call()

    bootstrap._find_and_load = as_importlibs_own(observed_find_and_load)  # type: ignore[attr-defined]


def as_importlibs_own(function: Callable[..., object]) -> Callable[..., object]:
    """Tracebacks, a warning's `stacklevel` and `torch.compile` pass over the frames of importlib."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def log_start() -> None:
    """Log that this is a new interpreter. The line is written by hand, since the codec is slow to import."""
    global _started_as
    _started_as = getpid(), gang_env.gang()
    _append(b'{"type":"Imported","pid":%d,"parent":%d,"module":"","is_cold":true}\n' % (getpid(), getppid()))


def log_preloading(seconds: float) -> None:
    """A warm parent that has gone on to another gang is no new interpreter there."""
    if _is_new():
        _log_import("", round(seconds, 3))


def log_helper(pid: int, why: str) -> None:
    from ci_lib.model.import_log import ENTRIES, HelperBegan

    _append(ENTRIES.encode(HelperBegan(pid, why)))


def log_repeated(why: str, seconds: float) -> None:
    from ci_lib.model.import_log import ENTRIES, Repeated

    if seconds >= _SLOW_SECONDS:
        _append(ENTRIES.encode(Repeated(why, round(seconds, 3))))


def log_program(program: str, pid: int, parent: int = 0, why_cold: str = "") -> None:
    from ci_lib.model.import_log import ENTRIES, ProgramBegan

    _append(ENTRIES.encode(ProgramBegan(pid, parent, program, why_cold)))


def log_guess(file: str, modules: Sequence[str]) -> None:
    from ci_lib.model.import_log import ENTRIES, Guessed

    _append(ENTRIES.encode(Guessed(file, tuple(modules))))


def _append(line: bytes) -> None:
    with contextlib.suppress(OSError):  # the log only saves time
        gang_env.append(import_log_file(gang_env.gang()), line)
