"""Python's, NumPy's, torch's and the device's generators, as one."""

from __future__ import annotations

import contextlib
import os
import random
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from ci_lib.model.ipc.gang_files import SEED_VARIABLE


def seed(value: int | None = None, *, per_rank: bool = False) -> int:
    """Seed every generator, by default with the run's seed, and return the seed that this rank got."""
    if value is None:
        value = int(os.environ.get(SEED_VARIABLE) or 0)
    if type(value) is not int:
        raise TypeError(f"A seed is a whole number, not {value!r}.")
    if per_rank:
        value += dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK") or 0)
    value %= 2**32  # all that NumPy takes
    random.seed(value)
    if numpy := _numpy_random():
        numpy.seed(value)
    torch.manual_seed(value)  # devices too
    return value


@contextlib.contextmanager
def keep_random_state() -> Iterator[None]:
    """Put every generator back afterwards, even after an error.

    Of the devices, only the current one counts, if it is open.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := _numpy_random():
            stack.callback(numpy.set_state, numpy.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        plugin = getattr(torch, torch._C._get_privateuse1_backend_name(), None)  # such as torch.npu
        for devices in (plugin, torch.cuda):
            if devices and devices.is_initialized():
                index = devices.current_device()
                stack.callback(devices.set_rng_state, devices.get_rng_state(index), index)
        yield


def _numpy_random() -> Any:
    try:
        import numpy.random
    except ImportError:
        return None
    return numpy.random
