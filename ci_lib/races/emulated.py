"""The check on emulated chips.

`emulator/cann/races.c` keeps the streams' clocks. It calls back with the buffers of HCCL calls and of copies, and with
the host's uses of pinned memory. The emulated operators are the other source of accesses. `collectives.hooks` adds
which of the user's calls an access is part of, and which tensors the user gave to it.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t
from dataclasses import dataclass
from typing import Any

from ci_lib.races import operands, reporting
from ci_lib.races.loans import Loans
from ci_lib.races.rules import spans
from ci_lib.races.rules.history import HOST, Access, History, Kind, Use, conflicts
from ci_lib.races.users_line import users_line

__tracebackhide__ = True
_SLOTS = 256  # as in races.c
_Counts = POINTER(c_int64)
_Observer = ctypes.CFUNCTYPE(None, c_int, c_size_t, c_size_t, c_int, c_char_p, c_int, _Counts, _Counts)

check: ChipCheck | None = None


def install(torch: Any, torch_npu: Any, library: ctypes.CDLL, observers: list[Any]) -> None:
    """This may run in a warm parent, so whether the check is wanted is asked only at the first access."""
    global check
    check = ChipCheck(torch, torch_npu, library)
    observers.append(check.on_operator)
    reporting.watch_resizing(torch, check.on_resize)
    atexit.register(check.switch_off)  # C must not call into an interpreter that is shutting down


@dataclass
class _Call:
    """A collective, a send or a receive, while it is being issued."""

    kind: str
    stream: int  # the caller's
    buffers: list[tuple[Any, Access]]


class _Thread(threading.local):
    call: _Call | None = None


def _no_storage() -> None:
    """It stands for the storage of a buffer that torch_npu has made for itself, and that the program cannot reach."""


class ChipCheck:
    def __init__(self, torch: Any, torch_npu: Any, library: ctypes.CDLL) -> None:
        self._torch, self._library = torch, library
        self._history, self._lock, self._thread = History(), threading.RLock(), _Thread()
        self._loans = Loans(torch, self._is_pending, reporting.report)
        self._current_stream = torch_npu._C._npu_getCurrentRawStream
        self._signature = functools.cache(functools.partial(operands.Signature, torch))
        self._slot = functools.cache(lambda stream: int(library.races_slot(ctypes.c_void_p(stream))))
        self._slots = c_int.in_dll(library, "races_slots")
        table = (
            memoryview((ctypes.c_char * (8 * _SLOTS**2)).in_dll(library, "races_clocks")).cast("B").cast("Q")
        )
        self._clocks = [table[slot * _SLOTS : (slot + 1) * _SLOTS] for slot in range(_SLOTS)]
        self._callback = _Observer(self.on_buffer)
        library.races_observe(self._callback, ctypes.pythonapi.PyGILState_GetThisThreadState)

    @functools.cached_property
    def _is_on(self) -> bool:
        if not (is_wanted := reporting.is_wanted()):
            self.switch_off()
        return is_wanted

    def switch_off(self) -> None:
        self._is_on = False
        self._library.races_observe(None, ctypes.pythonapi.PyGILState_GetThisThreadState)

    def start(self) -> None:
        """Chips are checked whether or not there is a world."""

    stop = start

    # Accesses

    def on_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if not self._is_on or not (signature := self._signature(operator)).uses_memory:
            return
        if on_chip := [
            operand for operand in signature.operands(args, kwargs, result) if not operand[0].is_cpu
        ]:
            use = self._use(Kind.OPERATOR, signature.name, self._stream_for(on_chip[0][0]))
            self._check(operands.accesses(on_chip, use, signature.indexed(args)), use.stream)

    def on_buffer(
        self,
        stream: int,
        start: int,
        size: int,
        is_write: int,
        what: bytes,
        dims: int,
        shape: Any,
        strides: Any,
    ) -> None:
        """With dimensions, `size` is that of one element."""
        if not self._is_on:
            return
        span = spans.strided(start, size, shape[:dims], strides[:dims]) if dims else spans.dense(start, size)
        use = self._use(Kind.COPY if what == b"copy" else Kind.OPERATOR, what.decode(), stream)
        access = Access(span, bool(is_write), use)
        if use.kind is Kind.CALL and (call := self._thread.call):
            tensor, given = next(
                (buffer for buffer in call.buffers if spans.overlap(buffer[1].span, span)), (None, None)
            )
            access = access._replace(storage=given.storage if given else _no_storage)
            if given:
                self._loans.add(tensor, access)
        self._check([access], stream)

    def on_resize(self, span: spans.Span) -> None:
        """The allocator looks after the order of streams. What is left is a call that nobody has waited for."""
        if self._slots.value == 1 or not self._is_on:
            return
        freeing = Access(span, True, Use(Kind.FREE, "resize_", users_line()))
        with self._lock:
            for earlier in conflicts(freeing, self._history.unordered(HOST, self._clocks[HOST])):
                if self._is_pending(earlier.use) and earlier.storage() is not None:
                    reporting.report(earlier, freeing)
                    break

    # Calls. Each `around_` method gets a function of torch's and its arguments, and calls it.

    def around_call(self, kind: str, _names: Any, _caller: Any, original: Any, *args: Any) -> Any:
        return self._issue(kind, original, args, {})

    def around_unknown_call(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._issue("", original, args, kwargs)

    def around_wait(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._loans.drop_ended()
        return result

    around_tensor_wait = around_wait

    def _issue(self, kind: str, original: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self._is_on:
            return original(*args, **kwargs)
        found: operands.Operands = []
        operands.collect(self._torch.Tensor, (*args, *kwargs.values()), False, found)
        with self._torch._C.DisableTorchFunction():
            buffers = [
                (operand[0], access)
                for operand in found
                if operand[0].device.type == "npu"
                for access in operands.accesses([operand], Use(Kind.CALL, kind, ("", 0)))
            ]
            call = _Call(kind, self._stream_for(buffers[0][0]), buffers) if buffers else None
        outer, self._thread.call = self._thread.call, call
        try:
            return original(*args, **kwargs)
        finally:
            self._thread.call = outer
            self._loans.drop_ended()

    # The record

    def _stream_for(self, tensor: Any) -> int:
        return self._slot(self._current_stream(tensor.get_device()))

    def _use(self, kind: Kind, name: str, stream: int) -> Use:
        """torch_npu also copies, casts and divides for a call. To the user, that is part of the call."""
        if (call := self._thread.call) and stream != HOST:
            kind, name = Kind.OPERATOR if stream == call.stream else Kind.CALL, call.kind or name
        return Use(kind, name, users_line(), stream, self._clocks[stream][stream] + 1)

    def _check(self, accesses: list[Access], stream: int) -> None:
        history = self._history
        with self._lock:
            if unordered := history.unordered(stream, self._clocks[stream]):
                self._report_first(accesses, unordered)
            for access in accesses:
                history.add(access)

    def _report_first(self, accesses: list[Access], unordered: list[Access]) -> None:
        for later in accesses:
            found = conflicts(later, unordered)
            for earlier in found:  # or each further use would repeat the news
                self._history.remove(earlier)
            if racing := next((earlier for earlier in found if not self._is_released(earlier)), None):
                reporting.report(racing, later)
                break

    def _is_pending(self, use: Use) -> bool:
        """Say whether this is a call that neither the host nor any stream has waited for."""
        others = (self._clocks[slot] for slot in range(self._slots.value) if slot != use.stream)
        return use.kind is Kind.CALL and all(clock[use.stream] < use.time for clock in others)

    def _is_released(self, access: Access) -> bool:
        """torch_npu holds the tensors of a call that nobody waits for, until its watchdog has seen the call end."""
        return self._is_pending(access.use) and access.storage() is None
