"""pdb in ranks, through a real terminal."""

import contextlib
import sys

import pexpect
import pytest

from tests.support import PATIENCE

# Its ranks import no torch, so that these tests stay quick.
STARTS_RANKS = """
    import multiprocessing, os, subprocess, sys

    def work(rank):
        secret = f"rank {rank} of a spawn"
        breakpoint()
        assert secret

    def fail(rank):
        secret = f"rank {rank} has failed"
        assert rank == 0

    def run(target):
        ranks = [multiprocessing.get_context("spawn").Process(target=target, args=(n,)) for n in (0, 1)]
        for rank in ranks: rank.start()
        for rank in ranks: rank.join()

    def test_spawn(): run(work)

    def test_programs():
        code = "import os; secret = 'program ' + os.environ['RANK']; breakpoint(); pass"
        ranks = [subprocess.Popen([sys.executable, "-c", code], env={**os.environ, "RANK": n}) for n in "01"]
        assert [rank.wait() for rank in ranks] == [0, 0]

    def test_a_debugger_with_its_own_input():
        code = "import pdb; pdb.set_trace(); pass"
        env = {**os.environ, "RANK": "0"}
        said = subprocess.check_output([sys.executable, "-c", code], input="p 6 * 7\\nc\\n", text=True, env=env)
        assert "42" in said

    def test_failure(): run(fail)
"""
MARKED = """
    import pytest, torch.distributed as dist

    @pytest.mark.ranks(2)
    @pytest.mark.timeout(3, func_only=True)
    def test_stops(world):
        secret = f"rank {world.rank} of two"
        if world.rank == 1:
            breakpoint()
        dist.barrier()

    @pytest.mark.ranks(2)
    def test_fails(world):
        secret = f"rank {world.rank} has failed"
        print("hello from", world.rank)
        assert world.rank == 0
        dist.barrier()
"""


@contextlib.contextmanager
def terminal(project, *args):
    env = {**project.env, "TERM": "dumb"}
    with pexpect.spawn(
        sys.executable, ["-m", *args], cwd=project.folder, env=env, timeout=PATIENCE, encoding="utf-8"
    ) as screen:
        screen.logfile_read = sys.stdout  # shown if the test fails
        yield screen


def ask_for_the_secret(screen, secret):
    screen.expect_exact("(Pdb)")
    screen.sendline("p secret")
    screen.expect_exact(repr(secret))
    screen.expect_exact("(Pdb)")


def exit_code(screen):
    screen.expect(pexpect.EOF)
    return screen.wait()


@pytest.mark.slow
def test_debug_rank_reaches_the_ranks_that_a_test_starts(project):
    project.write("test_a.py", STARTS_RANKS)
    with terminal(
        project, "ci_lib", "test", "--debug-rank", "1", "--timeout", "0.1", "--", "--pdb"
    ) as screen:
        ask_for_the_secret(screen, "rank 1 of a spawn")
        screen.sendline("n")  # a step keeps the terminal
        for secret in ("rank 1 of a spawn", "program 1", "rank 1 has failed"):
            ask_for_the_secret(screen, secret)
            screen.sendline("c")
        screen.expect_exact("3 passed, 1 failed")
        assert "(Pdb)" not in screen.before
        assert exit_code(screen) == 1


@pytest.mark.slow
def test_a_breakpoint_under_plain_pytest_outlasts_the_time_limit(project):
    project.write("test_a.py", MARKED)
    with terminal(project, "pytest", "-k", "stops") as screen:
        screen.expect_exact("rank 1 of test_a.py::test_stops has the terminal")
        ask_for_the_secret(screen, "rank 1 of two")
        screen.sendline("!import time; time.sleep(4)")
        screen.sendline("c")
        screen.expect_exact("1 passed")
        assert exit_code(screen) == 0


@pytest.mark.slow
def test_post_mortem_under_plain_pytest_is_in_the_rank_that_fails(project):
    project.write("test_a.py", MARKED)
    with terminal(project, "pytest", "-k", "fails", "--pdb", "-s") as screen:
        screen.expect_exact("assert 1 == 0")
        ask_for_the_secret(screen, "rank 1 has failed")
        screen.sendline("c")
        screen.expect_exact("rank 1: assert 1 == 0 (test_a.py:15)")
        assert exit_code(screen) == 1
