"""Programs that start their own ranks."""

import contextlib
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def leave_rank_0_alone(rank, store, **options):
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", f"file://{store}", rank=rank, world_size=2, **options)
    dist.barrier()
    if rank == 0:
        dist.all_reduce(torch.ones(1, device="npu"))


def wait_for_hccl(rank, store):
    os.environ["HCCL_EXEC_TIMEOUT"] = "5"
    timeout = pytest.raises(RuntimeError, match="EI0002: HcclAllReduce timed out waiting for rank 1")
    with contextlib.nullcontext() if rank else timeout:
        leave_rank_0_alone(rank, store)
        torch.npu.synchronize()


def wait_for_the_watchdog(rank, store):
    leave_rank_0_alone(rank, store, timeout=timedelta(seconds=5))
    torch.npu.synchronize()


def test_a_peer_that_has_gone_is_awaited_until_hccls_timeout(tmp_path):
    mp.spawn(wait_for_hccl, (tmp_path / "store",), 2)


def test_the_watchdog_ends_that_wait_if_its_timeout_is_shorter(tmp_path):
    with pytest.raises(mp.ProcessExitedException, match="process 0 terminated with signal SIGABRT"):
        mp.spawn(wait_for_the_watchdog, (tmp_path / "store",), 2)


def test_a_wait_at_exit_that_no_timeout_ends_is_stopped(tmp_path):
    """failure | rank 1 finished and left rank 0 waiting in all_reduce"""
    mp.spawn(leave_rank_0_alone, (tmp_path / "store",), 2)
