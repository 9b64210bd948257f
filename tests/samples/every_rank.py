"""For `--launch torchrun`."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from helpers import PAST_THE_GRACE, die, mark, total

RANK = int(os.environ["RANK"])
dist.init_process_group("gloo")


@pytest.fixture(scope="session", autouse=True)
def barrier_at_the_end():
    yield
    dist.barrier()


def test_first():
    """passed"""
    mark(f"pid{RANK}").write_text(str(os.getpid()))
    assert total(1) == 2


def test_all_skip():
    """skipped | everywhere"""
    pytest.skip("everywhere")


def test_ranks_are_kept():
    """passed"""
    assert mark(f"pid{RANK}").read_text() == str(os.getpid())


def test_one_fails_before_a_collective():
    """failure | rank 1: assert 1 == 0"""
    assert RANK == 0
    total(10)


def test_innocent_after_a_failure():
    """passed"""
    assert total(100) == 200


def test_one_skips_a_collective():
    """failure | rank 0 skipped (not me) and left rank 1"""
    if RANK == 0:
        pytest.skip("not me")
    total(10)


def test_innocent_after_a_skip():
    """passed"""
    assert total(100) == 200


def test_one_skips_while_the_other_works():
    """skipped | rank 1: not me"""
    if RANK == 1:
        pytest.skip("not me")
    time.sleep(PAST_THE_GRACE)


def test_one_returns_while_the_other_waits_for_its_work():
    """failure | rank 1 finished and left rank 0"""
    if RANK == 0:
        dist.all_reduce(torch.ones(1), async_op=True).wait()


def test_one_leaves_a_collective_unanswered():
    """failure | rank 1 finished and never answered all_reduce"""
    if RANK == 0:
        dist.all_reduce(torch.tensor([5]), async_op=True)


def test_innocent_after_that():
    """passed"""
    assert total(100) == 200


def test_one_dies():
    """error | rank 0: killed by SIGKILL | rank 1: lost its peer"""
    if RANK == 0:
        die()
    total(10)


def test_innocent_after_a_death():
    """passed"""
    assert total(100) == 200
