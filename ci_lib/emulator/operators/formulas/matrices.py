"""Products of matrices that torch has on devices only."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ci_lib.emulator.operators.binding import Uncovered
from ci_lib.emulator.operators.formulas.table import Tensor, formula, gradients, widen


@formula("aten::matmul")
def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Below autograd, torch would multiply each batch of a strided input by itself, which is slow."""
    return torch.matmul(left.contiguous() if left.dim() > right.dim() == 2 else left, right)


@formula("aten::matmul_backward")
def matmul_backward(grad: Tensor, left: Tensor, right: Tensor, mask: list[bool]) -> tuple[Tensor, Tensor]:
    """The shapes are a chip's, on which DTensor's rules rely. Autograd sums what is left of a broadcast."""
    if grad is None:
        return None, None
    a, b = left, right
    if b.dim() == 1:
        b, grad = b[:, None], grad.unsqueeze(-1)
    if a.dim() == 1:
        a, grad = a[None], grad.unsqueeze(-2)
    of_left = of_right = None
    if mask[0]:
        of_left = matmul(grad, b.mH)
        if _is_one_matrix(a) and b.dim() > 2:
            of_left = of_left.sum_to_size(a.shape).reshape(left.shape)
    if mask[1]:
        if _is_one_matrix(b) and a.dim() > 2:  # one product, in place of one for each batch and their sum
            of_right = (a.flatten(0, -2).mH @ grad.flatten(0, -2)).reshape(right.shape)
        else:
            of_right = a.mH @ grad if right.dim() > 1 else (a.mH @ grad).squeeze(-1)
    return of_left, of_right


def _is_one_matrix(tensor: Tensor) -> bool:
    return all(size == 1 for size in tensor.shape[:-2])


@formula("npu::matmul_double_backward")
def matmul_double_backward(
    of_left: Tensor, of_right: Tensor, grad: Tensor, left: Tensor, right: Tensor, mask: list[bool]
) -> tuple[Tensor, ...]:
    if grad is None or (of_left is None and of_right is None):
        return None, None, None
    backward = functools.partial(matmul_backward, mask=[True, True])
    found = gradients(backward, [grad, left, right], of_left, of_right)
    return tuple(gradient if is_needed else None for gradient, is_needed in zip(found, mask))


@formula("aten::mm.dtype")
def mm(left: Tensor, right: Tensor, out_dtype: Any) -> Tensor:
    return torch.mm(widen(left), widen(right)).to(out_dtype)


@formula("aten::bmm.dtype")
def bmm(left: Tensor, right: Tensor, out_dtype: Any) -> Tensor:
    return torch.bmm(widen(left), widen(right)).to(out_dtype)


@formula("aten::addmm.dtype")
def addmm(x: Tensor, left: Tensor, right: Tensor, out_dtype: Any, beta: float, alpha: float) -> Tensor:
    return torch.addmm(widen(x), widen(left), widen(right), beta=beta, alpha=alpha).to(out_dtype)


@formula("aten::baddbmm.dtype")
def baddbmm(x: Tensor, left: Tensor, right: Tensor, out_dtype: Any, beta: float, alpha: float) -> Tensor:
    return torch.baddbmm(widen(x), widen(left), widen(right), beta=beta, alpha=alpha).to(out_dtype)


@formula("npu::npu_linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.mm(x, weight.T) if bias is None else torch.addmm(bias, x, weight.T)


@formula("npu::npu_linear_backward")
def linear_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return grad @ weight, grad.T @ x


@formula("npu::npu_bmmV2")
def batched_product(left: Tensor, right: Tensor, output_sizes: list[int]) -> Tensor:
    product = matmul(left, right)
    if output_sizes and product.shape != tuple(output_sizes):
        raise Uncovered("with output_sizes")
    return product


@formula("npu::npu_bmm_v2_mat1_backward")
def batched_product_left_backward(grad: Tensor, left: Tensor, right: Tensor, size: list[int]) -> Tensor:
    return matmul_backward(grad, left, right, [True, False])[0].sum_to_size(size)


@formula("npu::npu_bmm_v2_mat2_backward")
def batched_product_right_backward(grad: Tensor, left: Tensor, right: Tensor, size: list[int]) -> Tensor:
    return matmul_backward(grad, left, right, [False, True])[1].sum_to_size(size)


@formula("npu::npu_transpose")
def transpose(x: Tensor, perm: list[int]) -> Tensor:
    return x.permute(perm).clone(memory_format=torch.contiguous_format)
