"""These need eight devices, of which the suite gives each file two."""

import pytest
import torch
import torch.distributed as dist

from ci_lib import kit

MIB = 1 << 20


def use(world, megabytes):
    torch.empty(megabytes * MIB, dtype=torch.uint8, device=world.device)


def add_up(world):
    use(world, 10 * (world.rank + 1))
    total = torch.ones(1).to(world.device)
    dist.all_reduce(total)
    return str(world.device), world.backend, total


def test_within_its_lease():
    """passed"""
    found = kit.launch(add_up, ranks=2)
    assert found == [("npu:0", "hccl", torch.tensor([2.0])), ("npu:1", "hccl", torch.tensor([2.0]))]
    assert not torch.npu.is_initialized()


def test_beyond_its_lease():
    """failure | needs 3 devices, and this test has only 2 | requires(devices=3)"""
    with pytest.raises(kit.RankFailed):
        kit.launch(add_up, ranks=3)


@pytest.mark.requires(devices=3)
def test_with_a_wider_lease():
    """passed"""
    assert kit.launch(add_up, ranks=3)[2][2] == 3


def test_beyond_the_machine():
    """skipped | needs 9 devices, found 8"""
    kit.launch(add_up, ranks=9)


@pytest.mark.ranks(1, reuse=True)
def test_resets_the_peak_itself(world):
    """passed"""
    use(world, 40)
    torch.npu.reset_peak_memory_stats()
    use(world, 20)
    assert torch.npu.max_memory_allocated() // MIB == 20


@pytest.mark.ranks(1, reuse=True)
def test_still_reads_the_earlier_peak(world):
    """passed"""
    use(world, 10)
    assert torch.npu.max_memory_allocated() // MIB == 20
