import threading

import pytest
import torch
from lacking import caught, not_emulated

pytestmark = pytest.mark.ranks(2)


def test_peer_waits_in_a_collective(world):
    """skipped: not emulated: on_one_rank"""
    if world.rank == 1:
        not_emulated("on_one_rank")
    total = torch.ones(2).to(world.device)
    torch.distributed.all_reduce(total)
    total.cpu()


def test_all_hang(world):
    """skipped: not emulated: on_one_rank"""
    if world.rank == 1:
        caught("on_one_rank")
    threading.Event().wait()


def test_is_hccl(world):
    """passed"""
    assert (world.device.type, torch.distributed.get_backend()) == ("npu", "hccl")
