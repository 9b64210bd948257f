"""Sees the operators of one thread, and of autograd on its behalf, where no emulator runs them."""

from __future__ import annotations

import functools
from _thread import get_ident
from collections.abc import Callable
from types import CodeType
from typing import Any, Optional

__tracebackhide__ = True

# It gets an operator that is about to run. What it returns gets the arguments, the keywords and the result.
BeforeOperator = Callable[[Any], Optional[Callable[..., None]]]


class OperatorWatch:
    def __init__(self, torch: Any, before: BeforeOperator, on_read: Callable[[str, Any], None]) -> None:
        self._native, self._thread = torch._C, 0
        self._mode = _mode_class(torch, before)()
        self.mode_code: CodeType = type(self._mode).__torch_dispatch__.__code__
        for name in ("tolist", "numpy"):  # they reach the memory without an operator
            setattr(torch.Tensor, name, read := _as_a_read(getattr(torch.Tensor, name), on_read))
        self.read_code: CodeType = read.__code__

    def start(self) -> None:
        """The mode goes below those of the user, who will take theirs off the top."""
        self._thread = get_ident()
        self._push([self._mode, *self._take_modes()])

    def stop(self) -> None:
        if self._thread == get_ident():
            self._push(self._take_modes())
        self._thread = 0

    def _take_modes(self) -> list[Any]:
        """Return the user's. Those of torch's own tracers have places of their own."""
        native = self._native
        modes = [native._get_dispatch_stack_at(place) for place in range(native._len_torch_dispatch_stack())]
        modes = [mode for mode in modes if not hasattr(mode, "_mode_key")]
        for _ in modes:
            native._pop_torch_dispatch_stack(None)
        return [mode for mode in modes if mode is not self._mode]

    def _push(self, modes: list[Any]) -> None:
        for mode in modes:
            self._native._push_on_torch_dispatch_stack(mode)


def _mode_class(torch: Any, before: BeforeOperator) -> Any:
    other_modes, unseen, plain = (
        torch._C._len_torch_dispatch_stack,
        torch._C.DisableTorchFunction,
        torch.Tensor,
    )

    class RaceCheck(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
        supports_higher_order_operators = True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:  # torch's way to do that imports the whole compiler
            return False

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if not hasattr(operator, "_op") or other_modes():  # a higher-order operator, or a tracer's work
                return operator(*args, **kwargs)
            if types and any(subclass is not plain for subclass in types):
                return NotImplemented  # so the subclass runs, and what it does with its parts comes here
            after = before(operator)
            with unseen():  # the user's modes and subclasses have had their turn
                result = operator._op(*args, **kwargs)
            if after:
                after(args, kwargs, result)
            return result

    return RaceCheck


def _as_a_read(original: Any, on_read: Callable[[str, Any], None]) -> Any:
    @functools.wraps(original)
    def read(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_read(original.__name__, tensor)
        return original(tensor, *args, **kwargs)

    return read
