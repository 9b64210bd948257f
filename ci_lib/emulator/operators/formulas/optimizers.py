"""Steps of optimizers, the check for overflow, and the packed signs of 1-bit Adam."""

from __future__ import annotations

import math
from typing import Any

import torch

from ci_lib.emulator.operators import factories
from ci_lib.emulator.operators.binding import Uncovered
from ci_lib.emulator.operators.formulas.table import Tensor, formula, require, widen


def _moments(grad: Tensor, m: Tensor, v: Tensor, beta1: float, beta2: float) -> tuple[Tensor, Tensor]:
    return beta1 * widen(m) + (1 - beta1) * grad, beta2 * widen(v) + (1 - beta2) * grad.square()


def _store(out: list[Tensor], *values: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.copy_(value) for tensor, value in zip(out, values))


@formula("npu::npu_apply_adam.out")
def adam(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    use_locking: bool | None,
    use_nesterov: bool | None,
    out: list[Tensor],
) -> tuple[Tensor, ...]:
    """The powers are those of this step."""
    if beta1_power == 1:
        raise Uncovered("with a beta1_power of 1, where the formula divides by zero")
    m, v = _moments(widen(grad), out[1], out[2], beta1, beta2)
    direction = beta1 * m + (1 - beta1) * widen(grad) if use_nesterov else m
    rate = lr * math.sqrt(1 - beta2_power) / (1 - beta1_power)
    return _store(out, out[0] - rate * direction / (v.sqrt() + epsilon), m, v)


@formula("npu::npu_apply_adam_w.out")
def adam_w(
    beta1_power: float,
    beta2_power: float,
    lr: float,
    weight_decay: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    grad: Tensor,
    max_grad_norm: Tensor,
    amsgrad: bool | None,
    maximize: bool | None,
    out: list[Tensor],
) -> tuple[Tensor, ...]:
    """Unlike those of `adam`, the powers are those of the step before."""
    if amsgrad:
        raise Uncovered("with amsgrad")
    m, v = _moments(-widen(grad) if maximize else widen(grad), out[1], out[2], beta1, beta2)
    step = m / (1 - beta1_power * beta1) / ((v / (1 - beta2_power * beta2)).sqrt() + epsilon)
    return _store(out, widen(out[0]) * (1 - lr * weight_decay) - lr * step, m, v)


@formula("npu::_amp_foreach_non_finite_check")
def has_overflow(scaled_grads: list[Tensor]) -> bool:
    return not all(grad.isfinite().all() for grad in scaled_grads)


@formula("npu::npu_sign_bits_pack")
def pack_signs(x: Tensor, size: int) -> Tensor:
    """A bit is 0 for a negative number, and the first number has the lowest bit."""
    require(x.dim() == 1, "input must be one-dimensional")
    require(x.dtype in (torch.float16, torch.float32), "input must be of torch.float16 or torch.float32")
    bits = torch.nn.functional.pad(~(x < 0), (0, -len(x) % 8)).view(-1, 8)
    require(size > 0 and len(bits) % size == 0, f"{len(bits)} bytes cannot make {size} rows")
    return (bits.long() << factories.arange(8)).sum(1).byte().view(size, -1)


@formula("npu::npu_sign_bits_unpack")
def unpack_signs(x: Tensor, size: int, dtype: Any) -> Tensor:
    require(x.dim() == 1 and x.dtype == torch.uint8, "input must be one-dimensional, and of torch.uint8")
    require(dtype in (torch.float16, torch.float32), "dtype must be torch.float16 or torch.float32")
    require(size > 0 and len(x) * 8 % size == 0, f"{len(x) * 8} signs cannot make {size} rows")
    return ((x[:, None] >> factories.arange(8) & 1) * 2 - 1).to(dtype).view(size, -1)
