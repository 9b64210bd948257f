"""Turns one rank's calls of torch's `c10d` operators into events. It holds no tensor, work or group."""

from __future__ import annotations

import functools
import itertools
import math
import os
import sys
import threading
import weakref
from _thread import get_ident
from collections.abc import Callable, Sequence
from os import getpid, getppid  # by name: tests patch the modules
from types import FrameType
from typing import Any, NamedTuple

from ci_lib.imports import kinds
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc import call_log
from ci_lib.model.ipc.call_log import CALL, IS_INSIDE, NOBODY, WAIT
from ci_lib.model.ipc.gang_files import worlds_file
from ci_lib.worker import gang_env
from ci_lib.worker.call_ring import Ring
from ci_lib.worker.collective_sizes import Sizes

_REDUCE_OPS = dict(enumerate(("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")))
_NO_COMMUNICATION = "fake"  # torch's backend for tests without peers
_is_users_file: dict[str, bool] = {}


class Operator(NamedTuple):
    kind: str
    sizes: Callable[[Sequence[Any], Any], Sizes]
    # Where these are among its arguments. Those with default values may be left off at the end.
    group: int
    reduce_op: int
    peer: int
    tag: int
    is_async: int
    timeout: int


class _Backend(NamedTuple):
    serial: int = 0  # 0: its calls are not recorded
    options: Any = None  # they follow the timeout, which tests shorten in several ways


