"""The rounding-sized changes that show how much noise a training has.

Each element moves by the same amount, up or down, as it would if a long sum were added in another order. The
direction depends only on its place and sign. So no generator is used, replicas stay equal, and a recomputation
gives what the first pass gave. Zeros stay zeros. The two perturbed runs move a gradient in opposite directions,
so one of them crosses zero wherever rounding could.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from ci_lib.training.probes.layouts import is_distributed, local
from ci_lib.training.probes.sketches import chunk_on
from ci_lib.training.rules.records import FLOAT32

# Sums in float32 round at every term. Shorter types add up in float32, and round once.
_OF_FLOAT32, _OF_SHORTER = 16 * FLOAT32, 0.5
_SAMPLE, _LEAST_SAMPLE = 64, 8
_UNUSED_BITS = {torch.bfloat16: 0xFFFF, torch.float16: 0x1FFF}  # of a float32 that has such a value

is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling


def _size(dtype: Any) -> float:
    return max(_OF_FLOAT32, _OF_SHORTER * float(torch.finfo(dtype).eps))


def _signs(height: int, width: int, seed: int, size: float, device: Any) -> tuple[Any, Any]:
    """Return a sign for each row, with the size of a change if the row's norm is 1, and one for each column."""
    index = torch.arange(height + width, device=device, dtype=torch.float32) % 1021 + 100 * seed
    signs = (index * index * 0.618).sin().sign()
    return signs[width:, None] * (size / width**0.5), signs[:width]


_known_signs = functools.lru_cache(maxsize=1024)(_signs)


def _change(matrix: Any, size: float, seed: int) -> tuple[Any, Any]:
    """Return two factors: a direction for each element, and a distance for each row."""
    signs = _signs if is_compiling() else _known_signs
    rows, columns = signs(matrix.shape[0], matrix.shape[1], seed, size, matrix.device)
    wide = torch.promote_types(matrix.dtype, torch.float32)
    norms = torch.linalg.vector_norm(matrix, dim=1, keepdim=True, dtype=wide)
    return matrix.sign().mul_(columns), norms.nan_to_num_(0.0, 0.0).mul_(rows)


def _as_matrix(values: Any) -> Any:
    return values.reshape(-1, values.shape[-1] if values.ndim else 1)


def _can_change(values: Any) -> bool:
    is_number = values.dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)
    return is_number and values.layout is torch.strided and not values.is_nested and values.numel() > 0


def changed_output(output: Any, perturbation: int) -> Any:
    """Return a module's output with a change. `torch.compile` can trace this."""
    if type(output) is tuple and output:
        return (changed_output(output[0], perturbation), *output[1:])
    if not isinstance(output, torch.Tensor) or not output.requires_grad:  # it may be a mask, or a count
        return output
    values = output.detach().to_local() if is_distributed(output) else output.detach()
    if not _can_change(values):
        return output
    directions, distances = _change(_as_matrix(values), _size(values.dtype), perturbation)
    change = directions.mul_(distances).reshape(values.shape)
    if is_distributed(output):
        place = output.device_mesh, output.placements
        change = type(output).from_local(
            change, *place, run_check=False, shape=output.shape, stride=output.stride()
        )
    return output + change


def change_gradient(gradient: Any, perturbation: int, precision: float) -> None:
    """`precision` is that of the activations, whose rounding the gradient has."""
    values = local(gradient)
    if not _can_change(values):
        return
    matrix, size = _as_matrix(values), max(_size(_last_rounded_to(values)), _OF_SHORTER * precision)
    height = max(1, chunk_on(values.device) // matrix.shape[1])
    for top in range(0, len(matrix), height):
        rows = matrix[top : top + height]
        rows.addcmul_(*_change(rows, size, seed=3), value=1 if perturbation == 1 else -1)
    if not values.is_contiguous():
        values.copy_(matrix.reshape(values.shape).clone())


def _last_rounded_to(values: Any) -> Any:
    """A gradient in float32 may have been computed or reduced in a shorter type, whose noise it then has."""
    if values.dtype is torch.float32:
        sample = values.reshape(-1)[:: values.numel() // _SAMPLE | 1].cpu().view(torch.int32).tolist()
        bits = functools.reduce(operator.or_, sample)
        for dtype, unused in _UNUSED_BITS.items() if len(set(sample)) >= _LEAST_SAMPLE else ():
            if not bits & unused:
                return dtype
    return values.dtype
