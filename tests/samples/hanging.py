"""Faults in collectives, wherever the ranks come from and wherever they wait."""

import contextlib
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from helpers import forever, launch, launch_and_join, meet, total
from torch.distributed import _functional_collectives as functional

two, three = pytest.mark.ranks(2), pytest.mark.ranks(3)


@two
def test_a_long_test_is_stopped(world):
    """failure | the ranks differ in the dtype"""
    dist.all_reduce(torch.ones(1, dtype=[torch.float32, torch.int32][world.rank]))
    forever()


@three
def test_before_the_last_rank_has_come(world):
    """failure | the ranks differ in the collective"""
    [lambda: total(1), dist.barrier, forever][world.rank]()


@three
def test_a_ring_of_receives(world):
    """failure | deadlock: rank 0 waits in recv | rank 2 waits in recv (hanging.py: | for rank 0"""
    dist.irecv(torch.ones(1), (world.rank + 1) % 3).wait()


@two
def test_tags(world):
    """failure | deadlock: rank 0 waits in send | to 1 tag 1 | from 0 tag 2"""
    dist.recv(torch.ones(1), 0, tag=2) if world.rank else dist.send(torch.ones(1), 1, tag=1)


@three
def test_a_group_of_some_ranks(world):
    """failure | the ranks differ in the root of broadcast on group 1 | rank 1 has 2; rank 2 has 1"""
    group = dist.new_group([1, 2])
    if world.rank:
        dist.broadcast(torch.ones(1), 3 - world.rank, group)


@two
@pytest.mark.timeout(90)
def test_a_timeout_beyond_the_limit_is_not_waited_for(world):
    """failure | deadlock | stopped by ci-lib"""
    dist.recv(torch.ones(1), 1 - world.rank, dist.new_group(timeout=timedelta(seconds=100)))


@two
def test_a_timeout_that_nobody_catches(world):
    """failure | deadlock | Timed out"""
    dist.recv(torch.ones(1), 1 - world.rank, dist.new_group(timeout=timedelta(seconds=3)))


@two
def test_ddp_waits_in_native_code(world):
    """failure | deadlock | waits in all_reduce on group 1 | waits in barrier"""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=dist.new_group())
    loss = model(torch.ones(2)).sum()
    dist.barrier() if world.rank else loss.backward()


@three
def test_the_awaited_call_is_named(world):
    """failure | deadlock: rank 0 waits in barrier on group 1 | rank 1 waits in recv"""
    pair = dist.new_group([0, 1])
    if world.rank == 0:
        offer = dist.irecv(torch.ones(1), 2)
        dist.barrier(pair, async_op=True).wait()
        offer.wait()
    dist.recv(torch.ones(1), 0) if world.rank == 1 else forever()


@two
def test_a_handler_excuses_nothing(world):
    """failure | the ranks differ in the reduce op"""
    with contextlib.suppress(Exception):
        dist.all_reduce(
            torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][world.rank], async_op=True
        ).wait()


@two
def test_a_caught_error_excuses_only_its_own_call(world):
    """failure | the ranks differ in the reduce op of all_reduce (helpers.py"""
    work = dist.all_reduce(torch.ones(1), async_op=True) if world.rank else None
    if work:
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(seconds=0.1))
    dist.recv(torch.ones(1), 1) if world.rank == 0 else dist.send(torch.ones(1), 0)
    if not work:
        dist.all_reduce(torch.ones(1))
    total(1, op=[dist.ReduceOp.SUM, dist.ReduceOp.MAX][world.rank])


@two
@pytest.mark.timeout(8)
def test_a_thread_puts_the_verdict_off_until_the_limit(world):
    """failure | deadlock: rank 0 waits in recv | timed out after 8 s"""
    threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
    dist.recv(torch.ones(1), 1 - world.rank)


@two
def test_a_frozen_clock_and_an_idle_thread(world, monkeypatch):
    """failure | deadlock | stopped by ci-lib"""
    real = time.monotonic
    for name, module in list(sys.modules.items()):
        if name.startswith(("time", "ci_lib")):
            for key in [key for key, value in vars(module).items() if value is real]:
                monkeypatch.setattr(module, key, lambda: 1.7e9)
    threading.Thread(target=forever, daemon=True).start()
    dist.recv(torch.ones(1), 1 - world.rank)


@two
def test_a_group_that_one_rank_makes(world):
    """failure | deadlock: rank 0 waits in new_group (hanging.py: | rank 1 waits in barrier | stopped by ci-lib"""
    makes_a_group_alone(world.rank)


@two
def test_a_background_save_on_one_rank(world, tmp_path):
    """failure | deadlock: rank 0 waits in | on group 1 | rank 1 waits in barrier | stopped by ci-lib"""
    from torch.distributed import checkpoint

    group = dist.new_group()
    if world.rank == 0:
        checkpoint.async_save({"a": torch.ones(1)}, checkpoint_id=tmp_path, process_group=group).result()
    dist.barrier()


@two
def test_functional_calls_in_a_cycle(world):
    """failure | deadlock: rank 0 waits in all_reduce on group 1 | stopped by ci-lib"""
    groups = [dist.new_group(), dist.new_group()]
    functional.all_reduce(torch.ones(1), "sum", groups[world.rank]).wait()


