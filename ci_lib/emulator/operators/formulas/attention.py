"""`npu_fusion_attention`, which torch_npu also calls for `scaled_dot_product_attention`.

    out = dropout(softmax(mask(scale * (pse + query @ key^T)))) @ value

The backward pass uses the maxima and sums that it is given, because ring attention passes those of a whole
sequence with one block of it. Like a chip, neither pass holds the scores of all rows at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ci_lib.emulator.operators import factories, randomness
from ci_lib.emulator.operators.binding import Uncovered
from ci_lib.emulator.operators.formulas.table import Tensor, formula, require

_COPIES = 8  # a chip gives each maximum and each sum this many times
MOST_SCORES = 1 << 23  # at a time
_MOST_IN_ALL = 1 << 31  # a core takes minutes for more, and the test would be blamed for that time
_COMPRESSED = 2048  # the size of the triangle that stands for every causal or banded mask
_GIVEN_MASK, _WHOLE_MASK, _CAUSAL_FROM_TOP, _CAUSAL_FROM_BOTTOM, _BAND = range(5)  # sparse_mode
_ZEROS_FOR_MASKED_ROWS = 2  # inner_precise


@dataclass(frozen=True)
class _Layout:
    """Shows tensors as blocks of (batch, head, position, feature): one, or under TND one for each sequence."""

    name: str
    heads: int
    query_ends: Sequence[int]
    key_ends: Sequence[int]
    softmax_layout: str

    def queries(self, tensor: Tensor) -> list[Tensor]:
        return self._blocks(tensor, self.heads, self.query_ends)

    def keys(self, tensor: Tensor, heads: int) -> list[Tensor]:
        return self._blocks(tensor, heads, self.key_ends)

    def key_heads(self, query: Tensor, key: Tensor) -> int:
        heads: int = key.shape[1 if self.name in ("BNSD", "TND") else 2]
        if self.name in ("BSH", "SBH"):
            heads //= query.shape[2] // self.heads
        require(heads and self.heads % heads == 0, f"{self.heads} query heads cannot share {heads} key heads")
        return heads

    def new_statistics(self, query: Tensor) -> Tensor:
        rows = query.shape[:2] if self.name == "TND" else self.queries(query)[0].shape[:3]
        return factories.zeros(*rows, _COPIES, dtype=torch.float32)

    def statistics(self, tensor: Tensor) -> list[Tensor]:
        if self.name != "TND":
            return [tensor]
        if self.softmax_layout == "TND":
            return self.queries(tensor)
        # The shape says otherwise, but within each sequence the heads come first.
        return [tensor[rows].view(1, self.heads, -1, _COPIES) for rows in _sequences(self.query_ends)]

    def _blocks(self, tensor: Tensor, heads: int, ends: Sequence[int]) -> list[Tensor]:
        if self.name == "TND":
            return [tensor[rows].transpose(0, 1)[None] for rows in _sequences(ends)]
        if self.name in ("BSH", "SBH"):
            tensor = tensor.unflatten(2, (heads, -1))
        return [tensor.permute({"BNSD": (0, 1, 2, 3), "SBH": (1, 2, 0, 3)}.get(self.name, (0, 2, 1, 3)))]


def _sequences(ends: Sequence[int]) -> Iterator[slice]:
    """Zeros at the end stand for sequences that take no part."""
    start = 0
    for end in ends:
        yield slice(start, max(start, end))
        start = max(start, end)


def _layout(
    query: Tensor, heads: int, name: str, query_ends: Any, key_ends: Any, softmax_layout: str
) -> _Layout:
    name = name.upper()
    require(name in ("BSH", "SBH", "BNSD", "BSND", "TND"), f"The input_layout {name} is not known")
    require(query.dim() == len(name), f"The input_layout is {name}, but query has {query.dim()} dimensions")
    require(heads > 0, f"head_num must > 0, but got {heads}")
    if "N" in name and query.shape[name.index("N")] != heads:
        raise Uncovered("with a head_num that is not the query's")
    ends = [[] if given is None else [int(end) for end in given] for given in (query_ends, key_ends)]
    if name == "TND":
        require(
            ends[0] and len(ends[0]) == len(ends[1]), "TND needs actual_seq_qlen and actual_seq_kvlen, alike"
        )
    elif ends[0] or ends[1]:
        raise Uncovered("with actual_seq_qlen but not TND")
    return _Layout(name, heads, ends[0], ends[1], softmax_layout)


@dataclass(frozen=True)
class _Scores:
    scale: float
    pse: Tensor
    mask: Tensor
    sparse_mode: int
    before: int
    after: int

    def by_rows(self, query: Tensor, key: Tensor, is_sequence: bool) -> Iterator[tuple[slice, Tensor]]:
        rows, columns = query.shape[2], key.shape[2]
        if rows * key.shape[:3].numel() > _MOST_IN_ALL:
            raise Uncovered("with more than two billion scores")
        pse = self.pse
        if pse is not None and (is_sequence or pse.dim() != 4 or pse.shape[2] not in (1, rows)):
            raise Uncovered("with a compressed pse")
        step = max(1, MOST_SCORES // key.shape[:3].numel())
        for start in range(0, rows, step):
            part = slice(start, start + step)
            scores = query[:, :, part] @ key.mT
            if pse is not None:
                scores += pse.expand(-1, -1, rows, -1)[:, :, part]
            scores *= self.scale
            if self.mask is not None:
                scores.masked_fill_(self._hidden(rows, columns, part, is_sequence), -math.inf)
            yield part, scores

    def _hidden(self, rows: int, columns: int, part: slice, is_sequence: bool) -> Tensor:
        require(self.mask.dtype in (torch.bool, torch.uint8), "atten_mask must be of bool or uint8")
        ahead = factories.arange(columns) - factories.arange(rows)[part, None]
        if self.sparse_mode in (_GIVEN_MASK, _WHOLE_MASK):
            whole = self.mask[:rows, :columns] if is_sequence else self.mask
            hidden = whole.expand(*whole.shape[:-2], rows, -1)[..., part, :].bool()
            outside = (ahead > self.after) | (ahead < -self.before)
            if self.sparse_mode == _GIVEN_MASK and (outside & ~hidden).any():
                raise Uncovered("with pre_tockens or next_tockens that disagree with atten_mask")
            return hidden
        if self.sparse_mode not in (_CAUSAL_FROM_TOP, _CAUSAL_FROM_BOTTOM, _BAND):
            raise Uncovered("with a sparse_mode above 4")
        corner = self.mask[: max(rows, columns), : max(rows, columns)].bool()
        if self.mask.shape != (_COMPRESSED, _COMPRESSED) or not corner.equal(torch.ones_like(corner).triu(1)):
            raise Uncovered("with a sparse_mode whose atten_mask is not the triangle of 2048 rows")
        if self.sparse_mode != _CAUSAL_FROM_TOP:
            ahead -= columns - rows
        return (ahead > self.after) | (ahead < -self.before) if self.sparse_mode == _BAND else ahead > 0


def _inputs(
    layout: _Layout, query: Tensor, key: Tensor, value: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Give each block in float32, with a key and a value for every head of the query."""
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    heads = layout.key_heads(query, key)
    for q, k, v in zip(layout.queries(query), layout.keys(key, heads), layout.keys(value, heads)):
        if heads != layout.heads:
            k, v = (shared.repeat_interleave(layout.heads // heads, 1) for shared in (k, v))
        yield q.float(), k.float(), v.float()


def _dropout_factors(like: Tensor, keep_prob: float, generator: Any) -> Tensor:
    return (
        factories.empty(like.shape, dtype=torch.float32).bernoulli_(keep_prob, generator=generator)
        / keep_prob
    )


def _divisor(total: Tensor) -> Tensor:
    return total.masked_fill(total == 0, 1)  # a row that is wholly masked gives zeros


@formula("npu::npu_fusion_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor,
    atten_mask: Tensor,
    scale: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    inner_precise: int,
    actual_seq_qlen: Any,
    actual_seq_kvlen: Any,
    sparse_mode: int,
    gen_mask_parallel: bool,
    sync: bool,
    softmax_layout: str = "",
) -> tuple[Any, ...]:
    require(0 < keep_prob <= 1, f"The keep_prob value must be in range of (0, 1], but got {keep_prob}")
    layout = _layout(query, head_num, input_layout, actual_seq_qlen, actual_seq_kvlen, softmax_layout)
    scores_of = _Scores(scale, pse, atten_mask, sparse_mode, pre_tockens, next_tockens).by_rows
    seed, offset = randomness.next_state() if keep_prob < 1 else (0, 0)
    generator = randomness.generator_at(seed, offset)
    allows_masked_rows = inner_precise == _ZEROS_FOR_MASKED_ROWS or sparse_mode >= _CAUSAL_FROM_BOTTOM

    out = query.new_zeros(*query.shape[:-1], query.shape[-1] * value.shape[-1] // key.shape[-1])
    maxima, sums = layout.new_statistics(query), layout.new_statistics(query)
    results = zip(layout.queries(out), layout.statistics(maxima), layout.statistics(sums))
    count = 0
    for (q, k, v), (block, maximum, total) in zip(_inputs(layout, query, key, value), results):
        if not q.numel() or not k.numel():
            continue
        for rows, scores in scores_of(q, k, layout.name == "TND"):
            largest = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(torch.float32).min)
            weights = scores.sub_(largest).exp_()
            summed = weights.sum(-1, keepdim=True)
            if not allows_masked_rows and (summed == 0).any():
                raise Uncovered("with a row that is wholly masked, and an inner_precise other than 2")
            if keep_prob < 1:
                weights *= _dropout_factors(weights, keep_prob, generator)
            maximum[:, :, rows], total[:, :, rows] = largest, summed
            block[:, :, rows] = weights @ v / _divisor(summed)
            count += weights.numel()
    return out, maxima, sums, query.new_empty(0), seed, offset, count


@formula("npu::npu_fusion_attention_grad", "npu::npu_fusion_attention_grad_v3")
def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor,
    atten_mask: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    softmax_in: Tensor,
    attention_in: Tensor,
    scale_value: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    inner_precise: int,
    seed: Any,
    offset: Any,
    actual_seq_qlen: Any,
    actual_seq_kvlen: Any,
    sparse_mode: int,
    gen_mask_parallel: bool,
    sync: bool,
    numels: int = 0,
    softmax_layout: str = "",
) -> tuple[Tensor, ...]:
    if softmax_max is None or softmax_sum is None or attention_in is None:
        raise Uncovered("without the results of the forward pass")
    layout = _layout(query, head_num, input_layout, actual_seq_qlen, actual_seq_kvlen, softmax_layout)
    scores_of = _Scores(scale_value, pse, atten_mask, sparse_mode, pre_tockens, next_tockens).by_rows
    generator = randomness.generator_at(int(seed), int(offset)) if keep_prob < 1 else None
    heads = layout.key_heads(query, key)

    inputs = (query, key, value, pse)
    d_query, d_key, d_value, d_pse = found = [
        None if tensor is None else tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in inputs
    ]
    for (q, k, v), grad, out, maximum, total, d_q, d_k, d_v in zip(
        _inputs(layout, query, key, value),
        layout.queries(dy.float()),
        layout.queries(attention_in),
        layout.statistics(softmax_max.contiguous()),
        layout.statistics(softmax_sum.contiguous()),
        layout.queries(d_query),
        layout.keys(d_key, heads),
        layout.keys(d_value, heads),
    ):
        if not q.numel() or not k.numel():
            continue
        for rows, scores in scores_of(q, k, layout.name == "TND"):
            kept = weights = scores.sub_(maximum[:, :, rows, :1]).exp_()
            weights /= _divisor(total[:, :, rows, :1])
            d_out = grad[:, :, rows]
            d_weights = d_out @ v.mT
            if keep_prob < 1:
                factors = _dropout_factors(weights, keep_prob, generator)
                kept, d_weights = weights * factors, d_weights * factors
            d_weights -= (d_out * out[:, :, rows]).sum(-1, keepdim=True)
            d_scores = d_weights.mul_(weights).mul_(scale_value)
            d_q[:, :, rows] = d_scores @ k
            d_k.add_((d_scores.mT @ q[:, :, rows]).unflatten(1, (heads, -1)).sum(2))
            d_v.add_((kept.mT @ d_out).unflatten(1, (heads, -1)).sum(2))
            if d_pse is not None:
                of_rows = d_pse if pse.shape[2] == 1 else d_pse[:, :, rows]
                of_rows += d_scores.sum_to_size(of_rows.shape)
    return *(None if grad is None else grad.to(like.dtype) for grad, like in zip(found, inputs)), None


@formula("npu::npu_fusion_attention_v3")
@functools.wraps(attention)
def attention_v3(**arguments: Any) -> tuple[Tensor, ...]:
    """The same, with the seed and the offset as tensors."""
    *tensors, seed, offset, _ = attention(**arguments)
    return *tensors, factories.tensor([seed]), factories.tensor([offset])
