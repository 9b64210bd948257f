import ctypes
import os
import random
import signal
import subprocess
import sys
import time
import unittest
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import die, forever, is_running, launch_and_join, mark, total, wait_for

pytestmark = pytest.mark.ranks(2)
touched = []


@pytest.fixture
def group_was_ready():
    return dist.is_initialized()


def test_surroundings(world, group_was_ready):
    """passed"""
    assert group_was_ready
    assert (world.size, world.backend, world.device.type) == (2, "gloo", "cpu")
    assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(world.rank)
    assert os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] == "2"
    assert "TORCHELASTIC_USE_AGENT_STORE" not in os.environ
    assert torch.get_num_threads() == int(os.environ["OMP_NUM_THREADS"])
    views = [None, None]
    dist.all_gather_object(views, (hash("text"), os.getcwd(), random.random(), torch.rand(1).item()))
    assert views[0][:2] == views[1][:2]
    assert views[0][2] != views[1][2]
    assert views[0][3] != views[1][3]


@pytest.mark.parametrize("turn", [0, 1])
def test_fresh_processes_and_folder(turn, world):
    """passed"""
    touched.append(turn)
    assert touched == [turn]
    Path(world.workdir, f"made-by-{world.rank}").touch(exist_ok=False)


@pytest.mark.ranks(1, 3, 5)
def test_more_ranks_than_cores(world):
    """passed"""
    assert total(1) == world.size


@pytest.mark.ranks(1, 2)
class Sizes(unittest.TestCase):
    def test_unittest_sizes(self):
        """passed"""
        assert total(1) == dist.get_world_size()


def test_makes_its_own_group_again():
    """passed"""
    dist.destroy_process_group()
    dist.init_process_group("gloo")
    assert total(1) == 2


def test_slow_rank_is_waited_for(world):
    """passed"""
    total(1)
    if world.rank == 1:
        time.sleep(1.5)  # longer than a finished rank stays connected
        dist.distributed_c10d._get_default_store().set("the store", "is still there")


def test_raises_while_its_peer_waits(world):
    """failure | rank 1: ValueError: no | rank 0: stopped by ci-lib"""
    if world.rank == 1:
        raise ValueError("no")
    dist.barrier()


@pytest.fixture
def marks_its_end():
    yield
    mark("raised").touch()


def test_first_to_fail_leads(world, marks_its_end):
    """failure | rank 1: KeyError | rank 0: failed: IndexError"""
    if world.rank == 1:
        raise KeyError
    wait_for(mark("raised").exists)
    raise IndexError


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGKILL, signal.SIGTERM], ids=str)
def test_signal(world, number):
    """error | rank 1: killed by SIG | rank 0: lost its peer"""
    if world.rank == 1:
        die(number)
    dist.barrier()


def test_native_crash(world):
    """error | rank 0: killed by SIGSEGV | string_at | written by C"""
    if world.rank == 0:
        ctypes.CDLL(None).dprintf(2, b"written by %s\n", b"C")
        ctypes.string_at(0)
    forever()


def test_exits_with_zero(world):
    """error | rank 1: exited with code 0 before it finished"""
    if world.rank == 1:
        os._exit(0)


def test_calls_sys_exit(world):
    """failure | rank 1: SystemExit"""
    if world.rank == 1:
        sys.exit(0)


def test_calls_pytest_exit(world):
    """error | rank 0: exited with code | enough"""
    if world.rank == 0:
        pytest.exit("enough", returncode=0)


def test_kills_its_process_group(world):
    """error | rank 1: killed by SIGKILL"""
    if world.rank == 1:
        os.killpg(0, signal.SIGKILL)


