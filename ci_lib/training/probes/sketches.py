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
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ci_lib.training.probes.layouts import Region, indices
from ci_lib.training.rules.records import BANDS, FLOAT32, SUMS, Piece

_PERIOD = 16381  # of the weights. It is a prime, so that no shard lines up with it.
_CHUNK_ON_CPU, _CHUNK = 1 << 18, 1 << 25  # elements at a time. On the CPU, they should stay in its cache.
_RANDOM_SUMS = 3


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
    tensor = tensor.detach()
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return tensor.real + 0.5 * tensor.imag if tensor.is_complex() else tensor


def _rows_at_a_time(matrix: Any) -> int:
    return max(1, (_CHUNK_ON_CPU if matrix.is_cpu else _CHUNK) // max(int(matrix.shape[1]), BANDS * SUMS))


def _sketch(matrix: Any, projection: _Projection) -> Any:
    parts, height, padding = [], _rows_at_a_time(matrix), projection.turn_padding
    for rows, weights in zip(matrix.split(height), projection.rows.split(height, 1)):
        weighted = rows.to(torch.float32) * projection.columns
        if projection.slots is not None:
            zeros = weighted.new_zeros(len(rows), rows.shape[1] + sum(padding))
            weighted = zeros.index_copy_(1, projection.slots, weighted)
        elif any(padding):
            weighted = torch.constant_pad_nd(weighted, padding)
        parts.append((weights * weighted.reshape(len(rows), -1, SUMS).sum(1)).sum(1))
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)


def precision_of(tensor: Any) -> float:
    return max(FLOAT32, torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else FLOAT32


def start_piece(names: Sequence[str], tensor: Any, region: Region, scale: Any = None) -> Piece:
    """Its sketch stays on the device until `finish`. With no tensor, it is that of zeros."""
    projection = _projection(region, torch.device("cpu") if tensor is None else tensor.device)
    if tensor is None:
        sketch, precision = projection.columns.new_zeros(BANDS, SUMS), FLOAT32
    else:
        values, width, precision = _real(tensor), len(projection.columns), precision_of(tensor)
        if projection.scatter is not None:
            zeros = values.new_zeros(projection.rows.shape[1] * width)
            values = zeros.index_copy_(0, projection.scatter, values.flatten())
        elif any(projection.row_padding):
            values = torch.constant_pad_nd(values.flatten(), projection.row_padding)
        sketch = _sketch(values.reshape(-1, width), projection)
        sketch = sketch if scale is None else sketch / scale.to(sketch.device)
    share = region.elements / math.prod(region.shape) / region.terms
    return Piece(names, region.shape, projection.key, share, projection.bands, precision, sketch)


def finish(pieces: Sequence[Piece]) -> list[Piece]:
    sketches = to_host([piece.sketch for piece in pieces])
    return [piece._replace(sketch=sketch) for piece, sketch in zip(pieces, sketches)]


def to_host(tensors: Sequence[Any]) -> list[list[float]]:
    """Fetch tensors of one shape, with one wait for each device."""
    found: dict[int, list[float]] = {}
    for device in {tensor.device for tensor in tensors}:
        places = [place for place, tensor in enumerate(tensors) if tensor.device == device]
        found.update(zip(places, torch.stack([tensors[place] for place in places]).cpu().flatten(1).tolist()))
    return [found[place] for place in range(len(tensors))]


@functools.lru_cache(maxsize=256)
def _row_weights(width: int, device: Any) -> Any:
    weights = _table()[torch.arange(width, device="cpu") % _PERIOD]
    weights[:, 0] = 1
    return weights.to(device)


def moments(tensor: Any) -> Any:
    """Return the `sums` and the `squares` of an `Activation`, end to end."""
    matrix = _real(tensor).reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
    weights = _row_weights(matrix.shape[1], matrix.device)
    parts = []
    for rows in (rows.to(torch.float32) for rows in matrix.split(_rows_at_a_time(matrix))):
        # Autocast leaves a product alone if it names its result.
        sums = torch.mm(rows, weights, out=weights.new_empty(len(rows), weights.shape[1]))
        parts.append(torch.cat([sums, torch.linalg.vector_norm(rows, dim=1, keepdim=True)], 1))
    by_row = parts[0] if len(parts) == 1 else torch.cat(parts)
    return torch.cat([by_row, by_row * by_row], 1).sum(0)
