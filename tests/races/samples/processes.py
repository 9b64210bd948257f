"""Races in the ranks that a test starts itself, and how a race meets the test's own outcome."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

DEVICE = "npu" if hasattr(torch, "npu") else "cpu"


def reduce(waits):
    total = torch.ones(4, device=DEVICE)
    work = dist.all_reduce(total, async_op=True)  # first
    if waits:
        work.wait()
    total.neg()  # then
    work.wait()


def rank_main(rank, file, waits):
    if DEVICE == "npu":
        torch.npu.set_device(rank)
    backend = "hccl" if DEVICE == "npu" else "gloo"
    dist.init_process_group(backend, f"file://{file}", rank=rank, world_size=2)
    reduce(waits or rank == 0)
    dist.barrier()
    os._exit(0)


def test_own_ranks(tmp_path, fixed):
    """rank 1 (pid | race: neg ({then}) reads memory that all_reduce ({first})"""
    mp.start_processes(rank_main, (tmp_path / "store", fixed), nprocs=2, start_method="fork")


@pytest.mark.ranks(2)
def test_skips_afterwards(world, fixed):
    """race: neg ({then})"""
    reduce(fixed)
    if not fixed:
        pytest.skip("too late")


@pytest.mark.ranks(2)
def test_fails_afterwards(world, fixed):
    """race: neg ({then}) | ; then rank | wrong values"""
    reduce(fixed)
    assert fixed, "wrong values"


@pytest.mark.ranks(2)
def test_overridden(world):
    reduce(waits=False)
