"""The table of formulas, and what several of them need."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable, TypeVar

import torch

Tensor = Any  # torch's own types are not checked
Function = TypeVar("Function", bound=Callable[..., Any])

_formulas: dict[str, Callable[..., Any]] = {}
_KEYS_OF_A_NEW_THREAD = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.ADInplaceOrView),
    torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU),
)


def formula(*operators: str) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        _formulas.update(dict.fromkeys(operators, function))
        return function

    return add


def find(operator: str) -> Callable[..., Any] | None:
    return _formulas.get(operator)


def operators() -> list[str]:
    return list(_formulas)


def require(condition: object, message: str) -> None:
    """For what torch_npu or its documentation refuses. That is the program's error, and no gap."""
    if not condition:
        raise RuntimeError(message)


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """A kernel runs below autograd. This brings it back, but the program's hooks do not see what it saves."""
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach)
    if not torch._C._autograd._saved_tensors_hooks_is_enabled():  # under torch.func
        hooks = contextlib.nullcontext()
    with torch._C._ForceDispatchKeyGuard(*_KEYS_OF_A_NEW_THREAD), hooks:
        yield


def gradients(
    function: Callable[..., Any], inputs: Sequence[Tensor], *of_results: Tensor
) -> tuple[Tensor, ...]:
    """Differentiate a formula. A result whose gradient is None does not count."""
    with torch.inference_mode(False), torch.enable_grad(), own_autograd():
        leaves = [widen(tensor).clone().requires_grad_() for tensor in inputs]
        results = function(*leaves)
        pairs = zip(results if isinstance(results, tuple) else [results], of_results)
        results, given = zip(*((result, widen(grad)) for result, grad in pairs if grad is not None))
        found = torch.autograd.grad(results, leaves, given, allow_unused=True)
    return tuple(torch.zeros_like(x) if grad is None else grad.to(x.dtype) for grad, x in zip(found, inputs))
