"""Programs that are legal on a chip, and programs that a chip refuses or hangs in."""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)


def full(value, count=4, dtype=torch.float32):
    return torch.full((count,), value, dtype=dtype).npu()


def connected_groups():
    """A chip connects on first use, and the host waits for that."""
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.all_reduce(full(1), group=group)
    return groups


def test_operators_behind_a_pending_call_do_not_hold_the_host(world):
    host, weight, total = dist.new_group(backend="gloo"), full(2).requires_grad_(), full(world.rank + 1)
    dist.barrier()
    if world.rank == 1:
        dist.barrier(host)
    dist.all_reduce(total, dist.ReduceOp.AVG)
    torch.npu.manual_seed(5)
    noise, index = torch.rand(4, device="npu"), torch.arange(2, device="npu")
    loss = (total * weight)[index].sum()
    loss.backward()
    torch.add(total, weight.grad, out=(out := torch.empty(0, device="npu")))
    if world.rank == 0:
        dist.barrier(host)
    assert (loss.item(), out.tolist()) == (6, [3, 3, 1.5, 1.5])
    torch.npu.manual_seed(5)
    assert noise.equal(torch.rand(4, device="npu"))


def test_a_send_waits_for_its_receive_and_the_host_does_not(world):
    message, total = full(world.rank), full(1)
    (dist.recv if world.rank else dist.send)(message, 1 - world.rank)
    if world.rank == 0:
        work = dist.isend(full(7), 1, tag=1)
    dist.all_reduce(total)
    assert total.tolist() == [2] * 4
    assert world.rank == 1 or not work.is_completed()
    dist.all_reduce(total)  # only after this can the receive come
    if world.rank == 1:
        work = dist.irecv(message, 0, tag=2)  # chips have no tags
    work.wait()
    assert message.tolist() == [7 * world.rank] * 4


def test_the_end_of_a_group_waits_for_its_collectives(world):
    backend, total = dist.group.WORLD._get_backend(world.device), full(1)
    backend._group_start()
    work = dist.all_reduce(total, async_op=True)
    backend._group_end()
    assert work.is_completed()
    assert total.tolist() == [2] * 4


def test_the_work_of_a_message_inside_a_group_covers_it(world):
    backend, message = dist.group.WORLD._get_backend(world.device), full(world.rank + 1)
    backend._group_start()
    work = (dist.irecv if world.rank else dist.isend)(message, 1 - world.rank)
    backend._group_end()
    work.wait()
    assert message.tolist() == [1] * 4


def test_what_the_chip_refuses(world):
    with pytest.raises(RuntimeError, match="HcclAllReduce does not support a product of int16 or bfloat16"):
        dist.all_reduce(full(1, dtype=torch.bfloat16), dist.ReduceOp.PRODUCT)
    with pytest.raises(RuntimeError, match="HcclBroadcast does not support this data type"):
        dist.broadcast(full(1, dtype=torch.uint8).view(torch.float8_e4m3fn), 0)
    with pytest.raises(RuntimeError, match="HcclReduceScatterV does not support a product"):
        dist.reduce_scatter(full(1, world.rank + 1), [full(1, 1), full(1, 2)], dist.ReduceOp.PRODUCT)


def test_a_communicator_has_the_same_name_on_each_rank(world):
    groups, names = (dist.group.WORLD, dist.new_group()), [None, None]
    own = [group._get_backend(world.device).get_hccl_comm_name(world.rank) for group in groups]
    dist.all_gather_object(names, own)
    assert names == [own, own]
    assert len({"", *own}) == 3


def test_two_ranks_on_one_chip(world):
    """failure | both use chip"""
    dist.all_reduce(torch.ones(1).to("npu:0"), group=dist.new_group())


def test_two_groups_in_opposite_order_beside_another_stream(world):
    """failure | deadlock: rank 0 waits in all_reduce on group 1 (test_hccl.py: | on group 2 (test_hccl.py:"""
    groups, value = connected_groups(), full(1)
    with torch.npu.stream(torch.npu.Stream()):
        dist.all_reduce(full(1))
    dist.all_reduce(value, group=groups[world.rank])
    (value * 2).sum().item()


@pytest.mark.ranks(3)
def test_a_ring_whose_ranks_all_connect_to_the_next(world):
    """failure | deadlock: rank 0 waits in send (test_hccl.py: | rank 2 waits in send"""
    dist.isend(full(1), (world.rank + 1) % 3)
    dist.recv(full(1), (world.rank - 1) % 3)


def test_a_cycle_through_an_event(world):
    """failure | deadlock: rank 0 waits in all_reduce on group 1 (test_hccl.py: | on group 2 (test_hccl.py:"""
    groups, streams, values = connected_groups(), (torch.npu.Stream(), torch.npu.Stream()), (full(1), full(1))
    torch.npu.synchronize()
    with torch.npu.stream(streams[0]):
        dist.all_reduce(values[0], group=groups[world.rank])
    streams[1].wait_stream(streams[0])
    with torch.npu.stream(streams[1]):
        dist.all_reduce(values[1], group=groups[1 - world.rank])
    streams[1].synchronize()


def test_the_device_waits_for_a_send_that_nobody_waits_for(world):
    """failure | deadlock: rank 0 waits in send (test_hccl.py: | rank 1 waits in barrier"""
    host, message = dist.new_group(backend="gloo"), full(1)
    (dist.recv if world.rank else dist.send)(message, 1 - world.rank)
    if world.rank == 0:
        dist.isend(message, 1)
        torch.npu.synchronize()
    dist.barrier(host)
    if world.rank == 1:
        dist.recv(message, 0)
