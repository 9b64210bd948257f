"""An expected failure on one rank excuses only the peers that wait for that rank."""

import signal
import time

import pytest
import torch
import torch.distributed as dist
from helpers import die, forever, total

pytestmark = pytest.mark.ranks(2)
LATE = 2  # seconds: more than the peers of a failed rank get


def test_a_later_failure(world):
    """failure | rank 1: AssertionError: a real bug"""
    if world.rank == 0:
        pytest.xfail("known")
    time.sleep(LATE)
    raise AssertionError("a real " + "bug")


@pytest.mark.xfail
def test_a_later_crash(world):
    """error | rank 1: killed by SIGSEGV"""
    assert world.rank == 1
    time.sleep(LATE)
    die(signal.SIGSEGV)


@pytest.mark.timeout(6)
def test_a_hang_elsewhere(world):
    """error | rank 1: timed out"""
    if world.rank == 0:
        pytest.xfail("known")
    forever()


@pytest.mark.xfail(raises=NotImplementedError)
def test_the_peer_only_waits(world):
    """skipped | expected failure"""
    if world.rank == 0:
        raise NotImplementedError
    total(1)


@pytest.fixture
def meeting():
    yield
    dist.barrier()


def test_the_teardown_waits_for_the_peer(world, meeting):
    """skipped | expected failure: known"""
    if world.rank == 0:
        pytest.xfail("known")
    dist.recv(torch.ones(1), 0)


@pytest.mark.ranks(3)
def test_the_peers_wait_for_each_other(world):
    """failure | deadlock"""
    if world.rank == 0:
        pytest.xfail("known")
    dist.recv(torch.ones(1), 3 - world.rank)


class Endless:
    def __repr__(self):
        forever()


def share(storage):
    raise OSError("cannot " + "share")


def test_formatting_the_traceback_takes_for_ever(world):
    """failure | rank 1: OSError: cannot share | in share"""
    if world.rank == 1:
        share(Endless())
    total(1)
