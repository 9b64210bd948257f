"""The same inputs on the CPU and on a device, and a comparison of what comes out."""

from __future__ import annotations

import importlib
from collections.abc import Sequence

import torch

# Every way for two operands to broadcast.
BROADCAST_SHAPES = (
    ((3, 5), (3, 5)),
    ((3, 5), ()),
    ((), (3, 5)),
    ((2, 3, 5), (1, 1)),
    ((2, 3, 5), (3, 5)),
    ((5,), (2, 3, 5)),
    ((2, 3, 5), (2, 1, 5)),
    ((3, 1), (1, 5)),
    ((0, 5), (1, 5)),
)

# Relative and absolute alike. Torch's own are for one device; two devices also sum in different orders.
_TOLERANCES = {
    torch.float16: 1e-3,
    torch.bfloat16: 1.6e-2,
    torch.float32: 1e-4,
    torch.float64: 1e-7,
    torch.complex64: 1e-4,
    torch.complex128: 1e-7,
}
_PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW, among which torch_npu chooses for itself


def pair(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
    *,
    low: float = -5,
    high: float = 5,
    npu_format: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a random tensor from torch's CPU generator, and a copy on `device`. Only NPUs heed `npu_format`."""
    if not low < high:
        raise ValueError(f"`low` must be below `high`, and {low} is not below {high}.")
    if dtype == torch.bool:
        low, high = 0, 2
    reference = torch.testing.make_tensor(tuple(shape), dtype=dtype, device="cpu", low=low, high=high)
    copy = reference.to(device, copy=True)
    if npu_format is not None and copy.device.type == "npu":
        copy = _in_format(copy, int(npu_format))
    return reference, copy


def assert_close(
    actual: torch.Tensor, expected: torch.Tensor, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Compare on the CPU, within the dtype's tolerance. Whole numbers must be equal, and NaN never is."""
    __tracebackhide__ = True
    actual, expected = on_cpu(actual, "assert_close"), on_cpu(expected, "assert_close")
    for what in ("shape", "dtype"):
        if getattr(actual, what) != getattr(expected, what):
            raise AssertionError(f"The {what} is {getattr(actual, what)}, not {getattr(expected, what)}.")
    tolerance = _TOLERANCES.get(actual.dtype, 0.0)
    rtol, atol = tolerance if rtol is None else rtol, tolerance if atol is None else atol
    if actual.is_floating_point() and actual.element_size() < 4:  # or the comparison itself would round
        actual, expected = actual.float(), expected.float()
    wrong = ~torch.isclose(actual, expected, rtol, atol) if rtol or atol else actual != expected
    if wrong.any():
        first = wrong.nonzero()[0].tolist()
        raise AssertionError(
            f"{int(wrong.sum())} of {wrong.numel()} elements differ by more than rtol={rtol:g}, atol={atol:g}: "
            f"first at {first}, {actual[tuple(first)].item()} instead of {expected[tuple(first)].item()}"
        )


def on_cpu(tensor: torch.Tensor, caller: str) -> torch.Tensor:
    """Return the plain values, with no work left pending on them."""
    __tracebackhide__ = True
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{caller} takes tensors, not {type(tensor).__name__}. Use torch.as_tensor.")
    if hasattr(tensor, "placements"):
        raise TypeError(
            f"{caller} cannot tell which part of a DTensor is meant. Use full_tensor or to_local."
        )
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.clone()
    return tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()


def _in_format(tensor: torch.Tensor, wanted: int) -> torch.Tensor:
    torch_npu = importlib.import_module("torch_npu")
    tensor = torch_npu.npu_format_cast(tensor, wanted)
    # With internal formats off, torch_npu only warns, and the test would prove nothing about the format.
    if wanted not in _PLAIN_FORMATS and int(torch_npu.get_npu_format(tensor)) != wanted:
        raise RuntimeError(
            f"torch_npu did not put the tensor in format {wanted}. "
            "Set torch.npu.config.allow_internal_format = True, and use a shape that the format takes."
        )
    return tensor