class CallRecorder:
    """For the time that this process is in one world."""

    def __init__(self, c10d: Any, world: Any) -> None:
        self._c10d, self._unbox = vars(c10d), c10d.ProcessGroup.unbox
        self._main_thread = threading.main_thread().ident or 0
        self._backends: dict[tuple[int, bool], _Backend] = {}  # by the group's id, and whether on a device
        self._serials = itertools.count(1)
        # Of the main thread's last call.
        self._was_recorded = self._was_sync = False
        name = f"calls.{getpid()}.{monotonic()}"
        self._ring = Ring(f"{gang_env.gang()}/{name}")
        self._header = self._ring.header
        store = _address(c10d._world.pg_map[world][1])
        joined = (call_log.JOINED, name, getpid(), getppid(), store, world.rank(), world.size())
        gang_env.append(worlds_file(gang_env.gang()), call_log.encode(joined))

    def call(self, operator: Operator, args: Sequence[Any]) -> bool:
        """Says whether it was recorded. Then `returned` must follow."""
        kind, sizes, group_at, op_at, peer_at, tag_at, async_at, timeout_at = operator
        group, count, is_main = self._unbox(args[group_at]), len(args), get_ident() == self._main_thread
        if is_main:
            self._was_recorded = False
        try:
            tensor, gives, takes = sizes(args, group)
            is_on_device = not tensor.is_cpu
            if is_on_device and tensor.is_meta:
                return False
            serial, options = self._backends.get((id(group), is_on_device)) or self._describe(group, tensor)
        except (IndexError, RuntimeError):  # the call itself is about to say what is wrong with its arguments
            return False
        if not serial:
            return False
        is_sync = async_at < count and not args[async_at]
        timeout = args[timeout_at] / 1000 if timeout_at < count else 0
        file, line = _users_line(sys._getframe(1) if is_main else self._frame_elsewhere())
        self._ring.write(
            (
                CALL,
                monotonic(),
                serial,
                kind,
                _dtype(tensor.dtype) if gives or takes else "",
                gives,
                takes,
                self._reduce_op(args[op_at]) if op_at < count else "",
                args[peer_at] if peer_at < count else NOBODY,
                args[tag_at] if tag_at < count and not is_on_device else 0,  # devices have no tags
                is_on_device,
                is_sync,
                is_main,
                timeout if timeout > 0 else options._timeout.total_seconds() if options else math.inf,
                file,
                line,
                _in_flight(),
            )
        )
        if is_main:
            self._was_recorded, self._was_sync, self._header[IS_INSIDE] = True, is_sync, 1
        return True

    def wait(self, caller: FrameType, timeout: Any) -> bool:
        """Says whether it was recorded. Then `returned` must follow."""
        if get_ident() != self._main_thread:
            return True  # only an exception is news
        is_for_last_call = caller.f_globals is self._c10d
        if is_for_last_call and not self._was_recorded:
            return False
        if not (is_for_last_call and self._was_sync):
            seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
            self._ring.write(
                (WAIT, monotonic(), is_for_last_call, seconds if type(seconds) is float else 0.0)
            )
        self._header[IS_INSIDE] = 1
        return True

    def raised(self, error: BaseException) -> None:
        text = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        self._ring.write((call_log.RAISED, monotonic(), text, get_ident() == self._main_thread))

    def returned(self) -> None:
        if get_ident() == self._main_thread:
            self._header[IS_INSIDE] = 0

    def leave(self) -> None:
        self._ring.write((call_log.LEFT, monotonic(), _in_flight()))

    def give_up(self, why: str) -> None:
        self._ring.write((call_log.GAP, monotonic(), why))

    def _describe(self, group: Any, tensor: Any) -> _Backend:
        ranks = self._c10d["_world"].pg_group_ranks.get(group, {})  # a group made by hand is not among these
        backend, known = group._get_backend(tensor.device), _Backend()
        if len(ranks) > 1 and backend.name() != _NO_COMMUNICATION:
            options = getattr(backend, "options", None)
            known = _Backend(next(self._serials), options if hasattr(options, "_timeout") else None)
            members = tuple(sorted(map(int, ranks), key=ranks.get))
            self._ring.write(
                (call_log.GROUP, known.serial, str(group.group_name), str(backend.name()), members)
            )
        key = id(group), not tensor.is_cpu
        self._backends[key] = known
        # The backend is let go just after its group. Gloo's threads need the interpreter's lock to free a tensor
        # that our hook has seen. A group would hold that lock while it waits for them; a backend does not.
        weakref.finalize(group, self._backends.pop, key, backend).atexit = False
        return known

    def _reduce_op(self, boxed: Any) -> str:
        try:
            return _REDUCE_OPS.get(boxed.op(), "")
        except AttributeError:  # an older torch shows it only in the Python function that made the call
            caller = sys._getframe(2).f_back
            options = caller.f_locals.get("opts") if caller and caller.f_globals is self._c10d else None
            return _REDUCE_OPS.get(int(options.reduceOp.op), "") if options else ""

    def _frame_elsewhere(self) -> FrameType | None:
        """A device's autograd thread runs none of the user's code. It works for the main thread."""
        own = sys._getframe(1)
        return own if _users_line(own)[1] else sys._current_frames().get(self._main_thread)


def _users_line(frame: FrameType | None) -> tuple[str, int]:
    while frame is not None:
        file = frame.f_code.co_filename
        if (is_users := _is_users_file.get(file)) is None:
            is_users = _is_users_file[file] = kinds.is_users(file)
        if is_users:
            return file, frame.f_lineno or 0
        frame = frame.f_back
    return "", 0


@functools.cache
def _dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _in_flight() -> str:
    error = sys.exc_info()[1]
    if error is None:
        return ""
    said = error.args[0] if error.args and type(error.args[0]) is str else ""
    return f"{type(error).__name__}: {said.strip()[:200]}".partition("\n")[0].rstrip(": ")


def _address(store: Any) -> str:
    """Without the host, which ranks spell in different ways."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    address = os.path.realpath(store.path) if hasattr(store, "path") else str(getattr(store, "port", ""))
    # Each node of a gang may have a world of its own at the same path, or at the same port of its loopback.
    is_node_own = _is_loopback(getattr(store, "host", "localhost")) and not _is_loopback(
        gang_env.first_node()
    )
    return f"{address} of {gang_env.gang()}" if gang_env.first_node() and is_node_own else address


def _is_loopback(host: str) -> bool:
    return host.startswith(("localhost", "127.", "::1"))
