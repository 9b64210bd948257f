"""Whether ranks hold the same tensor. Only digests travel, and not through the backend under test."""

from __future__ import annotations

import ctypes
import hashlib
from collections.abc import Mapping, Sequence

import torch

from ci_lib.kit.parity import on_cpu
from ci_lib.kit.rank_exchange import RankExchange, by_value, name_ranks


def assert_same(notes: RankExchange, tensor: torch.Tensor, ranks: Sequence[int]) -> None:
    __tracebackhide__ = True
    tensor = on_cpu(tensor, "assert_same")
    flat = tensor.reshape(-1).contiguous()

    def share(text: str) -> dict[int, str]:
        __tracebackhide__ = True
        return notes.exchange(f"assert_same() among ranks {list(ranks)}", text, ranks)

    kind = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
    wholes = share(f"{kind} {_digest(flat)}")
    if _agree(wholes):
        return
    kinds = share(kind)
    if not _agree(kinds):
        raise AssertionError(f"{_blame(wholes)}: {_holdings(kinds)}")
    start, stop = 0, len(flat)
    while stop - start > 1:  # halving finds the first difference in any size of tensor
        middle = (start + stop) // 2
        start, stop = (middle, stop) if _agree(share(_digest(flat[start:middle]))) else (start, middle)
    values = share(repr(flat[start].item()))
    raise AssertionError(f"{_blame(wholes)}: first at {_index(start, tensor.shape)}, {_holdings(values)}")


def _digest(flat: torch.Tensor) -> str:
    """Hash the tensor straight from memory, since NumPy may be absent."""
    memory = (ctypes.c_char * (len(flat) * flat.element_size())).from_address(flat.data_ptr())
    return hashlib.sha256(memory).hexdigest()


def _agree(values: Mapping[int, str]) -> bool:
    return len(set(values.values())) == 1


def _blame(values: Mapping[int, str]) -> str:
    *others, most = by_value(values).values()
    if len(most) == len(others[-1]):
        return "The ranks hold different tensors, with no majority"
    odd = sorted(rank for ranks in others for rank in ranks)
    return f"The tensor differs on {name_ranks(odd)}"


def _holdings(values: Mapping[int, str]) -> str:
    return "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in by_value(values).items())


def _index(place: int, shape: Sequence[int]) -> list[int]:
    index: list[int] = []
    for size in reversed(shape):
        place, last = divmod(place, size)
        index.insert(0, last)
    return index
