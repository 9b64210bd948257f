"""This finds what an import did that forked processes would wrongly share, or wrongly lack."""

from __future__ import annotations

import contextlib
import fcntl
import os
import posix
import signal
from collections.abc import Iterator, Set
from typing import Any

from ci_lib.imports import kinds
from ci_lib.linux import processes
from ci_lib.model.ipc.gang_files import LEASE_VARIABLE
from ci_lib.model.ipc.protocol import Task
from ci_lib.warm import hidden

_COUNT_SECONDS = 30
is_own_fork = False  # the program would not fork now if it had started cold


def fork() -> int:
    """Fork without calling the handlers that the program's imports registered while they were recorded."""
    global is_own_fork
    # From Python 3.14, a fork closes this descriptor, whose number may be in use for another file here.
    state = resource_tracker()
    tracker_fd, state["_fd"] = state.get("_fd"), None
    is_own_fork = True
    try:
        return os.fork()
    finally:
        is_own_fork = False
        state["_fd"] = tracker_fd


def resource_tracker() -> dict[str, Any]:
    """Return the attributes of `multiprocessing`'s tracker, or none if this process has not imported it."""
    tracker = getattr(hidden.loaded("multiprocessing.resource_tracker"), "_resource_tracker", None)
    return vars(tracker) if tracker else {}


def device_hazard() -> str:
    torch = hidden.loaded("torch")
    if torch is None or not kinds.path_of(torch):
        return ""
    device_types = (
        "cuda",
        torch._C._get_privateuse1_backend_name(),
    )  # the second is any plugin's, such as npu
    if any(hasattr(torch, name) and getattr(torch, name).is_initialized() for name in device_types):
        return "started a device"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "made a process group"
    return ""


def visible_devices(task: Task) -> int | None:
    """Return the runtime's count. Python's own count reads the mask anew, whatever the runtime has fixed."""
    package = hidden.loaded((*task.backend_modules, "torch")[0])
    count = getattr(getattr(package, "_C", None), f"_{task.device_type}_getDeviceCount", None)
    return int(count()) if count else None


def fixed_mask(task: Task) -> set[str]:
    """Return the mask's name if native code has read it, since then a fork cannot hide the devices any more."""
    name = task.env[LEASE_VARIABLE].partition("=")[0]
    if (pid := os.fork()) == 0:
        count = None
        try:
            signal.alarm(_COUNT_SECONDS)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            posix.putenv(name, "")
            count = visible_devices(task)
        finally:
            os._exit(bool(count))
    return {name} if posix.waitpid(pid, 0)[1] else set()


class Resources:
    """The threads, files and processes that this process has gained since this object was made."""

    def __init__(self) -> None:
        self._threads, self._fds = _threads(), _open_fds()

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        threads, fds = _threads(), _open_fds()
        yield
        self._threads |= _threads() - threads
        self._fds |= _open_fds() - fds

    def new_descriptors(self) -> set[int]:
        return _open_fds(self._fds)

    def hazard(self) -> str:
        """Return what makes a fork unsafe, or nothing."""
        if hazard := device_hazard():
            return hazard
        if self.has_new_threads():
            return "started threads"
        if _has_children():
            return "started a process"
        if any(map(_has_shared_state, self.new_descriptors())):
            return "left a file or socket open"
        return ""

    def has_new_threads(self) -> bool:
        if _threads() - self._threads:
            # OpenBLAS ends its threads before a fork, and starts them again when it needs them.
            posix.waitpid(fork() or posix._exit(0), 0)
        return any(_thread_name(thread) != "jemalloc_bg_thd" for thread in _threads() - self._threads)


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def _thread_name(thread: str) -> str:
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as file:
        return file.read().strip()
    return "jemalloc_bg_thd"  # it has ended, and so is as harmless


def _open_fds(besides: Set[int] = frozenset()) -> set[int]:
    listed = set(map(int, os.listdir("/proc/self/fd"))) - besides
    return {fd for fd in listed if os.path.lexists(f"/proc/self/fd/{fd}")}  # one was the listing's own


def _has_shared_state(fd: int) -> bool:
    """Log files and /dev/null are safe to share; a read position, a socket or a device is not."""
    target = os.readlink(f"/proc/self/fd/{fd}")
    is_log = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
    is_output = os.path.sameopenfile(fd, 1)
    return not (is_log or is_output or target in ("/dev/null", "/dev/urandom"))


def _has_children() -> bool:
    try:
        posix.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # `os.waitid` ends warm parents
    except ChildProcessError:
        return False
    return any(child.name != processes.WARM_PARENT_NAME for child in processes.children(os.getpid()))
