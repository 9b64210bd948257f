"""Three everyday commands under plain pytest and under `ci-lib test`, each run again after a first, unmeasured run.

Usage: python benchmarks/against_pytest.py [--rounds N] [CASE ...]
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

CASES = {
    "marked": """
        import pytest, torch

        @pytest.mark.ranks(2)
        def test_sum(world):
            tensor = torch.ones(4)
            torch.distributed.all_reduce(tensor)
            assert tensor.tolist() == [2.0] * 4
    """,
    "compile": """
        import torch

        def test_compile():
            x = torch.arange(64.0)
            torch.testing.assert_close(torch.compile(lambda x: x.sin() * 2 + 1)(x), x.sin() * 2 + 1)
    """,
    # A loader whose iterator is dropped while its workers still have batches queued.
    "queued": """
        import torch, torch.multiprocessing as mp

        def load(queue, is_done):
            for _ in range(4):
                queue.put(torch.ones(8))
            is_done.wait()

        def test_first_batch():
            queue, is_done = mp.Queue(), mp.Event()
            workers = [mp.Process(target=load, args=(queue, is_done), daemon=True) for _ in range(2)]
            for worker in workers:
                worker.start()
            assert queue.get().sum() == 8
            is_done.set()
            for worker in workers:
                worker.join(5)
    """,
}
WAYS = {"pytest": ["-m", "pytest", "-q", "test_a.py"], "ci-lib": ["-m", "ci_lib", "test", "test_a.py"]}


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(way, folder):
    """Return the wall time, and the CPU time of the whole process tree."""
    env = {**os.environ, "TMPDIR": f"{folder}/{way}", "CI_LIB_KERNELS": f"{folder}/kernels"}
    env.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")  # whatever else is installed here
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    os.makedirs(env["TMPDIR"], exist_ok=True)
    words = [sys.executable, *WAYS[way], *(["-p", "ci_lib"] if way == "pytest" else [])]
    started, used = time.perf_counter(), cpu_seconds()
    done = subprocess.run(
        words, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode or "1 passed" not in done.stdout:
        sys.exit(f"{way} did not pass:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return time.perf_counter() - started, cpu_seconds() - used


def compare(case, rounds):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "conftest.py").write_text("import torch\n")
        Path(folder, "test_a.py").write_text(textwrap.dedent(CASES[case]))
        # In turns, so that a change in the machine's load hits both alike.
        first, *turns = [{way: measure(way, folder) for way in WAYS} for _ in range(1 + rounds)]
    for index, clock in enumerate(("wall", "CPU")):
        plain, ours = (statistics.median(turn[way][index] for turn in turns) for way in WAYS)
        print(
            f"{case:8} {clock:4}  pytest {plain:5.2f} s  ci-lib {ours:5.2f} s  ratio {plain / ours:.2f}"
            f"  (first runs: {first['pytest'][index]:.1f} s and {first['ci-lib'][index]:.1f} s)",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for case in args.cases:
        compare(case, args.rounds)


if __name__ == "__main__":
    main()
