"""Ranks that disagree about a collective. These run on gloo, and on HCCL over the stand-in."""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)


def ones(world, count=4, dtype=torch.float32):
    return torch.ones(count, dtype=dtype).to(world.device)


def test_kind(world):
    """failure | the ranks differ in the collective: rank 0 calls all_reduce (disagreeing.py:18); rank 1 calls broadcast (disagreeing.py:20) | barrier  disagreeing.py:16"""  # noqa: E501
    dist.barrier()
    if world.rank == 0:
        dist.all_reduce(ones(world))
    else:
        dist.broadcast(ones(world), 1)


def test_size(world):
    """failure | the ranks differ in the element count of all_reduce | rank 0 has 4; rank 1 has 404"""
    dist.all_reduce(ones(world, 4 + 400 * world.rank))


def test_dtype(world):
    """failure | the ranks differ in the dtype of all_reduce | rank 0 has float32; rank 1 has int32"""
    dist.all_reduce(ones(world, dtype=[torch.float32, torch.int32][world.rank]))


def test_reduce_op(world):
    """failure | the ranks differ in the reduce op of all_reduce | rank 0 has sum; rank 1 has max"""
    dist.all_reduce(ones(world), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][world.rank])


def test_root(world):
    """failure | the ranks differ in the root of broadcast | rank 0 has 1; rank 1 has 0"""
    dist.broadcast(ones(world), 1 - world.rank)


def test_absent_rank(world):
    """failure | rank 1 finished and | all_reduce (disagreeing.py: | (no further call)"""
    dist.all_reduce(ones(world))
    if world.rank == 0:
        dist.all_reduce(ones(world))


def test_both_receive(world):
    """failure | deadlock: rank 0 waits in recv (disagreeing.py: | for rank 1; rank 1 waits in recv"""
    dist.recv(ones(world), 1 - world.rank)


def test_two_groups_in_opposite_order(world):
    """failure | deadlock: rank 0 waits in all_reduce on group 1 | rank 1 waits in all_reduce on group 2"""
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:  # a device connects on first use
        dist.all_reduce(ones(world), group=group)
    for group in groups[:: 1 - 2 * world.rank]:
        dist.all_reduce(ones(world), group=group)


def test_splits(world):
    """failure | the sizes in all_to_all | do not pair up: rank 0 sends 3 elements to rank 1, which expects 2"""
    dist.all_to_all_single(
        ones(world, 3 + world.rank), ones(world), [1 + world.rank, 2], [[1, 3], [2, 2]][world.rank]
    )


@pytest.mark.ranks(3)
def test_the_odd_one_out(world):
    """failure | rank 1 differs in the reduce op | rank 1 has min; ranks 0 and 2 have sum"""
    dist.all_reduce(ones(world), dist.ReduceOp.MIN if world.rank == 1 else dist.ReduceOp.SUM)


def test_wrong_values_are_only_the_symptom(world):
    """failure | the ranks differ in the reduce op"""
    total = ones(world)
    dist.all_reduce(total, [dist.ReduceOp.SUM, dist.ReduceOp.MAX][world.rank])
    assert total.cpu().eq(2).all()


def test_agreeing(world):
    """passed"""
    dist.all_reduce(ones(world))
    dist.send(ones(world), 1) if world.rank == 0 else dist.recv(ones(world), 0)
