"""The rounding-sized changes that show how much noise a training has.

Each element moves by the same amount, up or down, as it would if a long sum were added in another order. The
direction depends only on its place and sign. So no generator is used, replicas stay equal, and a recomputation
gives what the first pass gave. Zeros stay zeros. The two perturbed runs move a gradient in opposite directions,
so one of them crosses zero wherever rounding could.
"""

from __future__ import annotations

from typing import Any

import torch

from ci_lib.training.probes.layouts import is_distributed, local
from ci_lib.training.rules.records import FLOAT32

# Sums in float32 round at every term. Shorter types add up in float32, and round once.
_OF_FLOAT32, _OF_SHORTER = 16 * FLOAT32, 0.5
_SAMPLE, _LEAST_SAMPLE = 64, 8


def _size(dtype: Any) -> float:
    return max(_OF_FLOAT32, _OF_SHORTER * float(torch.finfo(dtype).eps))


def _signs(count: int, seed: int, like: Any) -> Any:
    index = torch.arange(count, device=like.device, dtype=torch.float32) % 1021 + seed
    return (index * index * 0.618).sin().sign()


def _change(values: Any, size: float, seed: int) -> Any:
    matrix = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    height, width = matrix.shape
    norms = torch.linalg.vector_norm(matrix, dim=1, dtype=torch.promote_types(matrix.dtype, torch.float32))
    steps = norms.nan_to_num(0.0, 0.0) * _signs(height, seed, matrix) * (size / width**0.5)
    change = matrix.sign().mul_(_signs(width, 7 * seed, matrix)).mul_(steps[:, None])
    return change.reshape(values.shape)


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
    change = _change(values, _size(values.dtype), perturbation)
    if is_distributed(output):
        place = output.device_mesh, output.placements
        change = type(output).from_local(
            change, *place, run_check=False, shape=output.shape, stride=output.stride()
        )
    return output + change


def change_gradient(gradient: Any, perturbation: int) -> None:
    values = local(gradient).detach()
    if _can_change(values):
        change = _change(values, _size(_last_rounded_to(values)), seed=3)
        values.add_(change, alpha=1 if perturbation == 1 else -1)


def _last_rounded_to(values: Any) -> Any:
    """A gradient in float32 may have been computed or reduced in a shorter type, whose noise it then has."""
    flat = values.reshape(-1)
    sample = flat[:: max(1, len(flat) // _SAMPLE) | 1].cpu()
    if int(sample.count_nonzero()) >= _LEAST_SAMPLE:
        for dtype in (torch.bfloat16, torch.float16):
            if torch.equal(sample.to(dtype).to(sample.dtype), sample):
                return dtype
    return values.dtype