def test_kills_its_parent(world):
    """error | rank | killed by SIGKILL"""
    dist.barrier()
    if world.rank == 1:
        mark("orphan").write_text(str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        os.kill(os.getppid(), signal.SIGKILL)
    forever()


def test_no_orphan_was_left():
    """passed"""
    assert not is_running(int(mark("orphan").read_text()))


def spin_in_here():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        ctypes.PyDLL(None).sleep(600)  # with the interpreter's lock held


@pytest.mark.timeout(3)
def test_hangs(world):
    """error | rank 1: timed out after 3 s in spin_in_here | 3 s in test_hangs | calling barrier"""
    if world.rank == 1:
        spin_in_here()
    dist.barrier()


def test_skips_on_one_rank(world):
    """skipped | rank 1: not me"""
    if world.rank == 1:
        pytest.skip("not me")


@pytest.mark.parametrize("skipper", [0, 1])
def test_skip_strands_its_peer(world, skipper):
    """failure | rank | skipped (not me) and left rank"""
    if world.rank == skipper:
        pytest.skip("not me")
    dist.barrier()


@pytest.mark.parametrize("deserter", [0, 1])
def test_return_strands_its_peer(world, deserter):
    """failure | rank | finished and left rank"""
    if world.rank != deserter:
        total(1)


@pytest.mark.skipif("__import__('os').environ['RANK'] == '1'", reason="not me")
def test_skip_marker_on_one_rank():
    """failure | rank 1 skipped (not me) and left rank 0"""


@pytest.fixture
def breaks_on_rank_1(world):
    if world.rank == 1:
        raise OSError("no fixture")


def test_error_outranks_failure(breaks_on_rank_1):
    """error | rank | no fixture | AssertionError"""
    raise AssertionError


@pytest.fixture
def barrier_afterwards():
    yield
    dist.barrier()


def test_teardown_does_not_hide_the_failure(world, barrier_afterwards):
    """failure | rank 1: ValueError: hidden"""
    if world.rank == 1:
        raise ValueError("hidden")
    forever()


@pytest.mark.timeout(3)
@pytest.mark.skipif(sys.version_info < (3, 10), reason="another thread's exception cannot be read")
def test_finally_does_not_hide_the_failure(world):
    """error | rank 1: ValueError: hidden | ; then timed out"""
    try:
        if world.rank == 1:
            raise ValueError("hidden")
    finally:
        forever()


def test_fake_clock(monkeypatch):
    """passed"""
    monkeypatch.setattr(time, "monotonic", iter([]).__next__)


@pytest.fixture
def breaks_afterwards(world):
    yield
    assert world.rank == 0, "left a mess"


def test_teardown_fails(breaks_afterwards):
    """error | rank 1: AssertionError: left a mess"""


class Unit(unittest.TestCase):
    def tearDown(self):
        if "teardown" in self.id():
            forever()

    @pytest.mark.skipif(sys.version_info < (3, 11), reason="unittest reports only after tearDown")
    def test_unittest_teardown_hides_nothing(self):
        """failure | rank 1: AssertionError: hidden"""
        assert dist.get_rank() == 0, "hidden"

    @unittest.expectedFailure
    def test_unittest_expected_failure(self):
        """skipped | expected failure"""
        assert dist.get_rank() == 0

    def test_subtest_fails(self):
        """failure | rank 1: | assert (1, 1) != (1, 1)"""
        for number in range(3):
            with self.subTest(number=number):
                assert (dist.get_rank(), number) != (1, 1)


@pytest.mark.xfail(reason="known", strict=True)
def test_xfail_on_one_rank(world):
    """skipped | expected failure: known"""
    assert world.rank == 0


@pytest.mark.xfail(reason="known")
def test_xfail_with_a_peer_waiting(world):
    """skipped | expected failure: known"""
    assert world.rank == 0
    dist.barrier()


@pytest.mark.xfail(reason="known", strict=True)
def test_strict_xfail_passes():
    """failure | passed, against its strict xfail"""


@pytest.mark.xfail(reason="known")
def test_xfail_passes():
    """passed"""


@pytest.mark.xfail(raises=KeyError)
def test_xfail_of_another_kind(world):
    """failure | rank 1: ValueError"""
    raise (KeyError, ValueError)[world.rank]


@pytest.mark.xfail(reason="known")
def test_xfail_covers_no_crash(world):
    """error | rank 1: killed by SIGSEGV"""
    if world.rank == 1:
        die(signal.SIGSEGV)
    dist.barrier()


@pytest.mark.timeout(2)
@pytest.mark.xfail(reason="known")
def test_xfail_covers_no_timeout():
    """error | rank | timed out"""
    forever()


def fail(rank):
    raise RuntimeError("deep down")


def test_child_of_a_rank_dies(world):
    """failure | rank 0 (pid | deep down"""
    if world.rank == 1:
        launch_and_join(fail, method="fork", count=1)


@pytest.mark.requires(torch=">=2.1,<99", python=">=3.9", backend="gloo", devices=64)
def test_open_gates():
    """passed"""


@pytest.mark.requires(device="A2", cann=">=8.5.0")
def test_shut_gates():
    """skipped | needs device A2, found cpu; needs cann >=8.5.0, found none"""
    raise AssertionError
