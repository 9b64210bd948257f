"""Sees every import of a module that is not in `sys.modules`, and logs those that are worth preloading."""

from __future__ import annotations

import contextlib
import importlib
import os
import posix
import sys
from _thread import get_ident
from collections.abc import Callable
from os import getpid, getppid  # by name: tests patch the modules

from ci_lib.imports import kinds
from ci_lib.linux.clock import thread_time
from ci_lib.model.ipc.gang_files import import_log_file
from ci_lib.worker import gang_env

_LIBRARY_SECONDS = 0.015
_PROJECT_SECONDS = 0.1  # the project's own modules are imported by each process, unless they are slow
_COUNTED_ELSEWHERE = 0.001


class Observer:
    """Hears of the imports of the main thread."""

    def begin(self, name: str, is_preloaded: bool) -> None:
        pass

    def end(self, name: str) -> None:
        pass

    def reuse(self, name: str) -> None:
        """The module is imported already."""


class _Timed:
    def __init__(self, name: str, is_preloaded: bool) -> None:
        self.name, self.package, self.is_preloaded = name, name.partition(".")[0], is_preloaded
        self.started, self.env = thread_time(), posix.environ.copy()
        self.in_others = 0.0  # the time that other packages took


class Logged:
    def __init__(self, module: str, folder: str, env: dict[bytes, bytes], packages: set[str]) -> None:
        self.module, self.folder = module, folder
        self.env = env  # before the import
        self.packages = packages  # whose import led to it


class _Logger(Observer):
    def __init__(self) -> None:
        self._stack: list[_Timed] = []

    def begin(self, name: str, is_preloaded: bool) -> None:
        self._stack.append(_Timed(name, is_preloaded))

    def end(self, name: str) -> None:
        done = self._stack.pop()
        seconds = thread_time() - done.started
        outer = self._stack[-1] if self._stack else None
        is_part = outer is not None and outer.package == done.package and not kinds.is_test(outer.name)
        if outer:
            outer.in_others += done.in_others if is_part else seconds
        if name not in sys.modules or not (done.is_preloaded or seconds >= _LIBRARY_SECONDS):
            return
        file = kinds.path_of(sys.modules.get(done.package))
        within = [timed.package for timed in self._stack if _is_installed(timed.package)]
        # A library may be unsafe to preload, and the slow parts of torch that it imports are not.
        is_slow_part = (
            kinds.is_trusted(name) and seconds > _PROJECT_SECONDS and not any(map(kinds.is_trusted, within))
        )
        if done.package == "ci_lib" or (within and not is_slow_part):
            return
        if within:
            self._log(done, "", _COUNTED_ELSEWHERE)
            return
        if _is_installed(done.package):
            self._log(done, "", seconds)
        elif kinds.is_project(file) and not is_part and not kinds.is_test(name):
            own = seconds - done.in_others
            if done.is_preloaded or own >= _PROJECT_SECONDS:
                folder = os.path.dirname(file.removesuffix("/__init__.py"))
                self._log(done, folder, own)

    def _log(self, done: _Timed, folder: str, seconds: float) -> None:
        from ci_lib.model.ipc.import_log import ENTRIES, Imported

        logged.append(Logged(done.name, folder, done.env, {timed.package for timed in (*self._stack, done)}))
        seconds = 0.0 if done.is_preloaded else round(seconds, 3)
        _append(
            ENTRIES.encode(Imported(getpid(), getppid(), done.name, folder, seconds, getpid() == _started_as))
        )


def _is_installed(package: str) -> bool:
    is_library = kinds.is_library(kinds.path_of(sys.modules.get(package))) or kinds.is_trusted(package)
    return is_library and package != "ci_lib"


observer: Observer = _Logger()
reveal: Callable[[str], bool] = lambda name: False  # noqa: E731
after_import: dict[str, Callable[[], None]] = {}  # by module; each is called once
logged: list[Logged] = []
_started_as = getpid()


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
                after_import.pop(name)()

    bootstrap._find_and_load = as_importlibs_own(observed_find_and_load)  # type: ignore[attr-defined]


def as_importlibs_own(function: Callable[..., object]) -> Callable[..., object]:
    """Tracebacks and a warning's `stacklevel` pass over the frames of importlib."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def log_program(program: str, pid: int, parent: int = 0, why_cold: str = "") -> None:
    from ci_lib.model.ipc.import_log import ENTRIES, ProgramBegan

    _append(ENTRIES.encode(ProgramBegan(pid, parent, program, why_cold)))


def _append(line: bytes) -> None:
    with contextlib.suppress(OSError):  # the log only saves time
        gang_env.append(import_log_file(gang_env.gang()), line)