@two
def test_functional(world):
    """failure | the ranks differ in the reduce op"""
    functional.all_reduce(torch.ones(1), ["sum", "max"][world.rank], dist.group.WORLD).wait()


@two
def test_an_exception_comes_before_the_mismatch_in_its_cleanup(world):
    """failure | rank 1: ValueError: the cause"""
    try:
        if world.rank:
            raise ValueError("the cause")
        total(1)
    finally:
        dist.barrier()


@two
def test_a_caught_error_explains_no_later_failure(world):
    """failure | rank | assert 1 == 2"""
    group = dist.new_group(timeout=timedelta(seconds=3))
    with pytest.raises(RuntimeError):
        dist.barrier(group) if world.rank else total(1, group=group)
    assert len("a") == 2


@two
@pytest.mark.xfail(strict=True)
def test_xfail_covers_a_mismatch(world):
    """skipped | expected failure"""
    total(1, op=[dist.ReduceOp.SUM, dist.ReduceOp.MAX][world.rank])


@three
@pytest.mark.timeout(4)
def test_a_timeout_leads_with_the_awaited_rank(world):
    """error | rank 2: timed out after 4 s in forever | rank 1 waits for it in recv (hanging.py:"""
    dist.recv(torch.ones(1), 2) if world.rank == 1 else forever()


def disagrees(rank):
    meet(rank)
    total(1, op=[dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])


def agrees(rank):
    meet(rank)
    total(1)


def deadlocks(rank):
    meet(rank)
    dist.recv(torch.ones(1), 1 - rank)


def aborts(rank):
    meet(rank)
    dist.all_reduce(torch.ones(4 + 400 * rank))


def returns_early(rank):
    meet(rank)
    total(1)
    if rank == 0:
        total(1)


def dawdles(rank):
    meet(rank)
    forever() if rank else total(1)


def makes_a_group_alone(rank):
    if not dist.is_initialized():
        meet(rank)
    if rank == 0:
        dist.new_group()
    dist.barrier()


def leaves_a_thread_waiting(rank):
    meet(rank)
    if rank == 0:
        ThreadPoolExecutor(1).submit(total, 1).result()


def never_comes(rank):
    forever() if rank else meet(rank)


def test_spawned_ranks_in_their_second_world():
    """failure | the ranks differ in the reduce op of all_reduce (helpers.py:"""
    mp.spawn(agrees, nprocs=2)
    mp.spawn(disagrees, nprocs=2)


def test_innocent_after_that():
    """passed"""
    mp.spawn(agrees, nprocs=2)


def test_a_pool():
    """failure | the ranks differ in the reduce op"""
    with mp.get_context("forkserver").Pool(2) as pool:
        pool.map(disagrees, range(2), chunksize=1)


@pytest.fixture(scope="module")
def pool():
    with mp.get_context("spawn").Pool(2) as pool:
        pool.starmap(meet, [(0, 29600), (1, 29600)], chunksize=1)
        yield pool


def disagrees_in_place(_):
    total(1, op=[dist.ReduceOp.SUM, dist.ReduceOp.MAX][dist.get_rank()])


@pytest.mark.xfail
def test_a_shared_pool_disagrees(pool):
    """skipped | expected failure"""
    pool.map(disagrees_in_place, range(2), chunksize=1)
    raise AssertionError


def test_the_next_test_on_that_pool_is_innocent(pool):
    """passed"""
    assert pool.map(total, [1, 1], chunksize=1) == [2, 2]


def test_spawned_ranks_in_a_deadlock():
    """failure | deadlock: rank 0 waits in recv"""
    launch_and_join(deadlocks)


def test_a_group_that_one_spawned_rank_makes():
    """failure | deadlock: rank 0 waits in new_group | stopped by ci-lib"""
    mp.spawn(makes_a_group_alone, nprocs=2)


def test_a_spawned_rank_leaves_a_thread_waiting():
    """failure | rank 1 finished and left rank 0 waiting in all_reduce"""
    mp.spawn(leaves_a_thread_waiting, nprocs=2)


def test_a_timeout_of_the_test_that_it_does_not_catch():
    """failure | deadlock: rank 0 waits in recv"""
    children = launch(deadlocks, method="fork")
    try:
        queue.Queue().get(timeout=10)
    finally:
        for child in children:
            child.kill()


def test_the_record_survives_an_abort():
    """failure | the ranks differ in the element count"""
    mp.spawn(aborts, nprocs=2)


def test_a_spawned_rank_returns_early():
    """failure | rank 1 finished and left rank 0 waiting in all_reduce"""
    mp.spawn(returns_early, nprocs=2)


@pytest.mark.timeout(6)
def test_a_timeout_leads_with_the_awaited_child():
    """error | rank 1 (pid | timed out in forever | rank 0 waits for it in all_reduce"""
    mp.start_processes(dawdles, nprocs=2, start_method="fork")  # so they have started long before the limit


@pytest.mark.timeout(6)
def test_a_timeout_leads_with_the_child_that_never_came():
    """error | rank 1 (pid | timed out in forever"""
    mp.start_processes(never_comes, nprocs=2, start_method="fork")


def test_torchrun():
    """failure | the ranks differ in the collective: rank 0 calls all_reduce"""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", __file__]
    subprocess.run(command, check=True, timeout=1000)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    dist.barrier() if dist.get_rank() else total(1)
