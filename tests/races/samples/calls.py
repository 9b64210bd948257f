"""Buffers of pending calls. Each gives the same verdict on emulated chips, and over gloo with --check-races."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

pytestmark = pytest.mark.ranks(2)


def ones(world, *shape):
    return torch.ones(*shape, device=world.device)


def test_reads_a_gather(world, fixed):
    """race: sum ({then}) reads memory that all_gather ({first}) may still be writing"""
    parts = [ones(world, 8), ones(world, 8)]
    work = dist.all_gather(parts, ones(world, 8), async_op=True)  # first
    if fixed:
        work.wait()
    parts[1].sum()  # then
    work.wait()


def test_frees_a_gathers_input(world, fixed):
    """race: resize_ ({then}) frees memory that all_gather ({first}) may still be reading"""
    whole, shard = ones(world, 16), ones(world, 8)
    work = dist.all_gather_into_tensor(whole, shard, async_op=True)  # first
    dist.all_reduce(ones(world, 1), async_op=True)
    if fixed:
        work.wait()
    shard.untyped_storage().resize_(0)  # then
    work.wait()
    dist.barrier()


def test_refills_a_send(world, fixed):
    """rank 0: race: mul_ ({then}) writes memory that send ({first}) may still be reading"""
    message = ones(world, 8)
    if world.rank == 1:
        dist.recv(message, 0)
        return
    work = dist.isend(message, 1)  # first
    message.sum()
    if fixed:
        work.wait()
    message.mul_(2)  # then
    if not fixed:
        work.wait()


def test_replaces_a_sends_data(world, fixed):
    """rank 0: race: replacing a tensor's data ({then}) frees memory that send ({first}) may still be reading"""
    activation = ones(world, 8)
    if world.rank == 1:
        dist.recv(activation, 0)
        return
    work = dist.isend(activation, 1)  # first
    if fixed:
        work.wait()
    activation.data = ones(world, 1)  # then
    if not fixed:
        work.wait()


def test_catches_every_error(world, fixed):
    """({then}) reads memory that all_reduce ({first}) may still be writing"""
    total = ones(world, 4)
    work = dist.all_reduce(total, async_op=True)  # first
    with contextlib.suppress(BaseException):
        if fixed:
            work.wait()
        total.tolist()  # then
    work.wait()


def test_never_waits(world, fixed):
    """({then}) reads memory that all_reduce ({first}) may still be writing"""
    total = ones(world, 1)
    dist.all_reduce(total, op=dist.ReduceOp.AVG, async_op=not fixed)  # first
    total.item()  # then
    dist.barrier()


def test_two_groups(world, fixed):
    """race: all_reduce ({then}) | all_reduce ({first}) may still be writing"""
    total, other = ones(world, 4), dist.new_group([0, 1])
    work = dist.all_reduce(total, async_op=True)  # first
    dist.all_reduce(total, group=None if fixed else other)  # then
    work.wait()


def test_strided_views(world, fixed):
    """race: add_ ({then}) writes memory that all_reduce ({first})"""
    table = ones(world, 4, 300, 2)
    work = dist.all_reduce(table[1], async_op=True)  # first
    (table[::2, :, 1] if fixed else table[1::2, 299, 1]).add_(1)  # then
    work.wait()


def test_indices(world, fixed):
    """({then}) reads memory that all_reduce ({first})"""
    table, rows = ones(world, 4, 2), torch.tensor([2, 3], device=world.device)
    work = dist.all_reduce(table[:2] if fixed else table, async_op=True)  # first
    torch.nn.functional.embedding(rows, table)  # then
    work.wait()


def test_reduces_in_a_hook(world, fixed):
    """race: mul ({then}) reads memory that all_reduce ({first})"""
    weight, works = ones(world, 4).requires_grad_(), []

    def reduce(parameter):
        works.append(dist.all_reduce(parameter.grad, async_op=True))  # first

    weight.register_post_accumulate_grad_hook(reduce)
    (weight * 2).sum().backward()
    if fixed:
        works[0].wait()
    weight.grad * 0.1  # then
    works[0].wait()


def test_future(world, fixed):
    """race: neg ({then}) reads memory that all_reduce ({first})"""
    total = ones(world, 4)
    future = dist.all_reduce(total, async_op=True).get_future()  # first
    if fixed:
        future.wait()
    total.neg()  # then
    future.wait()


def test_functional(world, fixed):
    """race: zero_ ({then}) writes memory that all_gather ({first}) may still be reading"""
    shard = ones(world, 4)
    whole = functional.all_gather_tensor(shard, 0, dist.group.WORLD)  # first
    if fixed:
        whole.sum()
    shard.zero_()  # then
    whole.sum()


def test_waits_for_the_last_call_only(world):
    first, last = ones(world, 4), ones(world, 4)
    dist.all_reduce(first, async_op=True)
    dist.all_reduce(last, async_op=True).wait()
    first + last


def test_polls(world):
    total = ones(world, 4)
    work = dist.all_reduce(total, async_op=True)
    while not work.is_completed():
        pass
    assert total.tolist() == [2] * 4


def test_looks_only_at_shapes(world):
    total = ones(world, 4, 4)
    work = dist.all_reduce(total, async_op=True)
    torch.zeros_like(total.t()[1:].detach()).add_(total.new_ones(1))
    with torch.inference_mode():
        total.reshape(-1).contiguous().view_as(total).type_as(total)
    work.wait()


def test_reads_what_it_gives(world):
    weights = ones(world, 4)
    work = dist.broadcast(weights, 0, async_op=True)
    if world.rank == 0:
        weights.sum()
    work.wait()


def test_swaps_a_tensor_afterwards(world):
    loaded, weights = ones(world, 4), ones(world, 4)
    dist.broadcast(loaded, 0, async_op=True).wait()
    while loaded._use_count() > 1:  # gloo's thread lets go of it a moment later
        time.sleep(0.01)
    torch.utils.swap_tensors(loaded, weights)


def test_drops_its_buffers(world):
    for _ in range(20):
        dist.all_reduce(ones(world, 256), async_op=True)
        assert ones(world, 256).sum() == 256
    dist.barrier()
