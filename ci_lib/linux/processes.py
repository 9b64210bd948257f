"""The process tree as /proc shows it, and how to end one's own part of it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import struct
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ci_lib.linux import clock

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 1, 15, 36, 37
_PR_SET_MM, _PR_SET_MM_MAP = 35, 14
_POLITE_SECONDS, _CLEANER_SECONDS, KILL_SECONDS = 0.5, 1.5, 30.0
# These remove shared memory and semaphores once their clients have gone, and then exit.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
WARM_PARENT_NAME = "ci-lib-warm"

libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    parent: int
    group: int
    exit_code: int | None  # of a zombie
    cpu_ticks: int


def look_up(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b") ")
    except OSError:
        return None
    fields = tail.split()
    if len(fields) < 50:
        return None
    # A main thread that has ended shows as a zombie while the other threads still run.
    dead = fields[0] in (b"Z", b"X") and int(fields[17]) <= 1
    code = os.waitstatus_to_exitcode(int(fields[49])) if dead else None
    name = head.partition(b"(")[2].decode(errors="replace")
    return Process(pid, name, int(fields[1]), int(fields[2]), code, int(fields[11]) + int(fields[12]))


def is_alive(pid: int) -> bool:
    process = look_up(pid)
    return process is not None and process.exit_code is None


def everyone() -> list[Process]:
    found = (look_up(int(entry)) for entry in os.listdir("/proc") if entry.isdigit())
    return [process for process in found if process and process.exit_code is None]


def children(parent: int) -> list[Process]:
    """Return the process's children, including zombies."""
    found = (look_up(int(entry)) for entry in os.listdir("/proc") if entry.isdigit())
    return [process for process in found if process and process.parent == parent]


def descendants(root: int, spare: Collection[int] = ()) -> list[Process]:
    """Return the living descendants, parents first, without the trees of `spare`."""
    children: dict[int, list[Process]] = {}
    for process in everyone():
        if process.pid not in spare:
            children.setdefault(process.parent, []).append(process)
    found = children.pop(root, [])
    for process in found:
        found.extend(children.pop(process.pid, []))
    return found


def command_line(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return file.read().replace(b"\0", b" ").decode(errors="replace").strip()
    except OSError:
        return ""


def is_helper(process: Process) -> bool:
    """Say whether it serves the tests' processes, and ends by itself after them."""
    helpers = (*_CLEANERS, "multiprocessing.forkserver")
    return process.name == WARM_PARENT_NAME or any(name in command_line(process.pid) for name in helpers)


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def ask(pid: int, number: int) -> bool:
    """Send a signal only to a process that handles it, since it would kill any other."""
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            caught = int(file.read().partition(b"SigCgt:")[2].split()[0], 16)
    except (OSError, IndexError):
        return False
    if not caught >> (number - 1) & 1:
        return False
    send(pid, number)
    return True


def ignored_signals() -> frozenset[int]:
    """Return the ignored signals that a Python program which this process starts would inherit.

    Python ignores two others by itself.
    """
    with open("/proc/self/status", "rb") as file:
        mask = int(file.read().partition(b"SigIgn:")[2].split()[0], 16)
    ignored = {number for number in signal.valid_signals() if mask >> (number - 1) & 1}
    return frozenset(map(int, ignored - {signal.SIGPIPE, signal.SIGXFSZ}))


def _reap() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def end_descendants(reap: Callable[[], bool] = _reap, spare: Collection[int] = ()) -> list[Process]:
    """End this process's descendants, and return those that even SIGKILL did not end.

    The caller must adopt orphans. `reap` collects exits, and says whether any child is left.
    """
    started, warned, pause = clock.monotonic(), set(), 0.001
    while reap():
        # A scan of /proc can miss a process that is being born, so `reap` has the last word.
        left, waited = descendants(os.getpid(), spare), clock.monotonic() - started
        if waited > KILL_SECONDS or (spare and not left):
            return left
        for process in left:
            is_cleaner = any(name in command_line(process.pid) for name in _CLEANERS)
            if waited > (_CLEANER_SECONDS if is_cleaner else _POLITE_SECONDS):
                send(process.pid, signal.SIGKILL)
            elif not is_cleaner and process.pid not in warned:
                warned.add(process.pid)
                send(process.pid, signal.SIGTERM)
        clock.sleep(pause)
        pause = min(pause * 2, 0.05)
    return []


def adopt_orphans(adopt: bool = True) -> None:
    libc.prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    before = ctypes.c_int()
    libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    adopt_orphans()
    try:
        yield
    finally:
        adopt_orphans(bool(before.value))


def die_with_parent(die: bool = True) -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if die else 0, 0, 0, 0)


def stop_with_parent() -> None:
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)


def set_name(name: str) -> None:
    libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def set_command_line(words: Sequence[str], env: Mapping[str, str]) -> None:
    """Make /proc show this process as if it had been executed with these arguments. Some kernels refuse."""
    arguments = b"".join(os.fsencode(word) + b"\0" for word in words)
    text = arguments + b"".join(os.fsencode(f"{name}={value}\0") for name, value in env.items())
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    start = libc.malloc(ctypes.c_size_t(len(text)))
    ctypes.memmove(start, text, len(text))
    with open("/proc/self/stat", "rb") as file:
        fields = [b"", b"", b"", *file.read().rpartition(b") ")[2].split()]  # numbered as in proc(5)
    code_and_data = (int(fields[number]) for number in (26, 27, 45, 46, 47))
    middle = start + len(arguments)
    layout = struct.pack(
        "12QIi",
        *code_and_data,
        libc.sbrk(0),
        int(fields[28]),
        start,
        middle,
        middle,
        start + len(text),
        0,
        0,
        -1,
    )
    libc.prctl(_PR_SET_MM, _PR_SET_MM_MAP, layout, ctypes.c_ulong(len(layout)), ctypes.c_ulong(0))
