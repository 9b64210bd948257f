"""Data-, tensor- and pipeline-parallel groups, each checked by the work that it is for.

Arithmetic stays on the CPU, so that only the communication depends on the device.
"""

import itertools

import pytest
import torch
import torch.distributed as dist

from ci_lib import kit

pytestmark = pytest.mark.ranks(1, 2, 4, 8)

LAYOUTS = {1: (1, 1, 1), 2: (1, 1, 2), 4: (1, 2, 2), 8: (2, 2, 2)}  # data, pipeline, tensor
WIDTH = 8


@pytest.fixture
def groups(world):
    """This rank's group along each dimension."""
    mesh = world.mesh(**dict(zip(("dp", "pp", "tp"), LAYOUTS[world.size])))
    if not hasattr(mesh, "get_group"):  # torch 2.1
        return dict(zip(mesh.mesh_dim_names, mesh.get_dim_groups()))
    return {name: mesh.get_group(name) for name in mesh.mesh_dim_names}


def summed(tensor, group, world):
    tensor = tensor.to(world.device, copy=True)
    dist.all_reduce(tensor, group=group)
    return tensor.cpu()


def test_each_group_joins_the_ranks_that_differ_in_one_coordinate(world, groups):
    places = list(itertools.product(*map(range, LAYOUTS[world.size])))
    mine = places[world.rank]
    for axis, group in enumerate(groups.values()):
        line = [
            rank
            for rank, place in enumerate(places)
            if all(place[other] == mine[other] for other in range(3) if other != axis)
        ]
        assert dist.get_process_group_ranks(group) == line
        assert dist.get_rank(group) == mine[axis]
        bit = torch.tensor([1 << world.rank], dtype=torch.int32)
        assert summed(bit, group, world).item() == sum(1 << rank for rank in line)


def test_a_split_model_computes_what_a_whole_one_does(world, groups):
    """The batch is split over data ranks, the layers over stages, and each layer's rows over tensor ranks."""
    replicas, stages, shards = LAYOUTS[world.size]
    replica, stage, shard = (dist.get_rank(group) for group in groups.values())
    pipeline = dist.get_process_group_ranks(groups["pp"])
    kit.seed()
    batch, layers = torch.randn(4, WIDTH), torch.randn(stages, WIDTH, WIDTH)

    inputs = batch.chunk(replicas)[replica]
    if stage > 0:
        received = torch.zeros_like(inputs).to(world.device)
        dist.recv(received, pipeline[stage - 1], group=groups["pp"])
        inputs = received.cpu()
    partial = inputs.chunk(shards, 1)[shard] @ layers[stage].chunk(shards)[shard]
    outputs = summed(partial, groups["tp"], world).tanh()
    if stage < stages - 1:
        dist.send(outputs.to(world.device), pipeline[stage + 1], group=groups["pp"])
    total = summed(outputs.sum(0), groups["dp"], world)

    for layer in layers[: stage + 1]:
        batch = (batch @ layer).tanh()
    kit.assert_close(total, batch.sum(0))
    world.assert_same(total, group=groups["tp"])
    world.assert_same(total, group=groups["dp"])


def test_neighbours_pass_a_value_down_warmed_groups(world):
    links = [world.group([rank, rank + 1], p2p=True) for rank in range(world.size - 1)]
    value = torch.tensor([100.0 if world.rank == 0 else -1.0]).to(world.device)
    if world.rank > 0:
        dist.recv(value, world.rank - 1, group=links[world.rank - 1])
    if world.rank < world.size - 1:
        dist.send((value.cpu() + 1).to(world.device), world.rank + 1, group=links[world.rank])
    assert value.cpu().item() == 100 + world.rank
