"""Uses of the kit on real ranks. Those named `test_fault_*` must fail, and the others pass."""

import importlib.util
import os
import random
import socket
import sys
import time
import types

import pytest
import torch
import torch.distributed as dist

from ci_lib import kit
from ci_lib.kit import timing

pytestmark = pytest.mark.ranks(3)


def living():
    return len(dist.distributed_c10d._world.pg_map)


def draws(world):
    numbers = [random.random(), torch.rand(()).item()]
    if importlib.util.find_spec("numpy"):
        numbers.append(importlib.import_module("numpy").random.rand())
    if world.device.type != "cpu":
        numbers.append(getattr(torch, world.device.type).initial_seed())
    return torch.tensor(numbers, dtype=torch.float64)


def test_groups(world):
    group = world.group([2, 0])
    assert dist.get_rank(group) == [0, -1, 1][world.rank]
    fresh = world.group([0, 2], new=True, p2p=True)
    if world.rank != 1:  # only members need ask again
        assert world.group([0, 2]) is group
        assert fresh is not group
        tensor = torch.tensor([world.rank + 1.0]).to(world.device)
        dist.all_reduce(tensor, group=group)
        assert tensor.cpu().item() == 4
    world.assert_same(torch.tensor(world.rank % 2), group=group)
    assert dist.get_world_size(world.group(range(3))) == 3


def test_warm_up_connects_every_pair_once(world, monkeypatch):
    receivers, send = [], dist.send
    monkeypatch.setattr(
        dist, "send", lambda tensor, to, group: (receivers.append(to), send(tensor, to, group))
    )
    world.group([0, 1, 2])
    assert not receivers
    world.group([0, 1, 2], p2p=True)
    world.group([0, 1, 2], p2p=True)
    assert receivers == [rank for rank in range(3) if rank != world.rank]


def test_same_tensors(world):
    for tensor in (torch.tensor(torch.nan), torch.ones(0, 3), torch.eye(3).bfloat16(), torch.tensor([True])):
        world.assert_same(tensor.to(world.device))
    square = torch.arange(4.0).reshape(2, 2)
    world.assert_same(square.t() if world.rank else square.t().contiguous())
    kit.assert_close(*kit.pair((3,), torch.float16, "cpu"))
    assert "torch.distributed.tensor" not in sys.modules or world.backend == "hccl"  # it is slow to import


@pytest.mark.ranks(1)
def test_formats(world, monkeypatch):
    reference, copy = kit.pair((2, 3, 4, 5), torch.float16, world.device, npu_format=0)
    assert copy.device == world.device
    kit.assert_close(copy, reference, rtol=0, atol=0)
    if world.backend == "hccl":
        # The stand-in has no operator for the cast, so this declines it as torch_npu may.
        monkeypatch.setattr("torch_npu.npu_format_cast", lambda tensor, _: tensor)
        with pytest.raises(RuntimeError, match="did not put the tensor in format 29"):
            kit.pair((16, 16), torch.float16, world.device, npu_format=29)


def test_seeds(world):
    run_seed = int(os.environ["CI_LIB_SEED"])
    assert kit.seed() == run_seed
    common = draws(world)
    world.assert_same(common)
    assert kit.seed(per_rank=True) == run_seed + world.rank
    assert (draws(world) != common).tolist() == [world.rank > 0] * len(common)

    kit.seed()
    with pytest.raises(KeyError), kit.keep_random_state():  # noqa: PT012
        kit.seed(run_seed + 1)
        raise KeyError
    assert torch.equal(draws(world), common)


def test_ports(world):
    world.assert_same(torch.tensor(world.ports))
    assert len({*world.ports, int(os.environ["MASTER_PORT"])}) == 9
    socket.create_server(("127.0.0.1", world.ports[world.rank])).close()


def test_ports_without_a_lease(world, monkeypatch):
    monkeypatch.delenv("CI_LIB_PORTS", raising=False)
    world.assert_same(torch.tensor(world.ports))
    assert len(set(world.ports)) == 8


