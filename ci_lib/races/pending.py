"""The check of pending calls, on a backend that is not emulated.

Each group is a stream, whose calls end in the order issued, as on a device. Sends to one peer are another, and so are
receives from one. A barrier ends them all. Operators count as the host's, and `dispatch_mode` sees them.

Only waits that pass through Python can be seen. If C++ may wait for a call, as for DDP's, an early use is therefore
only a *suspicion*. It becomes a race if the program then waits for that call itself.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from _thread import RLock
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ci_lib.debugging.places import name_of
from ci_lib.races import operands, reporting
from ci_lib.races.dispatch_mode import OperatorWatch
from ci_lib.races.loans import Loans
from ci_lib.races.rules import spans
from ci_lib.races.rules.history import HOST, MOST_KEPT, Access, History, Kind, Use, conflicts
from ci_lib.races.users_line import users_line

__tracebackhide__ = True
_ANY_PEER = -1


@dataclass(eq=False)
class _Call:
    use: Use
    is_certain: bool  # that every wait for it is seen
    suspicion: tuple[Access, Access] | None = None


class PendingCalls:
    """Each `around_` method gets a function of torch's and its arguments, and calls it."""

    def __init__(self, torch: Any, address_of: Callable[[Any], int]) -> None:
        self._torch, self._c10d, self._address_of = torch, torch.distributed.distributed_c10d, address_of
        self._signature = functools.cache(functools.partial(operands.Signature, torch))
        self._history, self._lock = History(), RLock()
        self._streams: dict[tuple[Any, ...], int] = {}
        self._clock: dict[int, int] = defaultdict(int)  # the host's
        self._time = self._open_batches = 0
        self._last_of_batch: _Call | None = None
        self._by_time: dict[int, _Call] = {}
        self._by_work: dict[int, _Call] = {}  # by its address
        self._by_holder: weakref.WeakKeyDictionary[Any, _Call] = (
            weakref.WeakKeyDictionary()
        )  # future, or storage
        self._loans = Loans(torch, self._is_pending, self._on_loss)
        self._devices = {"cpu"}
        self.operators = OperatorWatch(torch, self._before_operator, self._on_read)
        reporting.watch_resizing(torch, self._on_resize)

    def start(self) -> None:
        self.operators.start()

    def stop(self) -> None:
        self.operators.stop()
        self._end_all()

    # Calls

    def around_call(
        self, kind: str, names: Sequence[str], caller: FrameType, original: Any, *args: Any
    ) -> Any:
        """`names` are those of a `c10d` operator's arguments, which follow the dispatch keys."""
        if kind.endswith("barrier"):
            return self.around_unknown_call(original, *args)
        named = dict(zip(names, args[1:]))
        group = self._c10d.ProcessGroup.unbox(named["process_group"])
        has_own_link = kind in ("send", "recv") and not self._open_batches
        peer = named.get("dst", named.get("src", _ANY_PEER)) if has_own_link else None
        with self._looking():
            buffers = self._buffers(kind, named, group.rank())
            device = buffers[0][0].device.type if buffers else "cpu"
            key = (id(group), peer, kind if peer is not None and device == "cpu" else "")
            stream = self._streams.setdefault(key, len(self._streams) + 1)
            self._time += 1
            call = _Call(
                Use(Kind.CALL, kind, users_line(), stream, self._time), caller.f_globals is vars(self._c10d)
            )
            self._check(operands.accesses(buffers, call.use), stream)
            self._watch_synchronize(device)
        result = original(*args)
        boxed = result[-1] if type(result) is tuple else result
        work = self._c10d.Work.unbox(boxed) if type(boxed) is self._torch.ScriptObject else None
        with self._looking():
            if work is not None:
                self._by_work.pop(self._address_of(work), None)
            if (work is None and not self._open_batches) or not named.get("async_op", True):
                self._end(call)
                return result
            self._keep(call, buffers)
            self._last_of_batch = call if self._open_batches else None
            # Python never gets the work of a call that C++ has made.
            if work is not None and (call.is_certain or name_of(caller.f_code.co_filename)):
                _put(self._by_work, self._address_of(work), call)
        return result

    def around_unknown_call(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It, or a wait for it, may cover any earlier call."""
        self._end_all()
        return original(*args, **kwargs)

    def around_batch_start(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._open_batches += 1
        return result

    def around_batch_end(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A device runs a batch on its group's stream, and gives one work for it all."""
        last, self._last_of_batch = self._last_of_batch, None
        self._open_batches = max(0, self._open_batches - 1)
        work = original(*args, **kwargs)
        if last and work is not None:
            _put(self._by_work, self._address_of(work), last)
        else:
            self._end_all()
        return work

    # Waits

    def around_wait(self, original: Any, source: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A wait that raises counts too, since nothing more can be expected of that call."""
        self._confirm(self._call_of(source))
        return original(source, *args, **kwargs)

    def around_tensor_wait(self, original: Any, keys: Any, tensor: Any) -> Any:
        with self._looking():
            self._confirm(self._by_holder.get(operands.storage_of(tensor)))
        return original(keys, tensor)

    def around_query(self, original: Any, source: Any) -> Any:
        if is_over := original(source):
            self._end(self._call_of(source))
        return is_over

    def around_handover(self, original: Any, source: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A callback may run at any time, on any thread. So its call is checked no further."""
        self._end(self._call_of(source))
        return original(source, *args, **kwargs)

    def around_get_future(self, original: Any, work: Any) -> Any:
        future = original(work)
        if call := self._call_of(work):
            call.is_certain, self._by_holder[future] = False, call
        return future

    def _watch_synchronize(self, device: str) -> None:
        if device not in self._devices:
            self._devices.add(device)
            for module in (getattr(self._torch, name, None) for name in (device, "accelerator")):
                if module and (synchronize := getattr(module, "synchronize", None)):
                    watched = functools.partial(self.around_unknown_call, synchronize)
                    module.synchronize = functools.wraps(synchronize)(watched)

    # Uses

    def _before_operator(self, operator: Any) -> Callable[..., None] | None:
        with self._lock:
            if self._history.is_over(self._clock) or not (signature := self._signature(operator)).uses_memory:
                return None
        return functools.partial(self._after_operator, signature, self._time)

    def _after_operator(
        self, signature: operands.Signature, time: int, args: Any, kwargs: Any, result: Any
    ) -> None:
        with self._looking():
            # If it has made a call, as a functional collective does, then that call has been checked.
            if time == self._time and not signature.is_view(args, result):
                use = Use(Kind.OPERATOR, signature.name, users_line())
                used = signature.operands(args, kwargs, result)
                self._check(operands.accesses(used, use, signature.indexed(args)), HOST)

    def _on_read(self, name: str, tensor: Any) -> None:
        with self._looking():
            if not self._history.is_over(self._clock):
                self._check(
                    operands.accesses([(tensor, False)], Use(Kind.OPERATOR, name, users_line())), HOST
                )

    def _on_resize(self, span: spans.Span) -> None:
        with self._lock:
            self._check([Access(span, True, Use(Kind.FREE, "resize_", users_line()))], HOST)

    def _on_loss(self, earlier: Access, freeing: Access) -> None:
        with self._lock:
            self._judge(earlier, freeing)

    # The record

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """A mode or a subclass must not notice that we read sizes."""
        with self._lock, self._torch._C.DisableTorchFunction():
            yield

    def _buffers(self, kind: str, named: dict[str, Any], rank: int) -> operands.Operands:
        is_root = named.get("root_rank") == rank
        only_gives = kind == "send" or (kind == "broadcast" and is_root) or (kind == "reduce" and not is_root)
        found: operands.Operands = []
        for name, value in named.items():
            operands.collect(self._torch.Tensor, value, not (only_gives or name.startswith("input")), found)
        return found

    def _keep(self, call: _Call, buffers: operands.Operands) -> None:
        _put(self._by_time, call.use.time, call)
        for buffer in buffers:
            for access in operands.accesses([buffer], call.use):
                self._history.add(access)
                if call.is_certain:
                    self._loans.add(buffer[0], access)
                else:
                    self._by_holder[access.storage()] = call

    def _check(self, accesses: list[Access], stream: int) -> None:
        # Memory that has been freed belongs to someone else by now.
        unordered = [
            access for access in self._history.unordered(stream, self._clock) if access.storage() is not None
        ]
        for later in accesses if unordered else ():
            for earlier in conflicts(later, unordered):
                self._judge(earlier, later)

    def _judge(self, earlier: Access, later: Access) -> None:
        self._history.remove(earlier)  # or each further use would repeat the news
        call = self._by_time.get(earlier.use.time)
        if call and call.is_certain:
            reporting.report(earlier, later)
        elif call:
            suspicion = call.suspicion or (earlier, later)
            self._end(call)
            call.suspicion = suspicion

    def _is_pending(self, use: Use) -> bool:
        return use.time > self._clock[use.stream]

    def _call_of(self, source: Any) -> _Call | None:
        is_work = isinstance(source, self._c10d.Work)
        return self._by_work.get(self._address_of(source)) if is_work else self._by_holder.get(source)

    def _confirm(self, call: _Call | None) -> None:
        if call and call.suspicion:
            reporting.report(*call.suspicion)
        self._end(call)

    def _end(self, call: _Call | None) -> None:
        """Its stream's earlier calls have ended too."""
        if call:
            with self._lock:
                call.suspicion, stream = None, call.use.stream
                self._clock[stream] = max(self._clock[stream], call.use.time)
                self._loans.drop_ended()

    def _end_all(self) -> None:
        with self._lock:
            self._clock.update(dict.fromkeys(self._streams.values(), self._time))
            self._by_work.clear()
            self._loans.drop_ended()


def _put(table: dict[int, _Call], key: int, call: _Call) -> None:
    table[key] = call
    if len(table) > 2 * MOST_KEPT:
        for old in list(table)[:MOST_KEPT]:
            del table[old]
