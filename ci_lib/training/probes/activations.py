"""Sums up what goes into and comes out of each module between two steps, forwards and backwards.

No verdict depends on this. It only shows where a difference began.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ci_lib.training.probes import layouts, sketches
from ci_lib.training.rules.records import Activation

_Key = tuple[int, str, bool]  # a module's id, the side, and whether it is backwards
_MOST_TENSORS = 4  # on each side of a module


def unseen() -> Any:
    """Keep our operators from whoever watches the test's, as selective checkpointing does."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


@dataclass
class _Total:
    is_data: bool
    precision: float
    elements: int
    width: int
    sums: Any  # of each column
    norm: Any


class Activations:
    def __init__(self) -> None:
        self.modules: dict[int, Any] = {}  # that have run, by id
        # A checkpointed module first runs with no gradients. That gives its place in the order, but no total.
        self._totals: dict[_Key, _Total | None] = {}
        # One module's output is often the next one's input.
        self._last: tuple[Any, int, _Total, list[_Key]] | None = None

    def add(self, module: Any, side: str, values: Any) -> None:
        self.modules[id(module)] = module
        values = list(values.values()) if isinstance(values, dict) else values
        for number, tensor in enumerate(
            values[:_MOST_TENSORS] if isinstance(values, (tuple, list)) else [values], 1
        ):
            if _is_readable(tensor):
                self._add_tensor((id(module), f"{side} {number}" if number > 1 else side, False), tensor)

    def _add_tensor(self, key: _Key, tensor: Any) -> None:
        if not torch.is_grad_enabled() or tensor.is_inference():
            self._totals.setdefault(key, None)
            return
        if not self._last or self._last[0]() is not tensor or self._last[1] != tensor._version:
            self._last = weakref.ref(tensor), tensor._version, _total(tensor, not tensor.requires_grad), []
            if tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(self._add_gradient, self._last[3]))
        self._accumulate(key, self._last[2])
        self._last[3].insert(0, (key[0], key[1], True))

    def _add_gradient(self, keys: Sequence[_Key], gradient: Any) -> None:
        with unseen(), contextlib.suppress(Exception):
            if _is_readable(gradient):
                total = _total(gradient, False)
                for key in keys:
                    self._accumulate(key, total)

    def _accumulate(self, key: _Key, total: _Total) -> None:
        if known := self._totals.get(key):
            width = total.width if total.width == known.width else 0
            sums = known.sums + total.sums if width else (known.sums.sum() + total.sums.sum())[None]
            norm = (known.norm * known.norm + total.norm * total.norm).sqrt()
            total = _Total(total.is_data, total.precision, known.elements + total.elements, width, sums, norm)
        self._totals[key] = total

    def precision(self) -> float:
        return max(
            (total.precision for total in self._totals.values() if total and not total.is_data), default=0.0
        )

    def take(self, names: Mapping[int, str], inside: set[int]) -> list[Activation]:
        """Return the totals, and begin anew. A module that is not `inside` a model is named after its class."""
        totals = [(key, total) for key, total in self._totals.items() if total and key[0] in self.modules]
        moments, found = sketches.moments([(total.sums, total.norm) for _, total in totals]), []
        for ((module, side, is_backward), total), (*sums, norm) in zip(totals, moments):
            kind = type(self.modules[module]).__name__
            if module in names or module not in inside:
                place = names.get(module, f"({kind})"), kind, side, is_backward
                about = total.is_data, total.precision, total.elements, total.width
                found.append(Activation(*place, *about, norm * norm, sums))
        self.modules, self._totals, self._last = {}, {}, None
        return found


def _is_readable(tensor: Any) -> bool:
    """Reading a subclass might wait for a collective, or be traced. A partial sum says nothing by itself."""
    if not isinstance(tensor, torch.Tensor):
        return False
    if layouts.is_distributed(tensor) and any(placement.is_partial() for placement in tensor.placements):
        return False
    values = layouts.local(tensor)
    return (
        type(values) is torch.Tensor
        and values.layout is torch.strided
        and not (values.is_meta or values.is_nested or values.is_quantized)
        and not torch._C._functorch.is_functorch_wrapped_tensor(values)
        and values.numel() > 1  # a single number, such as a loss, depends on how the batch is split
    )


def _total(tensor: Any, is_data: bool) -> _Total:
    values = layouts.local(tensor)
    width = values.shape[-1] if values.ndim else 1
    return _Total(
        is_data, sketches.precision_of(values.dtype), values.numel(), width, *sketches.column_sums(values)
    )
