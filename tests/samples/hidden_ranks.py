"""Ranks behind a subprocess, a pool or a harness."""

import asyncio
import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import time
import unittest

import pytest
import torch.distributed as dist
import torch.multiprocessing as mp
from helpers import PAST_THE_GRACE, die, is_running, launch_and_join, meet, total, wait_for

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def ranks(fault, **options):
    group = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29533"}
    return [
        subprocess.Popen([sys.executable, "train.py", fault], env={**group, "RANK": rank}, **options)
        for rank in "01"
    ]


def test_torchrun_is_checked():
    """failure | rank 1 (pid | ValueError: weights differ | ; then subprocess.CalledProcessError"""
    subprocess.run([*TORCHRUN, "train.py", "raises"], check=True)


def test_a_rank_fails_before_it_joins():
    """failure | rank 1 (pid | KeyError: 'no such shard' | ; then"""
    assert subprocess.call([*TORCHRUN, "train.py", "early"]) == 0


def test_torchrun_is_not_checked():
    """failure | rank 1 (pid | weights differ | did not check"""
    subprocess.run([*TORCHRUN, "train.py", "raises"])


def test_the_status_of_os_system_is_dropped():
    """failure | rank 1 (pid | weights differ | did not check"""
    os.system(" ".join([*TORCHRUN, "train.py", "raises"]))


def test_the_status_of_os_system_is_read():
    """passed"""
    assert os.system(" ".join([*TORCHRUN, "train.py", "raises"]))


def test_the_statuses_are_dropped():
    """failure | rank 1 (pid | weights differ"""
    both = ranks("raises", stdout=subprocess.PIPE)
    [rank.wait() for rank in both[:1]]
    while both[1].poll() is None:
        time.sleep(0.01)
    both[1].stdout.close()


def launch():
    return subprocess.run([*TORCHRUN, "train.py", "exits"], capture_output=True)


def test_a_result_is_never_read():
    """failure | rank 1 (pid | ValueError: caught"""
    result = launch()
    assert result.args


def test_a_result_is_read():
    """passed"""
    assert launch().returncode == 1


@pytest.mark.timeout(60 if "COLD" in os.environ else 8)  # cold ranks import torch within the limit
def test_a_rank_waits_for_one_that_failed_early():
    """error | rank 1 (pid | no such shard' | ; then timed out"""
    ranks("early")[0].wait()


def test_nobody_waits_for_a_crash():
    """error | rank 1 (pid | killed by SIGSEGV"""
    first, second = ranks("crashes")
    assert first.wait() == 0
    wait_for(lambda: not is_running(second.pid))


def test_the_status_is_read_later():
    """passed"""
    both = ranks("raises")
    for rank in both:
        rank.wait()
    assert [rank.returncode for rank in both] == [0, 1]


def test_the_output_is_read():
    """passed"""
    assert [
        "differ" in rank.stderr.read() for rank in ranks("raises", stderr=subprocess.PIPE, text=True)
    ] == [False, True]


def test_the_output_is_captured(capfd):
    """passed"""
    for rank in ranks("raises"):
        rank.wait()
    assert "differ" in capfd.readouterr().err


def test_asyncio_reads_the_status():
    """passed"""

    async def status():
        return await (await asyncio.create_subprocess_exec(*TORCHRUN, "train.py", "raises")).wait()

    assert asyncio.run(status()) == 1


def test_the_test_ends_its_ranks():
    """passed"""
    both = ranks("waits", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    for rank in both:
        os.read(vars(rank)["stdout"].fileno(), 1)  # unseen, so that only the signal excuses it
    for rank in both:
        rank.kill()
        rank.wait()


def test_a_rank_only_shows_an_exception():
    """passed"""
    for rank in ranks("shows"):
        rank.wait()


def test_a_failing_program_that_is_no_rank():
    """passed"""
    subprocess.run([sys.executable, "-c", "1 / 0"], env={**os.environ, "RANK": "1", "WORLD_SIZE": "2"})


def raises_on_one(rank):
    assert rank == 0, "shapes " + "differ"


def test_spawn_leads_with_the_rank():
    """failure | rank 1 (pid | ): AssertionError: shapes differ"""
    mp.spawn(raises_on_one, nprocs=2)


def test_an_expected_failure_is_not_blamed_for_a_later_one():
    """failure | AssertionError: its own"""
    with pytest.raises(mp.ProcessRaisedException):
        mp.spawn(raises_on_one, nprocs=2)
    raise AssertionError("its own")


def task(rank, fault):
    if rank == 1 and fault == "early":
        raise ValueError("partition " + "is empty")
    meet(rank)
    if rank == 1 and fault == "raises":
        raise ValueError("partition " + "is empty")
    if rank == 1 and fault == "late":
        time.sleep(PAST_THE_GRACE)
    total(1)
    dist.destroy_process_group()


def test_a_pool_holds_the_exception():
    """failure | rank 1 (pid | partition is empty | still waiting for a pool"""
    with mp.get_context("spawn").Pool(2) as pool:
        pool.starmap(task, [(0, "raises"), (1, "raises")], chunksize=1)


def test_an_executor_holds_the_exception():
    """failure | child _process_worker (pid | partition is empty"""
    with concurrent.futures.ProcessPoolExecutor(2, mp.get_context("fork")) as pool:
        list(pool.map(task, [0, 1], ["early"] * 2))


def test_a_late_rank_after_a_caught_exception():
    """passed"""
    with mp.get_context("spawn").Pool(2) as pool:
        with pytest.raises(ValueError, match="empty"):
            pool.apply(task, (1, "early"))
        pool.starmap(task, [(0, "late"), (1, "late")], chunksize=1)


def harness(rank, skip, leave):
    try:
        if skip == "pytest":
            pytest.skip("needs eight " + "cards")
        raise unittest.SkipTest("needs eight " + "cards")
    except (unittest.SkipTest, pytest.skip.Exception):
        if leave == "exit":
            sys.exit(0)
        if leave == "_exit":
            os._exit(0)


@pytest.mark.parametrize(
    ("skip", "leave"), [("pytest", "exit"), ("unittest", "_exit"), ("unittest", "return")]
)
def test_a_skip_becomes_exit_code_0(skip, leave):
    """skipped | rank | needs eight cards"""
    assert [child.exitcode for child in launch_and_join(harness, skip, leave)] == [0, 0]


def probes(rank):
    try:
        with contextlib.suppress(unittest.SkipTest):
            raise unittest.SkipTest("an optional part")
        harness(rank, "pytest", "return")
        assert rank in (0, 1)
    finally:
        print("done")


def test_a_rank_goes_on_after_a_skip():
    """passed"""
    launch_and_join(probes)


def crashes(rank):
    if rank == 1:
        die(signal.SIGBUS)


def test_a_harness_calls_a_crash_a_skip():
    """error | rank 1 (pid | killed by SIGBUS | Shared memory may have run out"""
    if any(child.exitcode for child in launch_and_join(crashes)):
        pytest.skip("an unknown exit code")
