"""The warm parent's imports, and the cases in which a fork would differ from a fresh start."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import importlib
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ci_lib.model.children import ENTRIES
from ci_lib.model.protocol import MESSAGES

# Read by the loader, the interpreter or native libraries, where we cannot see it happen.
_READ_NATIVELY = (
    *("LD_", "MALLOC_", "PYTHON", "LANG", "LC_", "TZ", "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_"),
    *("ATEN_", "C10_", "GLOG_", "TORCH_", "PYTORCH_", "ASCEND_GLOBAL_", "ASCEND_SLOG_", "ASCEND_HOME_"),
)
# What pytest and torch would otherwise import in every rank.
_ALSO_NEEDED = (
    *("ci_lib.worker.plugins.session", "ci_lib.worker.process_group", "numpy.random", "unittest.mock", "pdb"),
    *("multiprocessing.popen_spawn_posix", "multiprocessing.queues", "encodings.idna"),
)

_read_on_import: set[str] = set()


def preload(modules: Sequence[str]) -> None:
    gc.disable()
    with _on_variable_read(_read_on_import.add):
        for module in modules:
            importlib.import_module(module)
    plugins = importlib.import_module("_pytest.config").default_plugins
    for module in (*_ALSO_NEEDED, *(f"_pytest.{plugin}" for plugin in plugins)):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    MESSAGES.prepare()
    ENTRIES.prepare()
    gc.freeze()
    gc.enable()


def anticipate(files: Iterable[Path]) -> None:
    """The first `assert_close` imports DTensor and SymPy, which takes far longer than a test's whole start."""
    with contextlib.suppress(Exception):
        if any(b"assert_close" in file.read_bytes().replace(b"kit.assert_close", b"") for file in files):
            sys.modules["torch"].testing.assert_close(0, 0)


def is_outdated(before: Mapping[str, str], now: Mapping[str, str]) -> bool:
    """Whether a variable has changed that preloaded modules may have read already."""
    changed = (name for name in {*before, *now} if before.get(name) != now.get(name))
    return bool(_read_on_import) and any(map(_may_have_been_read, changed))


def _may_have_been_read(name: str) -> bool:
    # torch_npu's test helpers set PYTORCH_TESTING_* on import, and only Python code reads those.
    return name in _read_on_import or (
        name.startswith(_READ_NATIVELY) and not name.startswith("PYTORCH_TEST")
    )


def device_hazard() -> str:
    torch = sys.modules.get("torch")
    if torch is None:
        return ""
    if any(hasattr(torch, kind) and getattr(torch, kind).is_initialized() for kind in ("cuda", "npu")):
        return "started a device"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "made a process group"
    return ""


class ImportWatch:
    """Finds what an import did that forked ranks would wrongly share, or wrongly lack."""

    def __init__(self, late_variables: Collection[str]) -> None:
        self._threads, self._fds = _thread_count(), _open_fds()
        self._place = os.getcwd(), set(os.listdir())
        self._read: set[str] = set()

        def note(name: str) -> None:
            if name in late_variables and not _reader().startswith("torch."):
                self._read.add(name)

        self._watching = contextlib.ExitStack()
        self._watching.enter_context(_on_variable_read(note))

    def hazard(self) -> str:
        """Ends the watch. Empty if forking is safe."""
        self._watching.close()
        if self._read:
            return f"read {min(self._read)}, which differs from rank to rank"
        if hazard := device_hazard():
            return hazard
        if _thread_count() > self._threads:
            return "started threads"
        if _has_children():
            return "started a process"
        if any(map(_has_shared_state, _open_fds() - self._fds)):
            return "left a file or socket open"
        if (os.getcwd(), set(os.listdir())) != self._place:
            return "changed the work folder"
        return ""


@contextlib.contextmanager
def _on_variable_read(note: Callable[[str], None]) -> Iterator[None]:
    environ = type(os.environ)
    read = environ.__getitem__

    def noted_read(self: os._Environ[str], name: str) -> str:
        # `copy` reads every variable, and learns nothing from any.
        if isinstance(name, str) and sys._getframe(1).f_code.co_name not in ("copy", "__iter__"):
            note(name)
        return read(self, name)

    environ.__getitem__ = noted_read  # type: ignore[method-assign]
    try:
        yield
    finally:
        environ.__getitem__ = read  # type: ignore[method-assign]


def _reader() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "os", "collections.abc"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def _open_fds() -> set[int]:
    return {int(fd) for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")}


def _has_shared_state(fd: int) -> bool:
    """Log files and /dev/null are safe to share; a read position, a socket or a device is not."""
    target = os.readlink(f"/proc/self/fd/{fd}")
    is_log = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    is_output = os.path.sameopenfile(fd, 1)
    return not (is_log or is_output or target in ("/dev/null", "/dev/urandom"))


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
