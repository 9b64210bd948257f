"""Hooks torch's dispatcher and its waits, so that every collective reaches the recorder.

The hook sits below autograd, dispatch modes and the compiler, at the key `BackendSelect`. So it sees the calls
that C++ makes, as for DDP, and is in no traced graph. The check of races, if it is on, hears of the same calls.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from ci_lib.collectives import operators, recorder, records, threads, writer
from ci_lib.collectives.operators import BACKEND_METHODS, COALESCED, OPERATORS
from ci_lib.collectives.recorder import CallRecorder, Operator
from ci_lib.imports import kinds

if TYPE_CHECKING:
    from ci_lib.races.emulated import ChipCheck
    from ci_lib.races.pending import PendingCalls

__tracebackhide__ = True
_ABSENT = 99  # the place of an argument that an operator does not have
_GROUP_MAKER = "_new_process_group_helper"
_WAITS = (CallRecorder.enter_work_wait, CallRecorder.enter_future_wait, CallRecorder.enter_tensor_wait)

Around = Callable[[Any, Any], Any]  # from the check of races and an original, what to call in its place


class Hooks:
    def __init__(self, torch: Any) -> None:
        self.recorder: CallRecorder | None = None
        self.races: PendingCalls | ChipCheck | None = None
        self._native, self._c10d = torch._C, torch.distributed.distributed_c10d
        self._libraries: list[Any] = []
        self._kernels = {
            "c10d": {name: self._operator_kernel(name) for name in OPERATORS},
            "_c10d_functional": {
                "wait_tensor": self._kernel(
                    "_c10d_functional::wait_tensor", CallRecorder.enter_tensor_wait, _around("tensor_wait")
                )
            },
        }
        self._methods: dict[tuple[Any, str], tuple[Any, Any]] = {}  # the original, and its replacement
        work, future, group = self._c10d.Work, self._native.Future, self._c10d.ProcessGroup
        self._add(work, "wait", CallRecorder.enter_work_wait, _around("wait"))
        self._add(work, "get_future", CallRecorder.enter_future_maker, _around("get_future"))
        self._add(future, "then", CallRecorder.enter_future_maker, _around("handover"))
        self._add(future, "wait", CallRecorder.enter_future_wait, _around("wait"))
        self._add(future, "value", CallRecorder.enter_future_wait, _around("handover"))
        self._add(group, "_start_coalescing", CallRecorder.begin_batch, _around("batch_start"))
        self._add(group, "_end_coalescing", CallRecorder.enter_batch_end, _around("batch_end"))
        self.add_backends()
        if not hasattr(self._native._dynamo.eval_frame, "set_code_exec_strategy"):  # which covers callees
            classes = (CallRecorder, recorder.Backend, writer.LogWriter)
            for owner in (operators, recorder, records, threads, writer, kinds, *classes):
                for function in vars(owner).values():
                    if isinstance(function := getattr(function, "__wrapped__", function), FunctionType):
                        self._hide_from_dynamo(function.__code__)

    def add_backends(self) -> None:
        """A plugin such as torch_npu may bring its class at any time."""
        base = self._native._distributed_c10d.Backend
        for owner in (base, *base.__subclasses__()):
            for name in BACKEND_METHODS.keys() & vars(owner).keys():
                if not isinstance(vars(owner)[name], FunctionType):  # it is native, and not yet replaced
                    enter = functools.partial(CallRecorder.enter_backend_method, name=name)
                    self._add(owner, name, enter, _around("unknown_call"))

    def add_pending_calls(self, pending: PendingCalls) -> None:
        """These ways to learn that a call has ended matter to nobody else."""
        self._add(self._c10d.Work, "is_completed", _record_nothing, _around("query"))
        self._add(self._native.Future, "done", _record_nothing, _around("query"))
        self._add(self._native.Future, "add_done_callback", _record_nothing, _around("handover"))
        recorder.passing_code = pending.operators.mode_code
        for code in (pending.operators.mode_code, pending.operators.read_code):
            self._hide_from_dynamo(code)

    def watch_new_groups(self) -> None:
        """torch_npu replaces this function, and reads its source first. So this waits until a world exists."""
        make = getattr(self._c10d, _GROUP_MAKER)
        if not isinstance(make, functools.partial):
            watched = self._watched(
                "new_group", lambda _, *args, **kwargs: make(*args, **kwargs), CallRecorder.enter_new_group
            )
            setattr(self._c10d, _GROUP_MAKER, functools.wraps(make)(functools.partial(watched, None)))

    def switch(self, is_on: bool) -> None:
        for (owner, name), (original, watched) in self._methods.items():
            if vars(owner)[name] is (original if is_on else watched):  # or else a test has patched it
                setattr(owner, name, watched if is_on else original)
        while self._libraries and not is_on:
            self._libraries.pop().reset()
        if is_on and not self._libraries:
            for namespace, kernels in self._kernels.items():
                self._libraries.append(self._native._dispatch_library("IMPL", namespace, ""))
                for name, kernel in kernels.items():
                    self._libraries[-1].impl(name, "BackendSelect", kernel, True)

    def _add(self, owner: Any, name: str, enter: Callable[..., Any], around: Around) -> None:
        if (owner, name) not in self._methods:
            original = vars(owner)[name]
            self._methods[owner, name] = original, self._watched(name, original, enter, around)

    def _operator_kernel(self, name: str) -> Callable[..., Any]:
        schema = self._native._dispatch_find_schema_or_throw(f"c10d::{name}", "").schema()
        places = {argument.name: place for place, argument in enumerate(schema.arguments)}
        places["peer"] = min(places.get(peer, _ABSENT) for peer in ("root_rank", "dst", "src"))
        places["coalesced"] = COALESCED.get(name, _ABSENT)
        wanted = ("coalesced", "process_group", "reduce_op", "peer", "tag", "async_op", "timeout")
        operator = Operator(*OPERATORS[name], *(places.get(argument, _ABSENT) for argument in wanted))
        names = [argument.name for argument in schema.arguments]

        def around(races: Any, original: Any) -> Any:
            return functools.partial(
                races.around_call, operator.kind, names, recorder.hooks_caller(), original
            )

        enter = functools.partial(CallRecorder.enter_operator, operator=operator)
        return self._kernel(f"c10d::{name}", enter, around)

    def _kernel(self, name: str, enter: Callable[..., Any], around: Around) -> Callable[..., Any]:
        redispatch = self._native._dispatch_find_schema_or_throw(name, "").redispatch_boxed
        below = self._native._dispatch_keyset_full_after(self._native.DispatchKey.BackendSelect)

        def pass_on(keys: Any, *args: Any) -> Any:
            return redispatch(keys & below, *args)

        self._hide_from_dynamo(pass_on.__code__)
        return self._watched("kernel", pass_on, enter, around)

    def _watched(
        self, name: str, original: Any, enter: Callable[..., Any], around: Around | None = None
    ) -> Callable[..., Any]:
        unseen = self._native.DisableTorchFunction

        def watched(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            active, calls = self.recorder, None
            if active:
                try:
                    with unseen():  # a mode or a subclass must not notice that we read sizes
                        calls = enter(active, first, args, kwargs)
                except Exception as error:  # whatever goes wrong here, the user's call must go on
                    active.give_up(f"recording a call raised {error!r}")
            run = around(self.races, original) if self.races and around else original
            if not (active and calls):
                return run(first, *args, **kwargs)
            try:
                result = run(first, *args, **kwargs)
            except BaseException as error:
                active.raised(error, is_wait=enter in _WAITS)
                raise
            active.returned(calls, result)
            return result

        # By this name, pybind11 knows that a Python subclass does not override the method.
        watched.__code__ = watched.__code__.replace(co_name=name)
        watched.__name__, watched.__doc__ = name, original.__doc__
        watched._torchdynamo_disable = True  # type: ignore[attr-defined]  # it cannot trace the original either
        self._hide_from_dynamo(watched.__code__)
        return watched

    def _hide_from_dynamo(self, code: CodeType) -> None:
        """After a graph break, dynamo would try to compile each Python function that is called."""
        frames = self._native._dynamo.eval_frame
        if hasattr(frames, "set_code_exec_strategy"):  # from torch 2.7
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
            return
        frames.skip_code(code)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._hide_from_dynamo(inner)


def _around(role: str) -> Around:
    def around(races: Any, original: Any) -> Any:
        method = getattr(races, f"around_{role}", None)
        return functools.partial(method, original) if method else original

    return around


def _record_nothing(*_: Any) -> None:
    return None
