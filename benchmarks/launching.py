"""The CPU time of `kit.launch` against other ways to get two ranks, and the cost of measuring peak memory.

Usage: python benchmarks/launching.py [TESTS]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ci_lib.peak_memory import meter

HEAD = """
import pytest, torch, torch.distributed as dist, torch.multiprocessing as mp
from ci_lib import kit

def all_reduce(world=None):
    dist.all_reduce(torch.ones(1))

def join_and_reduce(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    all_reduce()
    dist.destroy_process_group()

@pytest.mark.parametrize("number", range(TESTS))
"""
WAYS = {
    "marked": "@pytest.mark.ranks(2)\ndef test_it(number): all_reduce()",
    "kit.launch": "def test_it(number): kit.launch(all_reduce, ranks=2)",
    "mp.spawn": "def test_it(number, tmp_path): mp.spawn(join_and_reduce, [tmp_path / 'store'], 2)",
}


def cpu_seconds(test, count):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_way.py").write_text(HEAD.replace("TESTS", str(count)) + test)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", "ci_lib", "test", "test_way.py", "--jobs", "1"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cost_of_measuring(rounds=2000):
    import torch  # noqa: F401  a rank has it

    started = time.process_time()
    for _ in range(rounds):
        meter.begin()
        meter.read(0)
    return (time.process_time() - started) / rounds


if __name__ == "__main__":
    tests = int(sys.argv[1]) if sys.argv[1:] else 30
    seconds = {way: cpu_seconds(test, tests) for way, test in WAYS.items()}
    for way, taken in seconds.items():
        print(
            f"{tests} tests, {way}: {taken:.1f} s of CPU, {taken / seconds['marked']:.2f} times the marked ones'"
        )
    print(f"measuring the host's peak: {cost_of_measuring() * 1e6:.0f} µs for each rank and test")
