"""What differs when a device queues the calls. These run on HCCL over the stand-in."""

import select
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from ci_lib.model.timers import SETTLE_SECONDS

pytestmark = pytest.mark.ranks(2)
LONG = 2 * SETTLE_SECONDS  # more than an alarm takes


def ones(world, count=4):
    return torch.ones(count).to(world.device)


def connected_groups(world):
    """A device connects on first use."""
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.all_reduce(ones(world), group=group)
    return groups


def test_autograds_thread_overtakes_nothing(world):
    """passed"""
    first, second, third = (ones(world, count) for count in (1, 2, 3))

    class Reduce(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            return first

        @staticmethod
        def backward(context, gradient):
            dist.all_reduce(third, async_op=True)

    loss, gradient = Reduce.apply(ones(world, 1).requires_grad_()), ones(world, 1)
    dist.barrier()
    time.sleep(1.2 * world.rank)
    dist.all_reduce(first.detach())
    dist.broadcast(second, 0)
    loss.backward(gradient)


def test_two_streams_in_opposite_order(world):
    """passed"""
    groups, peer, value = connected_groups(world), 1 - world.rank, ones(world)
    calls = [(dist.send, groups[world.rank]), (dist.recv, groups[peer])]
    for call, group in calls[:: 1 - 2 * world.rank]:
        call(value, peer, group)
    for call, group in calls:
        with torch.npu.stream(torch.npu.Stream()):
            call(value, peer, group)
    select.poll().poll(LONG * 1000)  # to ci-lib, this looks like a wait for the device


def test_a_gloo_call_goes_past_the_device(world):
    """passed"""
    host, value = dist.new_group(backend="gloo"), ones(world)
    dist.all_reduce(value)
    if world.rank == 0:
        dist.all_reduce(value)
        time.sleep(LONG)
    dist.barrier(host)
    if world.rank == 1:
        dist.all_reduce(value)


def test_a_batch_may_send_first(world):
    """passed"""
    peer = 1 - world.rank
    calls = [dist.P2POp(call, ones(world), peer) for call in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()


def test_a_group_that_one_rank_makes_and_nobody_uses(world):
    """passed"""
    if world.rank == 0:
        dist.new_group()


def test_both_send_first(world):
    """failure | deadlock: rank 0 waits in send (on_device.py: | rank 1 waits in send | stopped by ci-lib"""
    given, taken = ones(world), ones(world)
    for work in [dist.isend(given, 1 - world.rank), dist.irecv(taken, 1 - world.rank)]:
        work.wait()
    taken.cpu()


def test_a_batch_meets_a_plain_call(world):
    """failure | deadlock: rank 0 waits in a batched send | rank 1 waits in recv | stopped by ci-lib"""
    value = ones(world)
    dist.barrier()
    if world.rank == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, value, 1)])[0].wait()
    else:
        dist.recv(value, 0)
    value.cpu()


def test_sizes_in_a_batch(world):
    """failure | the ranks differ in the element count of a batched"""
    call = dist.irecv if world.rank else dist.isend
    dist.batch_isend_irecv([dist.P2POp(call, ones(world, 4 + world.rank), 1 - world.rank)])[0].wait()


@pytest.mark.parametrize("is_functional", [False, True])
def test_asynchronous_calls_in_a_cycle(world, is_functional):
    """failure | deadlock: rank 0 waits in all_reduce on group 1 | stopped by ci-lib"""
    group, value = connected_groups(world)[world.rank], ones(world)
    if is_functional:
        value = functional.all_reduce(value, "sum", group).wait()
    else:
        dist.all_reduce(value, group=group, async_op=True).wait()
    value.cpu()


def test_each_tensor_of_a_coalesced_call(world):
    """failure | the ranks differ in the element count | rank 0 has 2; rank 1 has 4"""
    dist.group.WORLD.allreduce_coalesced(
        [ones(world, count) for count in [(2, 6), (4, 4)][world.rank]]
    ).wait()


def test_torch_npus_own_gather(world):
    """failure | the sizes in gather | rank 1 sends 5 elements to rank 0, which expects 4"""
    given, taken = ones(world, 4 + world.rank), None if world.rank else [ones(world), ones(world)]
    dist.barrier()
    torch.npu.use_compatible_impl(True)  # its other way needs operators that the stand-in lacks
    dist.gather(given, taken)
