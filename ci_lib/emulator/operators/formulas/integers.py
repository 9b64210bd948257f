"""What a chip does with integers, and the CPU refuses."""

from __future__ import annotations

from typing import Any

import torch

from ci_lib.emulator.operators.formulas.table import Tensor, formula, widen


@formula("aten::histc")
def histogram(x: Tensor, bins: int, min: float, max: float) -> Tensor:
    """Routers count each expert's tokens in this way."""
    counted = widen(x) if x.is_floating_point() else x.double()
    return torch.histc(counted, bins, min, max).to(x.dtype)


@formula("aten::div_.Scalar", "aten::div_.Tensor")
def divide_in_place(x: Tensor, divisor: Any) -> Tensor:
    """torch_npu averages integers over the ranks in this way, and its own tests expect that to work."""
    if x.is_floating_point() or x.is_complex():
        return x.div_(divisor)
    return x.copy_(x.double().div_(divisor))
