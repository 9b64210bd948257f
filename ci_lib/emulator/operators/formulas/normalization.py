"""RMS normalization, and the steps of a batch normalization over several ranks."""

from __future__ import annotations

import torch

from ci_lib.emulator.operators.formulas.table import Tensor, formula, require, widen


@formula("npu::npu_rms_norm")
def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    ends_alike = x.shape[x.dim() - gamma.dim() :] == gamma.shape
    require(ends_alike, f"gamma has the shape {list(gamma.shape)}, which is not the end of {list(x.shape)}")
    wide = widen(x)
    rstd = torch.rsqrt(wide.square().mean(_last(gamma), keepdim=True) + epsilon)
    return (wide * rstd * gamma).to(x.dtype), rstd.float()


@formula("npu::npu_rms_norm_backward")
def rms_norm_backward(dy: Tensor, x: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    normalized, scaled = x * rstd, widen(dy) * gamma
    dx = (scaled - normalized * (scaled * normalized).mean(_last(gamma), keepdim=True)) * rstd
    return dx.to(x.dtype), (dy * normalized).sum_to_size(gamma.shape).float()


@formula("npu::npu_add_rms_norm")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    total = x1 + x2
    return *rms_norm(total, gamma, epsilon), total


def _last(gamma: Tensor) -> list[int]:
    return list(range(-gamma.dim(), 0))


def _sum_by_channel(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())])


def _along_channels(values: Tensor, x: Tensor) -> Tensor:
    return widen(values).reshape(-1, *[1] * (x.dim() - 2))


@formula("npu::batch_norm_reduce")
def batch_sums(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _sum_by_channel(x.float()), _sum_by_channel(x.float().square())


@formula("aten::batch_norm_stats")
def batch_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(widen(x), [0, *range(2, x.dim())], correction=0)
    return mean, torch.rsqrt(variance + eps)


@formula("npu::batch_norm_gather_stats_update")
def gather_sums(
    x: Tensor,
    sums: Tensor,
    square_sums: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    count = counts.double().sum()
    mean = sums.double().sum(0) / count
    variance = (square_sums.double().sum(0) / count - mean.square()).clamp(min=0)
    for running, new in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + new * momentum)
    return mean.to(sums.dtype), torch.rsqrt(variance + eps).to(sums.dtype)


@formula("aten::batch_norm_gather_stats_with_counts")
def gather_statistics(
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, ...]:
    present = counts > 0
    means, sizes = mean[present].double(), counts[present].double()[:, None]
    squares = invstd[present].double() ** -2 - eps + means.square()
    found = gather_sums(x, means * sizes, squares * sizes, running_mean, running_var, momentum, eps, counts)
    return tuple(tensor.to(mean.dtype) for tensor in found)


@formula("aten::batch_norm_elemt")
def batch_normalize(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    result = (x - _along_channels(mean, x)) * _along_channels(invstd, x)
    if weight is not None:
        result *= _along_channels(weight, x)
    if bias is not None:
        result += _along_channels(bias, x)
    return result.to(x.dtype)


@formula("aten::batch_norm_backward_reduce")
def batch_backward_sums(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> tuple[Tensor, ...]:
    sum_dy = _sum_by_channel(widen(grad))
    sum_dy_xmu = _sum_by_channel(grad * (x - _along_channels(mean, x)))
    dtype = mean.dtype if weight is None else weight.dtype
    return (
        sum_dy if input_g else None,
        sum_dy_xmu if input_g else None,
        (sum_dy_xmu * invstd).to(dtype) if weight_g else None,
        sum_dy.to(dtype) if bias_g else None,
    )


@formula("aten::batch_norm_backward_elemt")
def batch_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total = count.sum()
    slope = _along_channels(invstd.square() * sum_dy_xmu / total, x)
    result = grad - _along_channels(sum_dy / total, x) - (x - _along_channels(mean, x)) * slope
    return (result * _along_channels(invstd if weight is None else invstd * weight, x)).to(x.dtype)
