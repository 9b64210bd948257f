"""Failures whose cause is not the exception that a rank ends with."""

import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from helpers import forever, mark, meet, total, wait_for

two_ranks = pytest.mark.ranks(2)


def upload(rank):
    if rank == 1:
        raise OSError("the disk is " + "full")
    total(1)


def in_a_thread(target, *args):
    thread = threading.Thread(target=target, args=args, name="uploader")
    thread.start()
    thread.join()


@two_ranks
def test_a_thread_strands_its_peer(world):
    """failure | rank 1's thread 'uploader': OSError: the disk is full | in upload"""
    in_a_thread(upload, world.rank)


@two_ranks
def test_a_thread_puts_its_rank_out_of_step(world, monkeypatch):
    """failure | rank 1's thread 'uploader': OSError: the disk is full | ; then"""
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    in_a_thread(upload, world.rank)
    dist.barrier()


@pytest.mark.timeout(2)
def test_a_thread_leaves_the_test_hanging():
    """error | the test process's thread 'uploader': OSError: the disk is full | ; then timed out"""
    in_a_thread(upload, 1)
    forever()


def uploads_and_meets(rank):
    meet(rank)
    dist.barrier()
    in_a_thread(upload, 1) if rank else total(1)


def test_a_childs_thread():
    """failure | rank 1 (pid | 's thread 'uploader': OSError: the disk is full | ; then"""
    mp.spawn(uploads_and_meets, nprocs=2)


@two_ranks
def test_a_thread_that_nobody_misses(world):
    """passed"""
    in_a_thread(upload, 1)
    assert total(1) == 2


def loses_its_server():
    raise RuntimeError("Connection closed by peer: Timed out waiting 5 ms")


@two_ranks
def test_a_thread_that_only_sounds_stranded(world):
    """passed"""
    if world.rank == 1:
        in_a_thread(upload, 1)
    dist.barrier()
    if world.rank == 0:
        in_a_thread(loses_its_server)


@two_ranks
def test_a_thread_does_not_displace_a_failure(world):
    """failure | rank 0: KeyError | rank 0's thread 'uploader'"""
    if world.rank == 0:
        in_a_thread(upload, 1)
        raise KeyError("its own")


def error_of(call, *args):
    try:
        call(*args)
    except Exception as error:
        return error
    return None


def fills(rank, size):
    dist.all_reduce(torch.ones(2))
    if rank == 1 and size >= 8:
        raise OverflowError("too many " + "buckets")


@two_ranks
def test_a_rank_replays_by_hand(world):
    """failure | rank 1: OverflowError: too many buckets | ; then"""
    if first := error_of(fills, world.rank, 8):
        raise ExceptionGroup("it failed in two ways", [first, error_of(fills, world.rank, 8)])  # noqa: F821


@pytest.mark.ranks(2, reuse=True)
def test_a_reused_rank_replays(world):
    """failure | rank 1: OverflowError: too many buckets | ; then"""
    if first := error_of(fills, world.rank, 8):
        fills(world.rank, 8)
        raise first


def fails_and_tidies_up(rank):
    meet(rank)
    try:
        fills(rank, 8)
    except OverflowError:
        total(1)
        raise


def test_a_child_meets_a_second_error():
    """failure | rank 1 (pid | ): OverflowError: too many buckets"""
    mp.spawn(fails_and_tidies_up, nprocs=2)


def for_all_sizes(check):
    hypothesis = pytest.importorskip("hypothesis")
    steady = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=10)
    steady(hypothesis.given(size=hypothesis.strategies.integers(0, 99))(check))()


@two_ranks
def test_hypothesis_shrinks_on_one_rank(world):
    """failure | rank 1: OverflowError: too many buckets"""
    for_all_sizes(lambda size: fills(world.rank, size))


@two_ranks
def test_hypothesis_feeds_its_peer_wrong_values(world):
    """failure | rank 1: OverflowError: too many buckets"""

    def check(size):
        if total(size) != 2 * size and world.rank == 0:
            raise KeyboardInterrupt
        fills(world.rank, size)

    try:
        for_all_sizes(check)
    except KeyboardInterrupt:
        pytest.fail("a wrong sum")


@pytest.fixture
def frozen_clock(monkeypatch):
    for real in (time.monotonic, time.clock_gettime, time.time):
        for name, module in list(sys.modules.items()):
            for key, value in list(getattr(module, "__dict__", {}).items()):
                if value is real and name.startswith(("time", "ci_lib")):
                    monkeypatch.setattr(module, key, lambda *_: 1e9)


@two_ranks
def test_a_frozen_clock_hides_no_order(world, frozen_clock, request):
    """failure | rank 1: ValueError: first"""
    if world.rank == 1:
        request.addfinalizer(mark("first").touch)
        raise ValueError("first")
    wait_for(mark("first").exists)
    raise KeyError("second")


@two_ranks
def test_a_subtest_is_named(world, subtests):
    """failure | rank 1: AssertionError | in subtest (width=42) | in subtest (width=48)"""
    for width in range(36, 50, 6):
        with subtests.test(width=width):
            assert world.rank == 0 or width < 40, "too wide"
