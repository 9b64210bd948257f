import multiprocessing
import multiprocessing.util
import os
import signal
import subprocess
import sys
import time
import unittest
from concurrent import futures
from pathlib import Path
from queue import Empty

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from helpers import (
    PAST_THE_GRACE,
    die,
    forever,
    is_running,
    launch,
    launch_and_join,
    mark,
    meet,
    state_of,
    wait_for,
)

SPAWN = mp.get_context("spawn")


def second_raises(rank):
    if rank == 1:
        raise RuntimeError("the second gave up")


def second_crashes(rank):
    if rank == 1:
        die(signal.SIGSEGV)


def exits(rank, code):
    sys.exit(code)


def serves(rank):
    forever()


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
class TestUnnoticed:
    def test_exception(self, method):
        """failure | rank 1 (pid | the second gave up | in second_raises | did not check how"""
        launch_and_join(second_raises, method=method)

    def test_crash(self, method):
        """error | rank 1 (pid | killed by SIGSEGV | in second_crashes"""
        launch_and_join(second_crashes, method=method)

    def test_wait_on_a_queue(self, method):
        """error | rank 1 (pid | killed by SIGSEGV | still waiting for a dead process"""
        queue = mp.get_context(method).Queue()
        launch(second_crashes, method=method)
        queue.get()


def test_exit_code_alone():
    """error | rank 0 (pid | exited with code 3"""
    launch_and_join(exits, 3, count=1)


def test_skip_code_in_a_test_that_does_not_skip():
    """error | rank 0 (pid | exited with code 78"""
    launch_and_join(exits, os.EX_CONFIG, count=1)


def starts_more(rank):
    launch_and_join(second_raises, method="fork")


def test_grandchild():
    """failure | rank 1 (pid | the second gave up"""
    launch_and_join(starts_more, count=1)


def waits_on_grandchild(rank):
    receiver, _sender = multiprocessing.Pipe()
    launch(second_raises, method="fork")
    receiver.recv()


def test_child_waits_for_dead_grandchild():
    """failure | rank 1 (pid | the second gave up"""
    launch_and_join(waits_on_grandchild, count=1)


def test_is_alive_is_no_check():
    """failure | rank 1 (pid"""
    assert not any(child.is_alive() for child in launch_and_join(second_raises))


def test_terminating_the_dead_excuses_nothing():
    """error | rank 1 (pid | SIGSEGV"""
    children = launch(second_crashes)
    for child in children:
        wait_for(lambda child=child: not is_running(child.pid))
        child.terminate()
        child.join()


def test_cause_leads_over_its_symptom():
    """error | rank 1 (pid | SIGSEGV | the cache is missing"""
    launch_and_join(second_crashes)
    raise AssertionError("the cache is missing")


def raises_before_meeting(rank):
    second_raises(rank)
    meet(rank)


def works_on(rank):
    second_raises(rank)
    end = time.monotonic() + 2 * PAST_THE_GRACE
    while time.monotonic() < end:
        pass


def test_join_on_a_rank_that_is_at_work():
    """passed"""
    assert [child.exitcode for child in launch_and_join(works_on)] == [0, 1]


def test_join_on_a_stranded_rank():
    """failure | rank 1 (pid | the second gave up | rank 0 (pid"""
    launch_and_join(raises_before_meeting)


def test_parent_is_a_rank_itself():
    """failure | rank 1 (pid | the second gave up"""
    SPAWN.Process(target=raises_before_meeting, args=[1]).start()
    meet(0)


def dies_later(rank):
    wait_for(mark("next test").exists)
    raise RuntimeError("too late")


def test_child_dies_after_its_test():
    """failure | after the test had returned: rank 0 (pid | too late"""
    mark("late").write_text(str(launch(dies_later, count=1)[0].pid))


def test_next_one_is_not_blamed():
    """passed"""
    mark("next test").touch()
    wait_for(lambda: not is_running(int(mark("late").read_text())))


@pytest.mark.xfail(reason="known", strict=True)
def test_xfail_covers_a_childs_exception():
    """skipped | expected failure: known"""
    launch_and_join(second_raises)


