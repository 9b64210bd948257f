"""Each test's docstring has the megabytes that its ranks need on the host."""

import multiprocessing
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from ci_lib import kit


def use(megabytes):
    """The memory is given back at once, so only a peak shows it."""
    torch.ones(megabytes << 20, dtype=torch.uint8)


def use_by_rank(world, megabytes):
    use(megabytes * (world.rank + 1))


def join_and_use(rank, file, megabytes):
    if not dist.is_initialized():
        dist.init_process_group("gloo", init_method=f"file://{file}", rank=rank, world_size=2)
    use(megabytes * (rank + 1))
    dist.barrier()


@pytest.mark.ranks(2)
def test_marked(world, record_property):
    """50 100"""
    use_by_rank(world, 50)
    record_property("loss", 0.5 + world.rank)


@pytest.mark.ranks(2, reuse=True)
def test_reused_first(world):
    """100 200"""
    use_by_rank(world, 100)


@pytest.mark.ranks(2, reuse=True)
def test_reused_second(world):
    """50 100"""
    use_by_rank(world, 50)


@pytest.mark.ranks(1)
def test_imports_do_not_count():
    """50"""
    import large_module  # noqa: F401

    use(50)


def test_launched():
    """50 100"""
    kit.launch(use_by_rank, 50, ranks=2)
    kit.launch(use_by_rank, 10, ranks=2)


def test_spawned(tmp_path):
    """50 100"""
    mp.spawn(join_and_use, (tmp_path / "store", 50), nprocs=2)


def test_forked(tmp_path):
    """50 100"""
    mp.start_processes(join_and_use, (tmp_path / "store", 50), nprocs=2, start_method="fork")


def test_torchrun():
    """50 100"""
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", __file__], check=True
    )


@pytest.fixture(scope="module")
def on_pools(tmp_path_factory):
    store, context = tmp_path_factory.mktemp("pools") / "store", multiprocessing.get_context("spawn")
    with context.Pool(1) as first, context.Pool(1) as second:

        def run(megabytes):
            pools = enumerate((first, second))
            for task in [pool.apply_async(join_and_use, (rank, store, megabytes)) for rank, pool in pools]:
                task.get()

        yield run


def test_pool_first(on_pools):
    """100 200"""
    on_pools(100)


def test_pool_second(on_pools):
    """50 100"""
    on_pools(50)


def test_without_ranks():
    """"""
    use(50)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    join_and_use(int(os.environ["RANK"]), None, 50)
    dist.destroy_process_group()
