"""Legal programs whose waits are made by torch itself, many of them in C++."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

pytestmark = pytest.mark.ranks(2)


def model(world):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))).to(world.device)


def train(network, world, accumulate=1):
    """No step waits for the device, so only the framework's own waits give the order."""
    optimizer = torch.optim.SGD(network.parameters(), 0.1, foreach=False)
    for _ in range(3):
        for _ in range(accumulate):
            loss = network(torch.ones(4, 16, device=world.device)).square().mean()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss.isfinite()


@pytest.mark.parametrize("hook", [None, "allreduce_hook", "fp16_compress_hook"])
def test_ddp(world, hook):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    network = nn.parallel.DistributedDataParallel(
        model(world), bucket_cap_mb=0.001, gradient_as_bucket_view=bool(hook), find_unused_parameters=not hook
    )
    if hook:
        network.register_comm_hook(None, getattr(default_hooks, hook))
    train(network, world)


def test_fsdp1(world):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    if world.device.type == "cpu":
        pytest.skip("it needs a device")
    shard = functools.partial(FullyShardedDataParallel, auto_wrap_policy=ModuleWrapPolicy([nn.Linear]))
    train(shard(model(world), forward_prefetch=True), world, accumulate=2)
    train(shard(model(world), mixed_precision=MixedPrecision(torch.bfloat16), use_orig_params=True), world)


@pytest.mark.parametrize("offload", [False, True])
def test_fsdp2(world, offload):
    from torch.distributed import fsdp

    if offload and world.device.type == "cpu":
        pytest.skip("it needs a device")
    network, mesh = model(world), world.mesh(dp=2)
    for module in (*network, network):
        fsdp.fully_shard(
            module, mesh=mesh, offload_policy=fsdp.CPUOffloadPolicy() if offload else fsdp.OffloadPolicy()
        )
    train(network, world, accumulate=2)


def test_tensor_parallel(world):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": ColwiseParallel(), "3": RowwiseParallel()}
    train(parallelize_module(model(world), world.mesh(tp=2), plan), world)


@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipeline(world, schedule):
    from torch.distributed import pipelining

    stage = pipelining.PipelineStage(model(world), world.rank, 2, world.device)
    steps, batch = (
        getattr(pipelining, schedule)(stage, 4, nn.functional.mse_loss),
        torch.ones(8, 16, device=world.device),
    )
    optimizer = torch.optim.SGD(stage.submod.parameters(), 0.1, foreach=False)
    for _ in range(3):
        steps.step(batch) if world.rank == 0 else steps.step(target=batch)
        optimizer.step()
    dist.barrier()
