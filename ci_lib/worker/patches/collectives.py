"""Hooks torch's dispatcher, and the waits of works and futures, so that every collective reaches the recorder.

The hook sits below autograd, dispatch modes and the compiler, at the key `BackendSelect`. So it sees the calls
that C++ makes, as for DDP, and is in no traced graph.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ci_lib.imports import kinds
from ci_lib.model.ipc import call_log
from ci_lib.model.ipc.gang_files import ignore_collectives_file
from ci_lib.worker import call_recorder, call_ring, collective_sizes, gang_env
from ci_lib.worker.call_recorder import CallRecorder, Operator
from ci_lib.worker.collective_sizes import OPERATORS
from ci_lib.worker.patches import import_hook

_LEAST_TORCH = (2, 4)
_ABSENT = 99  # the place of an argument that an operator does not have
_recorder: CallRecorder | None = None
_hook: _Hook | None = None


class _Hook:
    def __init__(self, c10d: Any) -> None:
        self._native = sys.modules["torch"]._C
        self._waits = {owner: vars(owner)["wait"] for owner in (c10d.Work, self._native.Future)}
        self._watched_waits = {owner: _watched(wait) for owner, wait in self._waits.items()}
        self._kernels = {name: self._kernel(name) for name in OPERATORS}
        self._library: Any = None
        for code in {
            function.__code__ for function in (*self._watched_waits.values(), *self._kernels.values())
        }:
            _hide_from_dynamo(self._native._dynamo.eval_frame, code)

    def switch(self, is_on: bool) -> None:
        if is_on == (self._library is not None):
            return
        if is_on:
            self._library = self._native._dispatch_library("IMPL", "c10d", "")
            for name, kernel in self._kernels.items():
                self._library.impl(name, "BackendSelect", kernel, True)
        else:
            self._library.reset()
            self._library = None
        for owner, wait in (self._watched_waits if is_on else self._waits).items():
            owner.wait = wait

    def _kernel(self, name: str) -> Callable[..., Any]:
        native = self._native
        handle = native._dispatch_find_schema_or_throw(f"c10d::{name}", "")
        places = {argument.name: place for place, argument in enumerate(handle.schema().arguments)}
        places["peer"] = min(places.get(one, _ABSENT) for one in ("root_rank", "dst", "src"))
        wanted = ("process_group", "reduce_op", "peer", "tag", "async_op", "timeout")
        operator = Operator(*OPERATORS[name], *(places.get(one, _ABSENT) for one in wanted))
        redispatch, unseen = handle.redispatch_boxed, native.DisableTorchFunction
        below = native._dispatch_keyset_full_after(native.DispatchKey.BackendSelect)

        def kernel(keys: Any, *args: Any) -> Any:
            __tracebackhide__ = True
            recorder, is_recorded = _recorder, False
            if recorder:
                try:
                    with unseen():  # a mode or a subclass must not notice that we read sizes
                        is_recorded = recorder.call(operator, args)
                except Exception as error:  # whatever goes wrong here, the user's call must go on
                    recorder.give_up(f"recording {operator.kind} raised {error!r}")
            if not (recorder and is_recorded):
                return redispatch(keys & below, *args)
            try:
                return redispatch(keys & below, *args)
            except BaseException as error:
                recorder.raised(error)
                raise
            finally:
                recorder.returned()

        return kernel


def _watched(native_wait: Any) -> Callable[..., Any]:
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        recorder = _recorder
        if not (recorder and recorder.wait(sys._getframe(1), args[0] if args else kwargs.get("timeout"))):
            return native_wait(self, *args, **kwargs)
        try:
            return native_wait(self, *args, **kwargs)
        except BaseException as error:
            recorder.raised(error)
            raise
        finally:
            recorder.returned()

    wait.__doc__ = native_wait.__doc__
    wait._torchdynamo_disable = True  # type: ignore[attr-defined]  # it cannot trace the native one either
    return wait


def _hide_from_dynamo(frames: Any, code: Any) -> None:
    """After a graph break, dynamo would try to compile each Python function that is called."""
    if hasattr(frames, "set_code_exec_strategy"):  # from torch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
        return
    modules = (call_log, call_recorder, call_ring, collective_sizes, kinds)
    for owner in (*modules, CallRecorder, call_ring.Ring):  # before that, the setting covers no callee
        for function in vars(owner).values():
            frames.skip_code(getattr(getattr(function, "__wrapped__", function), "__code__", code))


def record_collectives(torch: ModuleType) -> None:
    """The hook is put in now, so that forks need not. A world that is not recorded takes it out again."""
    global _hook
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d
    default = vars(c10d._World)["default_pg"]

    def set_default(self: Any, world: Any) -> None:
        default.fset(self, world)
        try:
            _change_world(c10d, world)
        except OSError:
            gang_env.report_lost_evidence()
        except Exception as error:
            import_hook.complain(f"collectives are not checked, since recording them raised {error!r}", False)

    c10d._World.default_pg = default.setter(set_default)
    if _torch_version() >= _LEAST_TORCH:
        _hook = _Hook(c10d)
        _hook.switch(not _is_ignored())
        os.register_at_fork(after_in_child=_forget_world)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For timing. Every rank must make the same calls meanwhile."""
    if _hook:
        _hook.switch(False)
    try:
        yield
    finally:
        if _hook:
            _hook.switch(_recorder is not None)


def _change_world(c10d: Any, world: Any) -> None:
    global _recorder
    if _recorder:
        _recorder.leave()
        _recorder = None
    if not isinstance(world, c10d.ProcessGroup):
        return
    if os.getpid() != gang_env.worker_pid:
        from ci_lib.worker.patches import programs

        programs.report_joining(world.rank())
    is_wanted = world.size() > 1 and world in c10d._world.pg_map and not _is_ignored()
    if _hook:
        _recorder = CallRecorder(c10d, world) if is_wanted else None
        _hook.switch(is_wanted)
    elif is_wanted and _torch_version() < _LEAST_TORCH:
        least = ".".join(map(str, _LEAST_TORCH))
        import_hook.complain(f"collectives are not checked, since that needs torch {least} or later", False)


def _forget_world() -> None:
    global _recorder
    _recorder = None


def _is_ignored() -> bool:
    return os.access(ignore_collectives_file(gang_env.gang()), os.F_OK)


def _torch_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["torch.version"].__version__.split(".")[:2]))
