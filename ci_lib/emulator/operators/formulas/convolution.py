"""torch_npu's own form of a convolution. torch's forms run the CPU's kernels."""

from __future__ import annotations

import torch

from ci_lib.emulator.operators.formulas.table import Tensor, formula, widen


@formula("npu::npu_conv2d")
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
) -> Tensor:
    added = None if bias is None else widen(bias)
    return torch.conv2d(widen(x), widen(weight), added, stride, padding, dilation, groups).to(x.dtype)


@formula("npu::npu_conv2d_backward")
def conv2d_backward(
    x: Tensor,
    grad: Tensor,
    weight: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    output_mask: list[bool],
) -> tuple[Tensor, ...]:
    """The gradient of the weight is always of float32. Its long sums would lose bits in the CPU's float32."""
    geometry = (stride, padding, dilation, False, [0, 0], groups)
    found = torch.ops.aten.convolution_backward(
        grad.double(), x.double(), weight.double(), [len(weight)], *geometry, output_mask
    )
    dtypes = (x.dtype, torch.float32, grad.dtype)
    return tuple(
        gradient.to(dtype) if is_needed else None
        for gradient, dtype, is_needed in zip(found, dtypes, output_mask)
    )