@pytest.mark.ranks(4, reuse=True)
@pytest.mark.parametrize("turn", [0, 1])
def test_groups_end_with_the_test(world, turn, record_property):
    record_property(f"pid{world.rank}", os.getpid())
    assert living() == 1
    world.group([0, 1, 2 + turn])
    dist.destroy_process_group(world.group([1, 2]))
    mesh = world.mesh(dp=-1, tp=2)
    assert mesh.mesh.tolist() == [[0, 1], [2, 3]]
    assert world.mesh(dp=2, tp=2) is mesh
    assert living() >= 3


@pytest.mark.ranks(2, reuse=True)
@pytest.mark.requires(backend="gloo", torch=">=2.5")
@pytest.mark.parametrize("turn", [0, 1])
def test_dtensor_forgets_the_last_mesh(world, turn):
    from torch.distributed.tensor import Shard, distribute_tensor

    whole = torch.arange(4.0).reshape(2, 2)
    split = distribute_tensor(whole, world.mesh(dp=1, tp=2), [Shard(0), Shard(1)])
    (split + split).redistribute(placements=[Shard(1), Shard(0)]).to_local().sum()
    kit.assert_close((split + split).full_tensor(), 2 * whole)


def test_fault_different_groups(world):
    world.group([1, 2] if world.rank == 2 else [0, 1])
    dist.barrier()


def test_fault_an_old_group_and_a_new_one(world):
    world.group([0, 1, 2])
    world.group([0, 1] if world.rank == 1 else [0, 1, 2])
    dist.barrier()


def test_fault_only_members_ask(world):
    if world.rank < 2:
        world.group([0, 1])


@pytest.mark.ranks(2)
def test_fault_different_meshes(world):
    world.mesh(dp=1 + world.rank, tp=-1)


def test_fault_one_bit_on_one_rank(world):
    tensor = torch.ones(300, 70)
    if world.rank == 0:
        tensor[211, 13] = torch.nextafter(torch.tensor(1.0), torch.tensor(2.0))
    world.assert_same(tensor.to(world.device))


def test_fault_shape_on_one_rank(world):
    world.assert_same(torch.ones((3, 2) if world.rank == 2 else (2, 3)))


def test_fault_within_a_group(world):
    world.assert_same(torch.tensor([world.rank]), group=world.group([1, 2]))


def test_fault_wrong_value_on_one_rank(world):
    expected = torch.ones(2, 3)
    actual = expected.clone()
    actual[1, 2] += 0.5 * (world.rank == 1)
    kit.assert_close(actual.to(world.device), expected)


@pytest.mark.ranks(1)
def test_fault_missing_operator(world):
    with kit.assert_operators(ran=["aten::mm"]):
        torch.ones(2).to(world.device)


@pytest.fixture
def spend(monkeypatch):
    """Return a function that moves the stopwatch's clock on. Nothing else does."""
    spent = []
    monkeypatch.setattr(timing, "clock", types.SimpleNamespace(monotonic=lambda: sum(spent)))
    return spent.append


def test_fault_slow_on_one_rank(world, stopwatch):
    stopwatch("step", lambda: time.sleep(0.05 if world.rank == 2 else 0), warmup=0, rounds=3)


@pytest.mark.ranks(1)
def test_warm_up_and_stray_rounds_do_not_count(stopwatch, spend):
    rounds = iter([8, 8, 8, 1 / 32, 8, 1 / 32, 1 / 32, 1 / 32])
    assert stopwatch("step", lambda: spend(next(rounds)), warmup=3, rounds=5) == 1 / 32
    assert next(rounds, None) is None


def test_without_a_baseline(stopwatch):
    with pytest.raises(AssertionError, match="No baseline for step in cell"):
        stopwatch("step", lambda: None)
    with pytest.raises(ValueError, match="a name of its own"):
        stopwatch("step", lambda: None)