@pytest.mark.xfail(reason="known")
def test_xfail_covers_no_crash():
    """error | rank 1 (pid | SIGSEGV"""
    launch_and_join(second_crashes)


def test_spawn_that_is_never_joined():
    """failure | rank 1 (pid | the second gave up"""
    context = mp.spawn(second_raises, nprocs=2, join=False)
    for child in context.processes:
        child.join()


def test_pool_hangs_on_a_killed_worker():
    """error | child | killed by SIGKILL"""
    with mp.get_context("fork").Pool(1) as pool:
        pool.apply(die)


def test_the_test_process_crashes():
    """error | killed by SIGABRT"""
    os.abort()


@pytest.mark.timeout(8)
def test_timeout_shows_the_children():
    """error | timed out after 8 s | rank 0 (pid | in serves"""
    launch_and_join(serves, count=1, method="fork")


@pytest.fixture
def own_child():
    mark("late").write_text(str(launch(dies_much_later, count=1)[0].pid))


def dies_much_later(rank):
    wait_for(mark("another test").exists)
    raise RuntimeError("too late")


def test_child_of_its_own_fixture_dies_after_it(own_child):
    """failure | after the test had returned: rank 0 (pid | too late"""


def test_nor_is_this_one_blamed():
    """passed"""
    mark("another test").touch()
    wait_for(lambda: not is_running(int(mark("late").read_text())))


def test_own_pythonpath(monkeypatch):
    """failure | rank 1 (pid | the second gave up"""
    monkeypatch.setenv("PYTHONPATH", "elsewhere")
    launch_and_join(starts_more, count=1)


def second_leaves(rank, error):
    meet(rank)
    dist.barrier()
    if rank == 0:
        dist.barrier()
    elif error:
        raise error


@pytest.mark.parametrize("error", [None, unittest.SkipTest("not me")], ids=["return", "skip"])
def test_child_strands_its_peer(error):
    """failure | rank 1 | and left rank 0"""
    launch_and_join(second_leaves, error)


def test_script_with_its_own_pythonpath_is_watched():
    """failure | rank 1 (pid | the second gave up"""
    script = "import spawning as s; s.launch_and_join(s.second_raises, method='fork')"
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": "."}, check=True)


def test_stopping_other_children_excuses_no_stranded_rank():
    """failure | rank 1 | and left rank 0"""
    with pytest.raises(mp.ProcessRaisedException):
        mp.spawn(second_raises, nprocs=2)
    with SPAWN.Pool(1):
        [helper] = launch(serves, count=1)
    launch_and_join(second_leaves, None)
    helper.terminate()
    helper.join()


def test_wait_on_a_semaphore():
    """failure | rank 1 (pid | the second gave up | still waiting for a dead process"""
    launch(second_raises)
    SPAWN.Semaphore(0).acquire()


def second_loses_a_socket(rank):
    if rank == 1:
        raise ConnectionResetError(104, "Connection reset by peer")


def test_a_lost_socket_is_no_collective():
    """failure | rank 1 (pid | ConnectionResetError"""
    launch_and_join(second_loses_a_socket)


def test_a_code_that_was_read_excuses_no_later_child():
    """error | rank 0 (pid | exited with code 3"""
    assert launch_and_join(exits, 3, count=1)[0].exitcode == 3
    launch_and_join(exits, 3, count=1)


# No false alarms


def test_status_is_read_with_waitpid():
    """passed"""
    _, second = launch(second_raises)
    assert os.waitpid(second.pid, 0)[1] == 256
    second._popen.returncode = 1


def test_harness_reads_one_ranks_skip_code():
    """skipped | no device"""
    if launch_and_join(exits, 11)[0].exitcode == 11:
        pytest.skip("no device")


def test_exit_code_is_read():
    """passed"""
    assert [child.exitcode for child in launch_and_join(second_crashes)] == [0, -signal.SIGSEGV]


def test_spawn_error_is_caught():
    """passed"""
    with pytest.raises(mp.ProcessExitedException):
        mp.spawn(second_crashes, nprocs=2)


