"""What a program's first imports read from their process. Another may share their result only if it agrees."""

from __future__ import annotations

import contextlib
import os
import platform
import posix
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any, NoReturn

from ci_lib.imports import kinds
from ci_lib.linux.gang_env import InheritedLog
from ci_lib.warm import fork_safety, hidden, imports, variables, watching

_stat, _time = posix.stat, time.time  # the real ones, while the modules' own are watched
# Audit events that neither read nor change anything outside the process. Any other ends the recording.
_HARMLESS = (
    *("import", "exec", "compile", "marshal.", "object.", "builtins.id", "code.", "function.", "array."),
    *("sys._getframe", "sys.addaudithook", "ctypes.", "pickle.", "gc.", "glob.", "pathlib.", "os.walk"),
    *("socket.__new__", "socket.gethostname", "resource.setrlimit", "os.chdir", "time.sleep"),
)
_SYSTEM = ("/proc/", "/sys/", "/dev/")
# These describe the machine, and not the moment.
_CONSTANT = (
    *("/dev/null", "/sys/", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/proc/version", "/proc/mounts"),
    *("/proc/self/maps", "/proc/self/cgroup", "/proc/self/mountinfo"),
)


class Inputs:
    def __init__(
        self, env: Mapping[str, str], arguments: Sequence[str], stop: Callable[[str], NoReturn]
    ) -> None:
        """`stop` is told first if the imports do what a fork could not repeat, or read what it could not share."""
        self.env, self._arguments, self._stop = dict(env), list(arguments), stop
        self._variables: set[str] = set()
        self._prefixes: set[str] = set()
        self.written: set[str] = set()
        self._has_walked = self._is_walk_for_all = self.has_read_arguments = False
        self._files: dict[str, object] = {}
        self._listings: dict[str, set[str]] = {}
        self._module_folders: dict[str, tuple[int, set[str]]] = {}  # each with its time and its entries
        self._sought: set[str] = set()  # the last parts of modules' names
        self._earlier_libraries = variables.loaded_libraries()
        self._libraries: list[str] = []
        self._quarter_hour = 0  # in which the imports first read the date
        self._is_on = False
        sys.addaudithook(self._audit)

    # Comparing

    def note_libraries(self) -> None:
        self._libraries = sorted(variables.loaded_libraries() - self._earlier_libraries)

    def difference(self, env: Mapping[str, str], arguments: Sequence[str]) -> str:
        """Return why the imports might give another result for this program, or nothing."""
        if self.has_read_arguments and list(arguments) != self._arguments:
            return "its imports read its arguments"
        if self._quarter_hour not in (0, _quarter_hour()):
            return "its imports read the date"
        if self._has_walked and env.keys() != self.env.keys():
            return "its imports walk over the environment"
        of_torch = [library for library in self._libraries if "/torch/" in library]
        others = [library for library in self._libraries if library not in of_torch]
        for name in variables.changed(self.env, env):
            is_read = name in self._variables or name.startswith(tuple(self._prefixes))
            is_read = is_read or variables.may_be_read_by(name, others)
            if is_read or (of_torch and variables.may_be_read_by_base(name, "torch", of_torch)):
                return f"its imports read {name}"
        changed = (
            *(path for path, state in self._files.items() if _state_of(path) != state),
            *(path for path, names in self._listings.items() if _entries(path) != names),
            *(path for path in self._module_folders if self._has_other_modules(path)),
        )
        return f"{changed[0]} has changed" if changed else ""

    def _has_other_modules(self, folder: str) -> bool:
        modified, names = self._module_folders[folder]
        if _modified(folder) == modified:
            return False
        return any(name.partition(".")[0] in self._sought for name in names ^ _entries(folder))

    # Recording

    @contextlib.contextmanager
    def recording(self, hides_arguments: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(variables.on_read(self._note_variable, self._note_walk))
            stack.enter_context(watching.on_identity(self._note_unique))
            for owner, name in (
                (posix, "stat"),
                (os, "stat"),
                (os, "lstat"),
                (os, "access"),
                (os, "readlink"),
            ):
                stack.enter_context(watching.on_call(owner, name, self._note_look))
            stack.enter_context(
                watching.on_clock(lambda: self.stop_if_unknown("reads the clock"), self._note_date)
            )
            stack.enter_context(
                watching.replaced(os, "register_at_fork", _sparing_own_forks(os.register_at_fork))
            )
            stack.enter_context(
                watching.replaced(socket.socket, "getsockname", self._noting_port(socket.socket.getsockname))
            )
            if lookup := getattr(platform, "_Processor", None):
                stack.enter_context(watching.replaced(lookup, "get", self._unwatched(lookup.get)))
            if hides_arguments:
                stack.enter_context(self._watching_arguments())
            sys.meta_path.insert(0, self)
            stack.callback(lambda: self in sys.meta_path and sys.meta_path.remove(self))  # type: ignore[func-returns-value]
            with self.switched(True):
                yield

    @contextlib.contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        was_on, self._is_on = self._is_on, is_on
        try:
            yield
        finally:
            self._is_on = was_on

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Pause for our own work. An error of ours must not reach the import, which might catch it and go on."""
        with self.switched(False):
            try:
                yield
            except Exception as error:
                self._stop(f"could not be recorded ({type(error).__name__})")

    def _unwatched(self, ask: Callable[[], object]) -> Callable[[], object]:
        """`platform` runs `uname` to name the processor, as for torch's test harness. That describes the machine."""

        def unwatched() -> object:
            with self.switched(False):
                return ask()

        return unwatched

    def _noting_port(self, getsockname: Callable[[Any], object]) -> Callable[[Any], object]:
        def noted(own: socket.socket) -> object:
            self.stop_if_unknown("reads a socket's port")
            return getsockname(own)

        return noted

    @property
    def _is_listening(self) -> bool:
        return self._is_on and not hidden.is_revealing

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        self._sought.add(name.rpartition(".")[2])
        return None

    def note_source(self, path: str) -> None:
        self._files.setdefault(path, _state_of(path))

    def stop_if_unknown(self, what: str) -> None:
        if self._is_listening and watching.is_unknown_read():
            self._stop(what)

    def _note_date(self) -> None:
        if self._is_listening and not self._quarter_hour:
            self._quarter_hour = _quarter_hour()

    def _note_unique(self, what: str) -> None:
        if self._is_listening:
            self._stop(f"reads {what}")

    def _note_variable(self, name: str, is_copy: bool) -> None:
        if self._is_listening and name not in self.written and (self._is_walk_for_all or not is_copy):
            self._variables.add(name)

    def _note_walk(self) -> None:
        if self._is_listening:
            prefix = watching.sought_prefix()
            self._prefixes.update(filter(None, [prefix]))
            self._is_walk_for_all = not prefix and watching.is_outside_base()
            self._has_walked |= self._is_walk_for_all

    @contextlib.contextmanager
    def _watching_arguments(self) -> Iterator[None]:
        """The arguments are taken out of `sys`, which then asks us for them."""
        names = vars(sys)
        taken: dict[str, object] = {name: names.pop(name) for name in ("argv", "orig_argv") if name in names}

        def give(name: str) -> object:
            if name not in taken:
                raise AttributeError(f"module 'sys' has no attribute {name!r}")
            if self._is_on and not watching.module_of(sys._getframe(1)).startswith("ci_lib."):
                self.has_read_arguments |= watching.is_outside_base()
            return taken[name]

        names["__getattr__"] = give
        try:
            yield
        finally:
            del names["__getattr__"]
            names.update({name: value for name, value in taken.items() if name not in names})

    @imports.as_importlibs_own  # it stays for the life of each child
    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if not self._is_on or event.startswith(_HARMLESS):
            return
        if event == "open" and isinstance(args[0], InheritedLog):
            return
        if event in ("os.putenv", "os.unsetenv"):
            self.written.add(os.fsdecode(args[0]))
        elif not hidden.is_revealing and not self._is_pythons_own():
            with self.paused():
                is_repeatable = self._note_event(event, args) or not watching.is_outside_base()
            if not is_repeatable:
                self._stop(f"opens {args[0]}" if event == "open" else f"calls {event}")

    @staticmethod
    def _is_pythons_own() -> bool:
        """importlib writes bytecode, and reads only what it has looked at before."""
        frame = watching.calling_frame()
        is_importlib = frame.f_code.co_filename == "<frozen importlib._bootstrap_external>"
        if is_importlib and frame.f_code.co_name == "get_data":  # `pkgutil` reads data through this
            return str(frame.f_locals.get("path")).endswith((".py", ".pyc"))
        is_probe = frame.f_code.co_name == watching.TEMPDIR_PROBE
        return is_importlib or is_probe

    def _note_event(self, event: str, args: tuple[Any, ...]) -> bool:
        """Note the audit event, and return whether a fork may skip it."""
        if event == "open" and isinstance(args[0], int):
            return args[0] > 2  # it was noted when it was opened
        if event == "socket.bind":  # to any port, as urllib3 does to learn whether there is IPv6
            return isinstance(args[1], tuple) and args[1][1:2] == (0,)
        if event not in ("open", "os.mkdir", "os.listdir", "os.scandir") or isinstance(args[0], int):
            return False
        path = os.path.abspath(os.fsdecode(args[0] or "."))
        if path.startswith(_CONSTANT):
            return True
        if _is_volatile(path) or (event == "open" and args[2] & (os.O_ACCMODE | os.O_CREAT)):
            return False
        if event in ("os.listdir", "os.scandir"):
            self._listings.setdefault(path, _entries(path))
        else:
            self.note_source(path)
        return event != "os.mkdir" or self._files[path] is not None

    def _note_look(self, path: Any = None, *_: object, dir_fd: int | None = None, **__: object) -> None:
        if not self._is_listening or not isinstance(path, (str, bytes, os.PathLike)):
            return
        if isinstance(path, InheritedLog) or (type(path) is str and path in self._module_folders):
            return
        with self.paused():
            if dir_fd is not None and watching.is_outside_base():
                self._stop("looks at a file through `dir_fd`")
            self._note_path(os.path.abspath(os.fsdecode(path)), watching.calling_frame())

    def _note_path(self, path: str, frame: FrameType) -> None:
        is_pythons = "/__pycache__" in path or (kinds.is_standard(path) and path.endswith(".py"))
        if is_pythons or _is_volatile(path):
            return
        self.note_source(path)
        is_searched = self._files[path] == stat.S_IFDIR and "importlib._bootstrap" in frame.f_code.co_filename
        if is_searched and path not in self._module_folders:
            self._module_folders[path] = _modified(path), _entries(path)


def _sparing_own_forks(register: Callable[..., None]) -> Callable[..., None]:
    def sparing(handler: Callable[[], object]) -> Callable[[], object]:
        return lambda: fork_safety.is_own_fork or handler()

    def register_at_fork(**handlers: Callable[[], object]) -> None:
        if watching.is_outside_base():
            handlers = {when: sparing(handler) for when, handler in handlers.items()}
        register(**handlers)

    return register_at_fork


def _quarter_hour() -> int:
    """Return the number of the present quarter of an hour. In no time zone does the date change within one."""
    return int(_time() // 900)


def _is_volatile(path: str) -> bool:
    return path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")


def _state_of(path: str) -> object:
    try:
        found = _stat(path)
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(found.st_mode):
        return stat.S_IFDIR
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _modified(folder: str) -> int:
    try:
        return _stat(folder).st_mtime_ns
    except OSError:
        return 0


def _entries(folder: str) -> set[str]:
    try:
        return set(posix.listdir(folder))
    except (OSError, ValueError):
        return set()
