"""How long collectives take, against the baselines of this cell. The manual says how to record them."""

import pytest
import torch
import torch.distributed as dist

pytestmark = [
    pytest.mark.ranks,
    pytest.mark.parametrize("count", [256, 1 << 20], ids=["1KiB", "4MiB"]),
]

TOLERANCE = 0.5  # the host's scheduler has a large share in times this short


def zeros(count, world):
    """Their sum stays the same, round after round."""
    return torch.zeros(count).to(world.device)


def test_all_reduce(world, stopwatch, count):
    tensor = zeros(count, world)
    stopwatch("all_reduce", lambda: dist.all_reduce(tensor), tolerance=TOLERANCE)


def test_broadcast(world, stopwatch, count):
    tensor = zeros(count, world)
    stopwatch("broadcast", lambda: dist.broadcast(tensor, 0), tolerance=TOLERANCE)


def test_all_gather(world, stopwatch, count):
    tensor, gathered = zeros(count, world), [zeros(count, world) for _ in range(world.size)]
    stopwatch("all_gather", lambda: dist.all_gather(gathered, tensor), tolerance=TOLERANCE)
