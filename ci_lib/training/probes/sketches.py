"""Reduces tensors to a few numbers, on their own device and in one pass.

A tensor counts as a matrix, in which each row and each column has a random weight. The rows form eight bands,
and the columns take turns among eight sums. A sketch is the weighted sum of each band and each turn. A shard uses
the weights and the turns of its own rows and columns. The weights come from a hash, so that they are the same in
every release of torch. There is no matrix product in a sketch, since a test may have made those inexact.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ci_lib.training.probes.layouts import Region, indices
from ci_lib.training.rules.records import BANDS, FLOAT32, SUMS, Piece

_PERIOD = 16381  # of the weights. It is a prime, so that no shard lines up with it.
_CHUNK_ON_CPU, _CHUNK = 1 << 18, 1 << 25  # elements at a time. On the CPU, they should stay in its cache.
_RANDOM_SUMS = 5  # of an activation


class _Projection(NamedTuple):
    rows: Any  # the weight of each, in its own band
    columns: Any  # their weights
    slots: Any  # where each column goes so that its turn is its place modulo eight, unless padding will do
    turn_padding: tuple[int, int]  # the columns of zeros on either side
    row_padding: tuple[int, int]  # the zeros that fill the first and the last row
    scatter: Any  # or else, for a vector whose part has gaps, the index of each element
    bands: int
    key: str


@functools.cache
def _table() -> Any:
    """No weight is near zero, so a fault in one element always shows."""
    noise = bytearray(hashlib.shake_128(b"ci-lib sketch").digest(_PERIOD * (_RANDOM_SUMS + 1)))
    values = (torch.frombuffer(noise, dtype=torch.int8).to(torch.float32) + 0.5) / 128
    return (values + 0.5 * values.sign()).view(_PERIOD, _RANDOM_SUMS + 1)


def _flat_indices(shape: Sequence[int], runs: Sequence[Any]) -> Any:
    flat = torch.zeros(1, dtype=torch.int64, device="cpu")
    for size, own in zip(shape, runs):
        flat = (flat[:, None] * size + indices(own)).flatten()
    return flat


@functools.lru_cache(maxsize=1024)
def _projection(region: Region, device: Any) -> _Projection:
    shape, (start, end), scatter = region.shape, region.flat or (0, region.elements), None
    if len(shape) > 1:
        cut = next((cut for cut in range(1, len(shape)) if math.prod(shape[:cut]) >= BANDS), len(shape) - 1)
        rows, columns = (_flat_indices(shape[at], region.runs[at]) for at in (slice(cut), slice(cut, None)))
        height = math.prod(shape[:cut])
    else:
        width = SUMS * max(1, math.isqrt(math.prod(shape)) // SUMS)
        height = -(-math.prod(shape) // width)
        rows, columns = torch.arange(height, device="cpu"), torch.arange(width, device="cpu")
        if shape and len(region.runs[0]) > 1:
            scatter, start, end = indices(region.runs[0])[start:end].to(device), 0, height * width
        elif shape:
            start, end = start + region.runs[0][0][0], end + region.runs[0][0][0]
    rows = rows[start // len(columns) : -(-end // len(columns))]
    band = rows * BANDS // height
    weights = torch.zeros(BANDS, len(rows), dtype=torch.float32, device="cpu")
    weights.scatter_(0, band[None], _table()[rows % _PERIOD, 0][None] * region.scale)
    # Each column moves to the right until its place has its turn.
    slots = columns[0] % SUMS + torch.cat([columns[:1] * 0, (columns.diff() - 1) % SUMS + 1]).cumsum(0)
    first, last = int(slots[0]), int(slots[-1])
    is_padded = last - first == len(columns) - 1
    return _Projection(
        weights[:, :, None].to(device),
        _table()[columns % _PERIOD, 1].contiguous().to(device),
        None if is_padded else slots.to(device),
        (first if is_padded else last + 1 - len(columns), -(last + 1) % SUMS),
        (start % len(columns), -end % len(columns)),
        scatter,
        sum(1 << number for number in band.unique().tolist()),
        "" if region.elements == math.prod(shape) and region.terms == 1 else _digest(region),
    )


def _digest(region: Region) -> str:
    return hashlib.blake2s(repr((region.runs, region.flat, region.term)).encode(), digest_size=6).hexdigest()


def _real(tensor: Any) -> Any:
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return tensor.real + 0.5 * tensor.imag if tensor.is_complex() else tensor


@functools.cache
def precision_of(dtype: Any) -> float:
    return max(FLOAT32, float(torch.finfo(dtype).eps)) if dtype.is_floating_point else FLOAT32


def chunk_on(device: Any) -> int:
    return _CHUNK_ON_CPU if device.type == "cpu" else _CHUNK


def _sketch(batch: Any, projection: _Projection) -> Any:
    """Return a sketch for each row of `batch`, which has the elements of one tensor."""
    count, width, padding = len(batch), projection.columns.shape[0], projection.turn_padding
    if projection.scatter is not None:
        batch = batch.new_zeros(count, projection.rows.shape[1] * width).index_copy_(
            1, projection.scatter, batch
        )
    elif any(projection.row_padding):
        batch = torch.constant_pad_nd(batch, projection.row_padding)
    matrices, parts = batch.view(count, 1, -1, width), []
    height = max(1, chunk_on(batch.device) // count // max(width, BANDS * SUMS))
    for top in range(0, matrices.shape[2], height):
        weighted = matrices[:, :, top : top + height].to(torch.float32) * projection.columns
        if projection.slots is not None:
            zeros = weighted.new_zeros(*weighted.shape[:3], width + sum(padding))
            weighted = zeros.index_copy_(3, projection.slots, weighted)
        elif any(padding):
            weighted = torch.constant_pad_nd(weighted, padding)
        by_row = weighted.view(*weighted.shape[:3], -1, SUMS).sum(3)
        parts.append((projection.rows[:, top : top + height] * by_row).sum(2))
    return (parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)).view(count, -1)


def pieces(tensors: Sequence[tuple[Sequence[str], Any, Region]], scale: float = 1.0) -> list[Piece]:
    """Sketch tensors with their names, each divided by `scale`. None stands for zeros."""
    present = [
        (at, _real(tensor), region) for at, (_, tensor, region) in enumerate(tensors) if tensor is not None
    ]
    results = []
    # Small tensors cost only their calls, so those of one shape go together.
    for (region, device, _), alike in _grouped(present, lambda one: (one[2], one[1].device, one[1].dtype)):
        count = max(1, chunk_on(device) // region.elements)
        for some in (alike[start : start + count] for start in range(0, len(alike), count)):
            flat = [tensor.reshape(1, -1) for _, tensor, _ in some]
            batch = torch.cat(flat) if len(flat) > 1 else flat[0].contiguous()
            results.append(([at for at, _, _ in some], _sketch(batch, _projection(region, device))))
    sketches, found = _to_host(results, scale), []
    for at, (names, tensor, region) in enumerate(tensors):
        projection = _projection(region, torch.device("cpu") if tensor is None else tensor.device)
        share = region.elements / math.prod(region.shape) / region.terms
        precision = FLOAT32 if tensor is None else precision_of(tensor.dtype)
        sketch = sketches.get(at) or [0.0] * (BANDS * SUMS)
        found.append(Piece(names, region.shape, projection.key, share, projection.bands, precision, sketch))
    return found


def _grouped(items: Sequence[Any], key: Callable[[Any], Hashable]) -> Iterator[tuple[Any, list[Any]]]:
    groups: dict[Hashable, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return iter(groups.items())


def _to_host(results: Sequence[tuple[list[int], Any]], scale: float = 1.0) -> dict[int, list[float]]:
    """Fetch rows by their numbers, with one wait for each device."""
    found: dict[int, list[float]] = {}
    for _, some in _grouped(results, lambda result: result[1].device):
        rows = (torch.cat([rows for _, rows in some]).cpu() / scale).tolist()
        found.update(zip((at for numbers, _ in some for at in numbers), rows))
    return found


def column_sums(tensor: Any) -> tuple[Any, Any]:
    """Return an activation's sum over its rows, and its norm."""
    matrix = _real(tensor.detach()).reshape(-1, tensor.shape[-1] if tensor.ndim else 1).to(torch.float32)
    # One long sum of squares would be less exact than a sum of the rows' sums.
    return matrix.sum(0), torch.linalg.vector_norm(torch.linalg.vector_norm(matrix, dim=1))


@functools.lru_cache(maxsize=256)
def _column_weights(width: int, device: Any) -> Any:
    weights = _table()[torch.arange(width, device="cpu") % _PERIOD].t().contiguous()
    weights[0] = 1
    return weights.to(device)


def moments(totals: Sequence[tuple[Any, Any]]) -> list[list[float]]:
    """From results of `column_sums`, return the `sums` of an `Activation`, followed by the norm."""
    results = []
    for (width, device), some in _grouped(
        list(enumerate(totals)), lambda one: (len(one[1][0]), one[1][0].device)
    ):
        sums, norms = (torch.stack([total[part] for _, total in some]) for part in (0, 1))
        weighted = (sums[:, None] * _column_weights(width, device)).sum(2)
        results.append(([at for at, _ in some], torch.cat([weighted, norms[:, None]], 1)))
    found = _to_host(results)
    return [found[at] for at in range(len(totals))]
