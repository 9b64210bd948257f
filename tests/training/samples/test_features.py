"""Ways to train that the hooks must survive and understand. A docstring is "passed", or the start of the headline."""

import functools

import pytest
import torch
import torch.distributed as dist
from layouts import split_by_hand
from model import Model, adam, average, batches, cross_entropy, train
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

from ci_lib import kit

pytestmark = [pytest.mark.ranks(2), pytest.mark.trains_like(ranks=1)]


def share(world):
    return batches(world.rank, world.size, steps=3)


@pytest.mark.filterwarnings("error:.*global hooks")
def test_compiled(world):
    """passed"""
    model = torch.compile(Model(), backend="aot_eager", fullgraph=True)
    train(model, share(world), autocast=True, before_step=lambda: average(model.parameters()))


def test_a_compiled_step_with_a_bug(world):
    """step 1: the gradient of"""
    model = nn.Embedding(30, 30)
    dist.broadcast(model.weight.data, 0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(model, share(world), optimizer)


def test_selective_checkpointing(world):
    """passed"""
    model = Model()
    saved = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    for block, options in zip(
        model.blocks, ({"use_reentrant": False, "context_fn": saved}, {"use_reentrant": True})
    ):
        block.forward = functools.partial(checkpoint.checkpoint, block.forward, **options)
    train(model, share(world), before_step=lambda: average(model.parameters()))


def test_a_fused_optimizer_skips_an_overflow(world):
    """passed"""
    model = DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", 64.0 * world.size)
    for step, (words, targets) in enumerate(share(world)):
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(words), targets) * (torch.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


def test_an_optimizer_that_reduces_by_itself(world):
    """passed"""

    class Averaging(torch.optim.Optimizer):
        def step(self):
            average(self.param_groups[0]["params"])
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.1 * parameter.grad

    model = Model()
    train(model, share(world), Averaging(model.parameters(), {}))


def test_an_optimizer_for_each_parameter_in_a_wrapper_of_the_users(world):
    """passed"""
    model = Model()
    holder = nn.Sequential(model) if world.size > 1 else model
    optimizers = [adam([parameter]) for parameter in holder.parameters()]
    for words, targets in share(world):
        holder.zero_grad()
        cross_entropy(holder(words), targets).backward()
        average(holder.parameters())
        for optimizer in optimizers:
            optimizer.step()


def test_tensors_with_no_module(world):
    """passed"""
    torch.manual_seed(0)
    weights = [torch.randn(30, 16, requires_grad=True), torch.randn(16, 30, requires_grad=True)]
    train(
        lambda words: weights[0][words] @ weights[1],
        share(world),
        adam(weights),
        True,
        lambda: average(weights),
    )


def test_a_sparse_gradient_and_a_convolution(world):
    """passed"""
    torch.manual_seed(0)
    layers = nn.Embedding(30, 6, sparse=True), nn.Unflatten(2, (2, 3)), nn.Conv2d(16, 16, 3, padding=1)
    model = DistributedDataParallel(
        nn.Sequential(*layers, nn.ReLU(inplace=True), nn.Flatten(2), nn.Linear(6, 30))
    )
    train(model, share(world), torch.optim.SGD(model.parameters(), 0.1))


def test_sequence_parallel(world):
    """passed"""
    model = Model()
    rows, whole = Shard(1), Replicate()
    plan = {
        "embed": RowwiseParallel(input_layouts=whole, output_layouts=rows),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=rows, output_layouts=whole),
    }
    layers = nn.Sequential()
    for name, layer in zip(plan, (model.embed, model.blocks[0].norm, model.head)):
        layers.add_module(name, layer)
    del model
    train(parallelize_module(layers, world.mesh(tp=-1), plan), batches(steps=3))


def test_torchs_pipelining(world):
    """passed"""
    model = Model()
    model.forward = lambda x: model.head(model.blocks(model.embed(x)))
    if world.size > 1:
        for name in ("embed", "head")[1 - world.rank :][:1]:
            setattr(model, name, nn.Identity())
        model.blocks[1 - world.rank] = nn.Identity()
    schedule = ScheduleGPipe(PipelineStage(model, world.rank, world.size, world.device), 2, cross_entropy)
    optimizer = adam(model.parameters())
    for words, targets in batches(steps=3):
        optimizer.zero_grad()
        schedule.step(*([] if world.rank else [words]), target=targets)
        optimizer.step()


@pytest.mark.ranks(4)
def test_one_replica_of_a_hybrid_shard(world):
    """step 2: the gradient of head.weight on rank 2 differs"""
    model = fully_shard(Model(), mesh=world.mesh(replicas=-1, shards=min(2, world.size)))
    steps = iter(range(1, 4))

    def spoil():
        if next(steps) == 2 and world.rank == 2:
            model.head.weight.grad.to_local()[0] *= 1.01

    train(model, share(world), before_step=spoil)


def test_fused_blocks(world):
    """passed"""
    torch.manual_seed(0)
    weight, scale = torch.randn(5, 3, 6), torch.randn(5, 3, 6)
    own = nn.Parameter(weight.chunk(world.size, 2)[world.rank].flatten(1).clone())
    kit.mark_parameter(own, split=1, blocks=3, name="qkv")
    (own * scale.chunk(world.size, 2)[world.rank].flatten(1)).sum().backward()
    adam([own]).step()


def test_a_split_that_is_not_marked(world):
    """cannot compare with the run on 1 rank: blocks.0.up.weight has the shape (16, 16), and (32, 16)
    kit.mark_parameter
    """
    train(split_by_hand(Model(), dist.group.WORLD, is_marked=False), batches(steps=1))


def test_other_names(world):
    """cannot compare with the run on 1 rank: its tensors cannot be matched. Only the reference has 1.weight"""
    layers = [nn.Embedding(30, 30), *[nn.Identity()] * (world.size - 1), nn.Linear(30, 30)]
    train(nn.Sequential(*layers), batches(steps=1))
