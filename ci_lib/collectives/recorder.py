"""Turns one rank's calls and waits into events. It holds no tensor, work or group.

Each `enter_` method returns the calls that the thread is entering. If there are any, `returned` or `raised` follows.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
import sys
import threading
import weakref
from _thread import get_ident, get_native_id
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ci_lib.collectives import operators, records
from ci_lib.collectives.operators import Sizes
from ci_lib.collectives.records import BATCH_TAG, CALL, MAIN_THREAD, NOBODY, RETURNED, WAIT
from ci_lib.collectives.threads import Sampler, position_of
from ci_lib.collectives.writer import LogWriter
from ci_lib.debugging import places
from ci_lib.imports import kinds
from ci_lib.linux.clock import monotonic

_REDUCE_OPS = dict(enumerate(("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")))
_NO_COMMUNICATION = "fake"  # torch's backend for tests without peers
_HOST_BACKENDS = ("gloo", "mpi", "ucc")
_GROUP_ARGUMENTS = ("group_size", "group_rank", "global_ranks_in_group", "backend", "store", "group_name")
_MOST_ADDRESSES = 1 << 16
passing_code: CodeType | None = None  # the race check's dispatch mode, which only passes calls on
_read_pointer = ctypes.c_void_p.from_address
_is_users_file = functools.cache(kinds.is_users)


class Operator(NamedTuple):
    kind: str
    sizes: Callable[[Sequence[Any], Any], Sizes]
    # Where these are among its arguments. Those with default values may be left off at the end.
    coalesced: int
    group: int
    reduce_op: int
    peer: int
    tag: int
    is_async: int
    timeout: int


class Backend:
    def __init__(self, serial: int, options: Any = None) -> None:
        self.serial, self.options = serial, options  # they follow the timeout, which tests shorten
        self.current_stream: Callable[[], Any] | None = None  # if a device queues its calls
        self.batch_tag = 0
        self.device_timeout = math.inf  # the device's own, if the program has set one
        self.batch: list[int] | None = None  # the calls so far, while it is coalescing


Calls = tuple[tuple[int, ...], Backend]


class CallRecorder:
    """It records for as long as this process is in one world."""

    def __init__(self, torch: Any, log: LogWriter) -> None:
        c10d, rpc = torch.distributed.distributed_c10d, getattr(torch._C, "_distributed_rpc", None)
        self._torch, self._log, self._c10d = torch, log, vars(c10d)
        self._unbox_group, self._unbox_work = c10d.ProcessGroup.unbox, c10d.Work.unbox
        self._main = threading.main_thread().ident or 0
        self._backends: dict[tuple[int, bool], Backend | None] = {}  # by the group's id, and if on a device
        self._numbers = itertools.count(1)
        self._by_address: dict[int, Calls] = {}  # of a work, or of the output of a functional collective
        self._by_future: weakref.WeakKeyDictionary[Any, Calls] = weakref.WeakKeyDictionary()
        self._sampler = Sampler(log, getattr(rpc, "_is_current_rpc_agent_set", bool))

    def enter_operator(
        self, _keys: Any, args: Sequence[Any], _kwargs: Any, operator: Operator
    ) -> Calls | None:
        kind, measure, list_at, group_at, op_at, peer_at, tag_at, async_at, timeout_at = operator
        group, count, caller = self._unbox_group(args[group_at]), len(args), hooks_caller()
        try:
            sizes = measure(args, group)
            backend = self._backends.get((id(group), not sizes[0].is_cpu))
            backend = None if sizes[0].is_meta else backend or self._backend(group, sizes[0].device)
        except (IndexError, RuntimeError):  # the call itself is about to say what is wrong with its arguments
            return None
        if backend is None:
            return None
        peer, tag = args[peer_at] if peer_at < count else NOBODY, args[tag_at] if tag_at < count else 0
        parts = [(kind, sizes, peer, tag)]
        if list_at < count and backend.current_stream:
            parts = [(kind, operators.first_tensor([tensor], group), peer, tag) for tensor in args[list_at]]
        is_direct = caller.f_globals is not self._c10d
        is_native = is_direct and caller.f_globals is not vars(self._torch._ops)
        if is_native := is_native and not _is_users_file(caller.f_code.co_filename):
            self._sampler.native_callers[self._thread()] = position_of(caller)
        op = self._reduce_op(args[op_at], caller) if op_at < count else ""
        timeout = args[timeout_at] / 1000 if timeout_at < count else 0
        calls = self._enter(backend, parts, op, async_at < count and not args[async_at], is_native, timeout)
        if is_direct:
            for output in args[0] if isinstance(args[0], list) else args[:1]:
                self._remember(getattr(output, "_cdata", 0), calls)
        return calls

    def enter_backend_method(self, owner: Any, args: Sequence[Any], kwargs: Any, name: str) -> Calls | None:
        for group in list(self._c10d["_world"].pg_group_ranks):
            for device in getattr(group, "_device_types", ()):
                if group._get_backend(device) is owner and (backend := self._backend(group, device)):
                    try:
                        parts = operators.of_backend_method(name, (*args, *kwargs.values()))
                    except (AttributeError, IndexError, TypeError):  # the call is about to refuse them
                        return None
                    return self._enter(backend, parts, is_batch=name == "batch_isend_irecv")
        return None

    def enter_new_group(self, _first: None, args: Sequence[Any], kwargs: Any) -> Calls | None:
        given = dict(zip(_GROUP_ARGUMENTS, args), **kwargs)
        members = tuple(map(int, given["global_ranks_in_group"]))
        if given["group_rank"] is None or len(members) < 2:
            return None
        backend, timeout = Backend(next(self._numbers)), _seconds(given.get("timeout"))
        self._log.write(
            (records.GROUP, monotonic(), backend.serial, str(given["group_name"]), "", members, False)
        )
        return self._enter(backend, [("new_group", (None, (), ()), NOBODY, 0)], timeout=timeout)

    def begin_batch(self, group: Any, args: Sequence[Any], _kwargs: Any) -> None:
        if args and (backend := self._backend(group, self._torch.device(args[0]))) and backend.current_stream:
            backend.batch = []

    def enter_batch_end(self, group: Any, args: Sequence[Any], _kwargs: Any) -> Calls | None:
        if not args or not (backend := self._backend(group, self._torch.device(args[0]))):
            return None
        numbers, backend.batch = tuple(backend.batch or ()), None
        self._log.write((WAIT, monotonic(), self._thread(), numbers, NOBODY, 0.0))
        return numbers, backend

    def enter_work_wait(self, work: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Calls | None:
        timeout = _seconds(args[0] if args else kwargs.get("timeout"))
        return self._wait(self._by_address.pop(address_of(work), None), timeout)

    def enter_future_wait(self, future: Any, _args: Any, _kwargs: Any) -> Calls | None:
        return self._wait(self._by_future.get(future), 0.0)

    def enter_tensor_wait(self, _keys: Any, args: Sequence[Any], _kwargs: Any) -> Calls | None:
        return self._wait(self._by_address.pop(args[0]._cdata, None), 0.0)

    def enter_future_maker(self, source: Any, _args: Any, _kwargs: Any) -> Calls | None:
        """A future stands for the calls of the work, or of the other future, that it is made from."""
        is_work = isinstance(source, self._c10d["Work"])
        if calls := self._by_address.get(address_of(source)) if is_work else self._by_future.get(source):
            self._log.write((records.FUTURE_TAKEN, monotonic(), calls[0]))
        return calls

    def returned(self, calls: Calls, result: Any) -> None:
        self._log.write((RETURNED, monotonic(), self._thread()))
        if result is True:  # from a work's wait
            return
        result = result[-1] if type(result) is tuple else result
        if type(result) is self._torch.ScriptObject:
            result = self._unbox_work(result)
        if isinstance(result, self._c10d["Work"]):
            self._remember(address_of(result), calls)
        elif isinstance(result, self._torch._C.Future):
            self._by_future[result] = calls

    def raised(self, error: BaseException, is_wait: bool) -> None:
        text = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        self._log.write((records.RAISED, monotonic(), self._thread(), text))
        if is_wait and isinstance(error, RuntimeError):  # and not what a signal's handler has raised
            from ci_lib.children import ledger  # it is slow to import, and most ranks never need it

            ledger.mark_failed_wait(error)

    def leave(self) -> None:
        self._sampler.stop()
        self._log.write((records.LEFT, monotonic(), _in_flight()))

    def give_up(self, why: str) -> None:
        self._log.write((records.GAP, monotonic(), why))

    def _enter(
        self,
        backend: Backend,
        parts: Sequence[tuple[str, Sizes, int, int]],
        op: str = "",
        is_sync: bool = False,
        is_native: bool = False,
        timeout: float = 0.0,
        is_batch: bool = False,
    ) -> Calls:
        thread, stream, batch = self._thread(), NOBODY, 0
        numbers = tuple(itertools.islice(self._numbers, len(parts)))
        if backend.current_stream:
            stream = backend.current_stream().stream_id
            self._sampler.native_ids[thread] = get_native_id()
        if backend.batch is not None:
            backend.batch += numbers
            batch = backend.batch[0]
        elif is_batch or len(parts) > 1:
            batch = numbers[0]
        if timeout <= 0:
            timeout = backend.options._timeout.total_seconds() if backend.options else math.inf
        timeout = min(timeout, backend.device_timeout)
        file, line, callers = places.of_call(sys._getframe(2))
        if not file and thread != MAIN_THREAD:  # autograd's thread, or a library's, works for the main one
            file, line, callers = places.of_call(sys._current_frames().get(self._main))
        for number, (kind, (tensor, gives, takes), peer, tag) in zip(numbers, parts):
            dtype = _dtype(tensor.dtype) if gives or takes else ""
            if backend.current_stream:  # devices have no tags
                tag = backend.batch_tag if batch else 0
            arguments = (backend.serial, kind, dtype, gives, takes, op, int(peer), int(tag), stream, batch)
            place = (file, line, _in_flight(), callers)
            self._log.write(
                (CALL, monotonic(), thread, number, *arguments, is_sync, is_native, timeout, *place)
            )
        return numbers, backend

    def _wait(self, calls: Calls | None, timeout: float) -> Calls | None:
        if calls:
            numbers, backend = calls
            stream = backend.current_stream().stream_id if backend.current_stream else NOBODY
            self._log.write((WAIT, monotonic(), self._thread(), numbers, stream, timeout))
        return calls

    def _remember(self, address: int, calls: Calls) -> None:
        """An address that is used again loses its old meaning here. Few are ever in use at once."""
        if len(self._by_address) > _MOST_ADDRESSES:
            self._by_address.clear()
        self._by_address[address] = calls

    def _thread(self) -> int:
        ident = get_ident()
        return MAIN_THREAD if ident == self._main else ident

    def _backend(self, group: Any, device: Any) -> Backend | None:
        """Return None if its calls are not recorded."""
        key = id(group), device.type != "cpu"
        if key in self._backends:
            return self._backends[key]
        ranks = self._c10d["_world"].pg_group_ranks.get(group, {})  # a group made by hand is not among these
        try:
            native, known = group._get_backend(device), None
        except RuntimeError:  # the call itself is about to say so
            return None
        if len(ranks) > 1 and (name := str(native.name())) != _NO_COMMUNICATION:
            options = getattr(native, "options", None)
            known = Backend(next(self._numbers), options if hasattr(options, "_timeout") else None)
            if is_queued := device.type != "cpu" and name not in _HOST_BACKENDS:
                streams = getattr(self._torch, "accelerator", None) or getattr(self._torch, device.type)
                known.current_stream = functools.partial(streams.current_stream, device.index)
            if name == "hccl" and os.environ.get("P2P_HCCL_BUFFSIZE") != "0":
                known.batch_tag = BATCH_TAG
            if name == "hccl" and (limit := os.environ.get("HCCL_EXEC_TIMEOUT", "")).isdecimal():
                known.device_timeout = int(limit) or math.inf
            members = tuple(sorted(map(int, ranks), key=ranks.get))
            self._log.write(
                (records.GROUP, monotonic(), known.serial, str(group.group_name), name, members, is_queued)
            )
        self._backends[key] = known
        # The backend is let go just after its group. Gloo's threads need the interpreter's lock to free a tensor
        # that our hook has seen. A group would hold that lock while it waits for them; a backend does not.
        weakref.finalize(group, self._backends.pop, key, native).atexit = False
        return known

    def _reduce_op(self, boxed: Any, caller: FrameType) -> str:
        try:
            return _REDUCE_OPS.get(boxed.op(), "")
        except AttributeError:  # an older torch shows it only in the Python function that made the call
            options = caller.f_locals.get("opts") if caller.f_globals is self._c10d else None
            return _REDUCE_OPS.get(int(options.reduceOp.op), "") if options else ""


def hooks_caller() -> FrameType:
    """Return the frame that called the hook. Autograd's own thread has none, so the hook's stands for it."""
    hook = sys._getframe(2)
    frame = hook.f_back
    return (frame.f_back if frame and frame.f_code is passing_code else frame) or hook


def address_of(work: Any) -> int:
    """Return where the native work is, which pybind11 keeps just after an object's header.

    The Python object cannot serve as the key: it is made anew each time, and holding it would keep tensors alive.
    """
    return _read_pointer(id(work) + object.__basicsize__).value or 0


def _seconds(timeout: Any) -> float:
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    return seconds if type(seconds) is float else 0.0


@functools.cache
def _dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _in_flight() -> str:
    error = sys.exc_info()[1]
    if error is None:
        return ""
    said = error.args[0] if error.args and type(error.args[0]) is str else ""
    return f"{type(error).__name__}: {said.strip()[:200]}".partition("\n")[0].rstrip(": ")
