"""Random numbers that follow the device's generator.

Its whole state is a seed and an offset. Each random operator seeds a CPU generator from the two, and advances the
offset. So whatever saves, restores or sets that state works as on a chip, though the numbers are not a chip's.
"""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

_STEP = 12  # what most of torch_npu's kernels add to the offset

_call = threading.local()


class drawing_from:
    """Says which generator the running operator uses."""

    def __init__(self, device: Any, generator: Any) -> None:
        if generator is not None and generator.device.type != "npu":
            raise RuntimeError(
                f"Expected a 'npu' device type for generator but found '{generator.device.type}'"
            )
        self._source = (device, generator)

    def __enter__(self) -> None:
        _call.source = self._source

    def __exit__(self, *error: object) -> None:
        _call.source = None


def next_state() -> tuple[int, int]:
    """Return the seed and the offset for this call, both as signed 64-bit numbers."""
    device, generator = _call.source
    if generator is None:
        generator = torch.npu.default_generators[device.index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    generator.set_offset(offset + _STEP)
    return seed - (seed >> 63 << 64), offset


def generator_at(seed: int, offset: int) -> Any:
    return torch.Generator().manual_seed(_mix(seed, offset))


def next_generator() -> Any:
    return generator_at(*next_state())


@contextlib.contextmanager
def as_default_generator() -> Iterator[None]:
    """For a CPU kernel that takes no generator. The CPU's own numbers go on afterwards as if it had not run."""
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(_mix(*next_state()))
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


def _mix(seed: int, offset: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed} {offset}".encode(), digest_size=8).digest(), "little")
