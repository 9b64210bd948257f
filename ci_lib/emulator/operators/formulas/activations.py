"""Activations, and the rotary embedding."""

from __future__ import annotations

import torch
from torch.nn import functional

from ci_lib.emulator.operators.binding import Uncovered
from ci_lib.emulator.operators.formulas.table import Tensor, formula, gradients, require, widen


@formula("npu::npu_swiglu")
def swiglu(x: Tensor, dim: int) -> Tensor:
    require(x.shape[dim] % 2 == 0, f"npu_swiglu needs an even size at dim {dim}, but got {x.shape[dim]}")
    gate, value = widen(x).chunk(2, dim)
    return (functional.silu(gate) * value).to(x.dtype)


@formula("npu::npu_swiglu_backward")
def swiglu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    return gradients(lambda x: swiglu(x, dim), [x], grad)[0]


@formula("npu::npu_gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate=approximate)


@formula("npu::npu_gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return gradients(lambda x: gelu(x, approximate), [x], grad)[0]


@formula("npu::npu_fast_gelu", "npu::fast_gelu")
def fast_gelu(x: Tensor) -> Tensor:
    return (widen(x) * torch.sigmoid(1.702 * widen(x))).to(x.dtype)


@formula("npu::npu_fast_gelu_backward")
def fast_gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return gradients(fast_gelu, [x], grad)[0]


@formula("npu::npu_silu")
def silu(x: Tensor) -> Tensor:
    return functional.silu(x)


@formula("npu::npu_silu_backward")
def silu_backward(grad: Tensor, x: Tensor, result: Tensor) -> Tensor:
    return gradients(silu, [x], grad)[0]


@formula("npu::npu_rotary_mul")
def rotary_mul(x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    require(x.shape[-1] % 2 == 0, f"npu_rotary_mul needs an even last size, but got {x.shape[-1]}")
    wide = widen(x)
    if rotary_mode == "half":
        first, second = wide.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    elif rotary_mode == "interleave":
        turned = torch.stack([-wide[..., 1::2], wide[..., ::2]], -1).flatten(-2)
    else:
        raise Uncovered("with this rotary_mode")
    return (wide * r1.expand_as(x) + turned * r2.expand_as(x)).to(x.dtype)


@formula("npu::npu_rotary_mul_backward")
def rotary_mul_backward(
    grad: Tensor, x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half"
) -> tuple[Tensor, ...]:
    return gradients(lambda x, r1, r2: rotary_mul(x, r1, r2, rotary_mode), [x, r1, r2], grad)
