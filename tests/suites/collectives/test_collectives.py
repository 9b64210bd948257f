"""Every collective, with its values checked on every rank.

Tensors are made on the CPU, moved, communicated and moved back, so that nothing but the
communication depends on the device. Each rank can work out what every other rank holds.
"""

import math
import time

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64]
SHAPES = [(1,), (7,), (3, 5), (64, 257)]


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


def held_by(rank, shape, dtype, part=0):
    """Small whole numbers, which every dtype sums exactly, and which differ by rank, part and place."""
    places = torch.arange(math.prod(shape)).reshape(shape)
    return ((places * 7 + rank * 3 + part * 5) % 13 + 1).to(dtype)


def empty(shape, dtype, world):
    return torch.full(shape, -1, dtype=dtype).to(world.device)


def assert_holds(tensor, expected):
    torch.testing.assert_close(tensor.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", ["sum", "max", "min"])
def test_all_reduce(world, dtype, op):
    combine = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}[op]
    for shape in SHAPES:
        tensor = held_by(world.rank, shape, dtype).to(world.device)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()))
        everyone = torch.stack([held_by(rank, shape, dtype) for rank in range(world.size)])
        assert_holds(tensor, combine(everyone, 0).to(dtype))


def test_broadcast(world, dtype):
    for shape in SHAPES:
        for source in range(world.size):
            tensor = held_by(world.rank, shape, dtype).to(world.device)
            dist.broadcast(tensor, source)
            assert_holds(tensor, held_by(source, shape, dtype))


def test_all_gather(world, dtype):
    for shape in SHAPES:
        gathered = [empty(shape, dtype, world) for _ in range(world.size)]
        dist.all_gather(gathered, held_by(world.rank, shape, dtype).to(world.device))
        for rank, tensor in enumerate(gathered):
            assert_holds(tensor, held_by(rank, shape, dtype))


def test_reduce_scatter(world, dtype):
    for shape in SHAPES:
        parts = torch.cat([held_by(world.rank, shape, dtype, part) for part in range(world.size)])
        mine = empty(shape, dtype, world)
        dist.reduce_scatter_tensor(mine, parts.to(world.device))
        assert_holds(mine, sum(held_by(rank, shape, dtype, world.rank) for rank in range(world.size)))


def test_all_to_all(world, dtype):
    for shape in SHAPES:
        sent = torch.cat([held_by(world.rank, shape, dtype, part) for part in range(world.size)])
        received = empty(sent.shape, dtype, world)
        dist.all_to_all_single(received, sent.to(world.device))
        assert_holds(
            received, torch.cat([held_by(rank, shape, dtype, world.rank) for rank in range(world.size)])
        )


def test_send_and_receive(world, dtype):
    if world.size < 2:
        pytest.skip("a rank cannot send to itself")
    for shape in SHAPES:
        for sender in range(world.size):
            receiver = (sender + 1) % world.size
            if world.rank == sender:
                dist.send(held_by(sender, shape, dtype).to(world.device), receiver)
            elif world.rank == receiver:
                tensor = empty(shape, dtype, world)
                dist.recv(tensor, sender)
                assert_holds(tensor, held_by(sender, shape, dtype))


def test_barrier_holds_everyone_until_the_last_arrives(world):
    dist.barrier()
    for last in range(world.size):
        if world.rank == last:
            time.sleep(0.1)  # not a wait for anything: without the barrier, the others would run ahead
        (world.workdir / f"arrived-{last}-{world.rank}").touch()
        dist.barrier()
        assert len(list(world.workdir.glob(f"arrived-{last}-*"))) == world.size
    dist.barrier()
    for mark in world.workdir.glob(f"arrived-*-{world.rank}"):
        mark.unlink()


def test_subgroup_leaves_the_other_ranks_out(world):
    members = list(range(0, world.size, 2))
    group = world.group(members)
    tensor = held_by(world.rank, (7,), torch.float32).to(world.device)
    if world.rank in members:
        dist.all_reduce(tensor, group=group)
    sources = members if world.rank in members else [world.rank]
    assert_holds(tensor, sum(held_by(rank, (7,), torch.float32) for rank in sources))
