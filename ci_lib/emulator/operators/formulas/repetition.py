"""The backward pass that torch_npu has for `repeat_interleave`."""

from __future__ import annotations

from typing import Any

from ci_lib.emulator.operators.formulas.table import Tensor, formula, gradients


@formula("npu::repeat_interleave_backward_int", "npu::repeat_interleave_backward_tensor")
def repeat_interleave_backward(grad: Tensor, x: Tensor, repeats: Any, dim: int | None) -> Tensor:
    return gradients(lambda x: x.repeat_interleave(repeats, dim), [x], grad)[0]
