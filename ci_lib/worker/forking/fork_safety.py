"""Finds what an import did that forked processes would wrongly share, or wrongly lack."""

from __future__ import annotations

import contextlib
import fcntl
import os
import posix
import signal
import sys
from collections.abc import Callable, Iterator, Set
from typing import Any

from ci_lib.imports import kinds
from ci_lib.linux import processes
from ci_lib.model.ipc.gang_files import LEASE_VARIABLE
from ci_lib.model.ipc.protocol import Task
from ci_lib.model.unbound import Unbound
from ci_lib.worker.forking import preloaded

_COUNT_SECONDS = 30


def device_hazard() -> str:
    torch = preloaded.loaded("torch")
    if torch is None or not kinds.path_of(torch):
        return ""
    if any(hasattr(torch, kind) and getattr(torch, kind).is_initialized() for kind in ("cuda", "npu")):
        return "started a device"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "made a process group"
    return ""


def visible_devices(task: Task) -> int | None:
    """As the runtime counts them. Python's own count reads the mask anew, whatever the runtime has settled on."""
    package = preloaded.loaded((*task.plugins, "torch")[0])
    count = getattr(getattr(package, "_C", None), f"_{task.device_type}_getDeviceCount", None)
    return int(count()) if count else None


def fixed_mask(task: Task) -> set[str]:
    """Its name, if native code has read it: then a fork cannot hide the devices any more."""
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

    def excuse(self, fd: int) -> None:
        self._fds.add(fd)

    def hazard(self) -> str:
        """Empty if forking is safe."""
        if hazard := device_hazard():
            return hazard
        if self._has_new_threads():
            return "started threads"
        if _has_children():
            return "started a process"
        if any(map(_has_shared_state, self.new_descriptors())):
            return "left a file or socket open"
        return ""

    def _has_new_threads(self) -> bool:
        if _threads() - self._threads:
            # OpenBLAS ends its threads before a fork, and starts them again when it needs them.
            os.waitpid(os.fork() or os._exit(0), 0)
        return any(_thread_name(thread) != "jemalloc_bg_thd" for thread in _threads() - self._threads)


@contextlib.contextmanager
def on_call(owner: Any, name: str, note: Callable[..., None]) -> Iterator[None]:
    """Tells `note` of each call, with its arguments. A module that keeps the function keeps a harmless one."""
    function, is_on = getattr(owner, name), True

    def noted(*args: Any, **kwargs: Any) -> Any:
        if is_on:
            note(*args, **kwargs)
        return function(*args, **kwargs)

    replacement = Unbound(noted, function)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        is_on = False
        if getattr(owner, name) is replacement:
            setattr(owner, name, function)


def caller(skipping: tuple[str, ...] = ()) -> tuple[str, str]:
    """The module and the file of the code that made a noted call, through the modules in `skipping`."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("ci_lib.", *skipping)):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")), frame.f_code.co_filename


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
