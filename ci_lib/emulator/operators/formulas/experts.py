"""Mixtures of experts: tokens are sorted by expert, multiplied group by group, and put back."""

from __future__ import annotations

from typing import Any

import torch

from ci_lib.emulator.operators import factories
from ci_lib.emulator.operators.binding import Uncovered
from ci_lib.emulator.operators.formulas.table import Tensor, formula, gradients, require, widen

_NO_GROUPS, _GROUPS_OF_ROWS, _GROUPS_OF_INNER = -1, 0, 2  # group_type
_ENDS, _SIZES = 0, 1  # group_list_type


@formula("npu::npu_moe_token_permute")
def permute(tokens: Tensor, indices: Tensor, num_out_tokens: int | None) -> tuple[Tensor, Tensor]:
    """The second result says, for each choice of each token, which row it has become."""
    require(
        tokens.dim() == 2 and len(indices) == len(tokens), "tokens must be a matrix with a row for each index"
    )
    order = indices.flatten().argsort(stable=True)
    choices = indices.shape[1] if indices.dim() == 2 else 1
    return tokens[order[: num_out_tokens or None] // choices], order.argsort().int()


@formula("npu::npu_moe_token_permute_grad_v2")
def permute_backward(
    grad: Tensor, sorted_indices: Tensor, tokens_size_0: int, tokens_dtype: Any, num_topK: int
) -> Tensor:
    return _rows(widen(grad), sorted_indices).unflatten(0, (tokens_size_0, num_topK)).sum(1).to(tokens_dtype)


@formula("npu::npu_moe_token_permute_grad")
def permute_backward_from_inputs(
    tokens: Tensor, grad: Tensor, indices: Tensor, sorted_indices: Tensor
) -> Tensor:
    choices = indices.shape[1] if indices.dim() == 2 else 1
    return permute_backward(grad, sorted_indices, len(tokens), tokens.dtype, choices)


@formula("npu::npu_moe_token_unpermute")
def unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor) -> Tensor:
    rows = _rows(widen(permuted_tokens), sorted_indices)
    if probs is not None:
        rows = (rows.unflatten(0, probs.shape) * probs[..., None]).sum(1)
    return rows.to(permuted_tokens.dtype)


@formula("npu::_npu_moe_token_unpermute")
def unpermute_and_save(
    permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor
) -> tuple[Tensor, Tensor]:
    return unpermute(permuted_tokens, sorted_indices, probs), permuted_tokens


@formula("npu::npu_moe_token_unpermute_grad")
def unpermute_backward(
    permuted_tokens: Tensor, grad: Tensor, sorted_indices: Tensor, probs: Tensor
) -> tuple[Tensor, ...]:
    if probs is None:
        return *gradients(lambda rows: unpermute(rows, sorted_indices, None), [permuted_tokens], grad), None
    return gradients(
        lambda rows, probs: unpermute(rows, sorted_indices, probs), [permuted_tokens, probs], grad
    )


@formula("npu::npu_moe_token_unpermute_grad_v2")
def unpermute_backward_from_sizes(
    grad: Tensor,
    sorted_indices: Tensor,
    permuted_tokens_size_0: int,
    permuted_tokens_dtype: Any,
    probs: Tensor,
    permuted_tokens: Tensor,
) -> tuple[Tensor, ...]:
    if probs is None:  # then the values do not matter
        permuted_tokens = factories.zeros(permuted_tokens_size_0, grad.shape[1], dtype=permuted_tokens_dtype)
    require(permuted_tokens is not None, "The gradient of probs needs permuted_tokens")
    return unpermute_backward(permuted_tokens, grad, sorted_indices, probs)


def _rows(permuted: Tensor, sorted_indices: Tensor) -> Tensor:
    """A choice that `num_out_tokens` has dropped counts as zeros."""
    padded = torch.cat([permuted, permuted.new_zeros(1, permuted.shape[1])])
    return padded[sorted_indices.long().clamp(max=len(permuted))]


@formula("npu::npu_grouped_matmul", "npu::npu_grouped_matmul.List")
def grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor] | None,
    group_list: Any,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
) -> list[Tensor]:
    dtype = x[0].dtype
    if not dtype.is_floating_point or any(tensor.dtype != dtype for tensor in (*x, *weight)):
        raise Uncovered("of quantized or mixed dtypes")
    is_joined = split_item in (2, 3)
    sizes = _group_sizes(group_list, group_list_type or _ENDS)
    if group_type == _GROUPS_OF_INNER:
        if len(x) != 1 or len(weight) != 1 or bias or not is_joined or sizes is None:
            raise Uncovered("with group_type 2 and a bias or several tensors")
        pairs = zip(_split(x[0], sizes, 1), _split(weight[0], sizes, 0))
        return [torch.stack([widen(left) @ widen(right) for left, right in pairs]).to(dtype)]
    if group_type not in (None, _NO_GROUPS, _GROUPS_OF_ROWS):
        raise Uncovered("with this group_type")

    is_split_here = len(x) == 1 and sizes is not None and group_type != _NO_GROUPS
    groups = _split(x[0], sizes, 0) if is_split_here else x
    weights = weight[0].unbind() if len(weight) == 1 and weight[0].dim() == 3 else weight
    require(
        len(groups) == len(weights), f"npu_grouped_matmul got {len(groups)} groups for {len(weights)} weights"
    )
    products = [widen(rows) @ widen(matrix) for rows, matrix in zip(groups, weights)]
    if bias:
        biases = bias[0].unbind() if len(bias) == 1 and bias[0].dim() == 2 else bias
        require(
            len(biases) == len(products),
            f"npu_grouped_matmul got {len(biases)} biases for {len(products)} groups",
        )
        products = [product + added for product, added in zip(products, biases)]
    if not is_joined:
        return [product.to(dtype) for product in products]
    # A chip does not write the rows beyond the last group.
    spare = sum(map(len, x)) - sum(map(len, products))
    return [torch.cat([*products, products[0].new_zeros(spare, products[0].shape[-1])]).to(dtype)]


@formula("npu::npu_grouped_matmul_add_")
def grouped_matmul_add(total: Tensor, x: Tensor, weight: Tensor, group_list: Tensor) -> Tensor:
    """Each group of rows adds its own product, such as the gradient of one expert's weight."""
    sizes = _group_sizes(group_list, _ENDS)
    pairs = zip(_split(x, sizes, 0), _split(weight, sizes, 0))
    products = torch.stack([widen(left).T @ widen(right) for left, right in pairs])
    return total.add_(products.view(total.shape))


def _group_sizes(group_list: Any, kind: int) -> list[int] | None:
    if group_list is None or not len(group_list):
        return None
    if kind not in (_ENDS, _SIZES):
        raise Uncovered("with this group_list_type")
    if isinstance(group_list, torch.Tensor):
        require(group_list.dtype == torch.int64, f"group_list must be of int64, but got {group_list.dtype}")
    numbers = [int(number) for number in group_list]
    return numbers if kind == _SIZES else [end - start for start, end in zip([0, *numbers], numbers)]


def _split(tensor: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    spare = tensor.shape[dim] - sum(sizes)
    require(min(*sizes, spare) >= 0, f"Groups of {sizes} do not fit into a size of {tensor.shape[dim]}")
    return list(tensor.split([*sizes, spare], dim)[:-1])
