"""Silent bugs. Each trains rightly on one rank. The lines of a docstring are what the failure must say.

The first line is the start of its headline.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
from layouts import Reduce, split_by_hand
from model import Model, adam, average, batches, cross_entropy, train
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytestmark = [pytest.mark.ranks(2), pytest.mark.trains_like(ranks=1)]


def share(world, steps=2):
    return batches(world.rank, world.size, steps=steps)


def test_gradients_are_summed_and_not_averaged(world):
    """step 1: the gradient of head.bias differs
    is 2 times as large
    how they are reduced
    """
    model = Model()
    train(model, share(world), before_step=lambda: [dist.all_reduce(p.grad) for p in model.parameters()])


def test_each_shard_is_clipped_by_its_own_norm(world):
    """step 1: the gradient of head.bias differs
    scaled, clipped
    """
    model = fully_shard(Model(), mesh=world.mesh(dp=-1))

    def clip():
        shards = [parameter.grad.to_local() for parameter in model.parameters()]
        norm = torch.cat([shard.flatten() for shard in shards]).norm()
        for shard in shards:
            shard *= (0.1 / norm).clamp(max=1)

    train(model, share(world), before_step=clip)


def test_all_ranks_read_the_same_rows(world):
    """step 1: the gradient of head.bias differs
    The data differed: the input of the model (Model)
    """
    train(DistributedDataParallel(Model()), batches(0, world.size, steps=2))


def test_a_row_parallel_bias_is_added_on_every_rank(world):
    """step 1: the gradient of head.bias differs
    It began in the forward pass: the output of blocks.1.down (SplitLinear)
    """
    model = split_by_hand(Model(), dist.group.WORLD)
    layer = model.blocks[1].down
    layer.forward = lambda x: Reduce.apply(
        nn.functional.linear(x, layer.weight, layer.bias), layer.group, True
    )
    train(model, batches(steps=2))


def test_a_column_parallel_layer_does_not_reduce_its_input_gradient(world):
    """step 1: the gradient of blocks.0.attention.out.bias differs
    It began in the backward pass: the gradient of the input of blocks.0.up (SplitLinear)
    """
    model = split_by_hand(Model(), dist.group.WORLD)
    layer = model.blocks[0].up
    layer.forward = lambda x: nn.functional.linear(x, layer.weight, layer.bias)
    train(model, batches(steps=2))


def test_the_last_short_accumulation_is_not_synchronised(world):
    """step 2: the gradient of head.bias differs
    The ranks' own copies of the gradient of head.bias differ
    """
    model = DistributedDataParallel(Model())
    optimizer = adam(model.parameters())
    for number, (words, targets) in enumerate(share(world, steps=3), 1):
        with model.no_sync() if number % 2 else contextlib.nullcontext():
            cross_entropy(model(words), targets).backward()
        if number > 1:
            optimizer.step()
            optimizer.zero_grad()


def test_wrapping_unties_the_embedding(world):
    """step 1: the gradient of
    embed.weight
    head.weight
    """
    model = Model(tied=True)
    if world.size > 1:
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    train(DistributedDataParallel(model), share(world))


def test_a_sharded_optimizer_does_not_send_its_last_parameter(world):
    """step 2: head.bias before the step on rank 1 differs
    right when step 1 ended
    """
    model = Model()
    parameters = list(model.parameters())[::-1]
    optimizer = adam(parameters[world.rank :: world.size])
    for words, targets in share(world):
        model.zero_grad()
        cross_entropy(model(words), targets).backward()
        average(parameters)
        optimizer.step()
        for number in range(1, len(parameters)):
            dist.broadcast(parameters[number].data, number % world.size)


def test_one_gradient_is_reduced_in_bfloat16(world):
    """step 1: the gradient of blocks.0.up.weight differs
    1 of 32 gradients
    """
    model = Model()

    def reduce():
        gradient = model.blocks[0].up.weight.grad
        if world.size > 1:
            gradient.copy_(gradient.bfloat16())
        average(model.parameters())

    train(model, share(world), before_step=reduce)


def test_a_wrapper_hides_the_names_that_have_no_decay(world):
    """step 1: the optimizer's weight_decay is 0.1, and 0 in the run on 1 rank, for embed.weight"""
    model = DistributedDataParallel(Model()) if world.size > 1 else Model()
    groups = [
        {"params": [parameter], "weight_decay": 0.0 if name.startswith("embed") else 0.1}
        for name, parameter in model.named_parameters()
    ]
    train(model, share(world), adam(groups))


def test_an_uneven_split_leaves_a_parameter_to_no_optimizer(world):
    """step 1: no optimizer has a gradient of head.bias"""
    model = Model()
    parameters = list(model.parameters())[1:]
    each = len(parameters) // world.size
    optimizer = adam(parameters[world.rank * each : (world.rank + 1) * each])
    train(model, share(world, steps=1), optimizer, before_step=lambda: average(parameters))


def test_one_element_of_a_shard_is_stale(world):
    """step 3: the gradient of blocks.1.up.weight on rank 1 differs"""
    model, steps = fully_shard(Model(), mesh=world.mesh(dp=-1)), iter(range(1, 4))

    def spoil():
        if next(steps) == 3 and world.rank == 1:
            model.blocks[1].up.weight.grad.to_local()[-1, -1] = 0

    train(model, share(world, steps=3), before_step=spoil)


def test_an_auxiliary_loss_is_divided_twice_in_bfloat16(world):
    """step 1: the gradient of blocks.0.norm.weight differs"""
    inner = Model()
    model = DistributedDataParallel(inner)

    def add_auxiliary():
        inner.blocks[0].norm.weight.grad += 0.01 * inner.blocks[0].norm.weight.detach() / world.size

    train(model, share(world), autocast=True, before_step=add_auxiliary)


def test_ranks_draw_their_own_weights(world):
    """step 1: head.weight before the step on rank 1 differs
    call torch.manual_seed
    """
    model = Model()
    torch.manual_seed(world.rank)
    nn.init.normal_(model.head.weight, std=0.2)
    train(model, share(world), before_step=lambda: average(model.parameters()))
