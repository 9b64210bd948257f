"""Programs that gloo runs, and that are wrong on a chip in other ways than a race."""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)


def test_cpu_tensor(world, fixed):
    """No backend type associated with device type cpu"""
    dist.broadcast(torch.tensor([7], device=world.device if fixed else "cpu"), 0)


def test_expanded_tensor(world, fixed):
    """Tensors must be contiguous"""
    gradient = torch.ones(1, device=world.device).expand(8)
    dist.all_reduce(gradient.contiguous() if fixed else gradient)


def test_tags(world, fixed):
    """rank 1: AssertionError: the messages were swapped"""
    if world.rank == 0:
        for work in [dist.isend(torch.full((1,), tag, device=world.device), 1, tag=tag) for tag in (1, 2)]:
            work.wait()
        return
    messages = {tag: torch.zeros(1, dtype=torch.long, device=world.device) for tag in (1, 2)}
    for tag in (1, 2) if fixed else (2, 1):
        dist.recv(messages[tag], 0, tag=tag)
    assert messages[2].item() == 2, "the messages were swapped"


def test_ring(world, fixed):
    """deadlock"""
    sent, got, peer = torch.ones(2, device=world.device), torch.zeros(2, device=world.device), 1 - world.rank
    if fixed:
        works = dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, got, peer)]
        )
    else:
        works = [dist.isend(sent, peer), dist.irecv(got, peer)]
    for work in works:
        work.wait()
    assert got.tolist() == [1, 1]