def stops_politely(rank, ready):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    ready.release()
    while True:
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=str)
def test_stopped_by_the_test(number):
    """passed"""
    ready = SPAWN.Semaphore(0)
    [child] = launch(stops_politely, ready, count=1)
    ready.acquire()
    os.kill(child.pid, number)
    child.join()


def waits_in_a_collective(rank, ready):
    meet(rank)
    dist.barrier()
    ready.release()
    forever() if rank else dist.barrier()


def test_peer_of_a_killed_rank():
    """passed"""
    ready = SPAWN.Semaphore(0)
    children = launch(waits_in_a_collective, ready)
    assert ready.acquire()
    assert ready.acquire()
    children[1].kill()
    for child in children:
        child.join()


def test_skip_exit_code():
    """skipped | no device"""
    launch_and_join(exits, 75)
    pytest.skip("no device")


def second_skips(rank):
    if rank == 1:
        raise unittest.SkipTest("no second device")


def test_child_skips():
    """skipped | rank 1 (pid | no second device"""
    launch_and_join(second_skips)


def test_slow_parent_checks_later():
    """passed"""
    children = launch_and_join(second_raises)
    time.sleep(PAST_THE_GRACE)
    with pytest.raises(Empty):
        SPAWN.Queue().get(timeout=PAST_THE_GRACE)
    assert children[1].exitcode == 1


def dawdles(rank, code):
    sys.exit(code) if rank else time.sleep(PAST_THE_GRACE)


def test_slow_rank_beside_one_that_skipped():
    """passed"""
    assert launch_and_join(dawdles, 75)[1].exitcode == 75


def test_executor_reports_for_itself():
    """passed"""
    with futures.ProcessPoolExecutor(1, SPAWN) as pool:
        pool.submit(os.kill, os.getpid(), 0).result()
        assert isinstance(pool.submit(die).exception(), futures.BrokenExecutor)
    launch_and_join(dawdles, 0)


class Deadly(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        die()


def test_data_loader_reports_for_itself():
    """passed"""
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(torch.utils.data.DataLoader(Deadly(), num_workers=1))


@pytest.fixture(scope="module")
def pool():
    with SPAWN.Pool(1) as pool:
        yield pool


@pytest.mark.parametrize("number", [-1, -2])
def test_pool_outlives_its_test(pool, number):
    """passed"""
    assert pool.apply(abs, [number]) == -number


def test_subprocess_may_fail():
    """passed"""
    subprocess.run([sys.executable, "-c", "import os; os.abort()"], check=False)


@pytest.mark.parametrize("kind", [str, Path, os.fsencode], ids=["text", "path", "bytes"])
def test_subprocess_keeps_its_folder_and_variables(kind, tmp_path):
    """passed"""
    script = "import os; print(os.getcwd(), os.environ['OWN'], os.environ['PYTHONPATH'].split(':')[-1])"
    env = {**os.environ, "OWN": "kept", "PYTHONPATH": "own"}
    for given in (env, {os.fsencode(name): os.fsencode(value) for name, value in env.items()}):
        output = subprocess.check_output([sys.executable, "-c", script], cwd=kind(tmp_path), env=given)
        assert output.decode().split() == [str(tmp_path), "kept", "own"]


def test_failing_script_with_ranks_inside():
    """passed"""
    script = "import multiprocessing as m, os; p = m.Process(target=os.abort); p.start(); p.join(); exit(1)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 1


def queues_a_tensor(rank, queue):
    queue.put(torch.full([3], rank))
    multiprocessing.util.Finalize(None, mark(f"exiting {rank}").touch, exitpriority=2)


def test_tensor_outlives_its_sender():
    """passed"""
    queue = SPAWN.Queue()
    children = launch(queues_a_tensor, queue)
    wait_for(lambda: mark("exiting 0").exists() and mark("exiting 1").exists())
    wait_for(lambda: all(state_of(child.pid) in "SZ" for child in children))  # it is held back, or has gone
    assert sorted(queue.get().tolist() for _ in children) == [[0, 0, 0], [1, 1, 1]]
    for child in children:
        child.join()
        assert child.exitcode == 0
