"""`ci-lib test --watch`: the time from a save to a two-rank verdict, and its verdicts against those of cold runs.

Usage: python -m benchmarks.watch [--edits N] [--seed N] [--saves N]
Run it from the repository's root, since it shares its edits with the tests.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import Project
from tests.watch_mode import edits, watcher

TEST = """
    import pytest
    import torch
    import torch.distributed as dist

    import model


    @pytest.mark.ranks(2)
    def test_sum(world):
        total = torch.ones(4) * model.scale()
        dist.all_reduce(total)
        assert total.tolist() == [2.0] * 4
"""


@contextlib.contextmanager
def new_project():
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Project(Path(folder))) as project:
        for name in ("PYTHONDONTWRITEBYTECODE", "CI_LIB_TEST_TIMER_SCALE"):
            project.env.pop(name, None)
        yield project


def start(project, *flags):
    command = [sys.executable, "-m", "ci_lib", "test", "test_sum.py", *flags]
    return subprocess.Popen(command, cwd=project.folder, env=project.env, stdout=subprocess.PIPE, text=True)


def read_until(process, *starts):
    for line in process.stdout:
        if line.startswith(starts):
            return line
    sys.exit(f"ci-lib ended before it printed {starts}")


def cpu_of_tree(process):
    top = psutil.Process(process.pid)
    return sum(sum(each.cpu_times()[:4]) for each in (top, *top.children(recursive=True)))


def new_command(project, verdict):
    """Return its wall time and its CPU time."""
    cpu, started = sum(os.times()[2:4]), time.perf_counter()
    with start(project, "--results", str(project.scratch / "results")) as process:
        assert read_until(process, "PASS", "FAIL", "ERROR").startswith(verdict)
        process.stdout.read()
    return time.perf_counter() - started, sum(os.times()[2:4]) - cpu


def measure(saves):
    """Each save turns the verdict round, so no old result can pass for a new one."""
    warm, new = [], []
    with new_project() as project:
        model = project.write("model.py", "def scale():\n    return 1\n")
        project.write("test_sum.py", TEST)
        new_command(project, "PASS")  # for the bytecode and the history
        with start(project, "--watch") as watch:
            read_until(watch, watcher.WAITING)
            for number in range(saves):  # in turns, so that a change in the machine's load hits both alike
                verdict = "PASS" if number % 2 else "FAIL"
                cpu, started = cpu_of_tree(watch), time.perf_counter()
                watcher.by_rename(model, f"def scale():\n    return {number % 2}\n")
                assert read_until(watch, "PASS", "FAIL", "ERROR").startswith(verdict)
                to_verdict = time.perf_counter() - started
                read_until(watch, "test: ")
                to_summary = time.perf_counter() - started
                read_until(watch, watcher.WAITING)
                warm.append((to_verdict, to_summary, cpu_of_tree(watch) - cpu))
                new.append(new_command(project, verdict))
            watch.send_signal(signal.SIGINT)
            watch.stdout.read()
    to_verdict, to_summary, cpu = map(statistics.median, zip(*warm))
    new_wall, new_cpu = map(statistics.median, zip(*new))
    print(f"a new command            {new_wall:5.2f} s,  CPU {new_cpu:5.2f} s")
    print(f"a save, to the verdict   {to_verdict:5.2f} s: 1/{new_wall / to_verdict:.1f} of that")
    print(f"a save, to the summary   {to_summary:5.2f} s: 1/{new_wall / to_summary:.1f} of that")
    print(f"a whole round's CPU time {cpu:5.2f} s: 1/{new_cpu / cpu:.1f} of that", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=7, help="to time")
    parser.add_argument("--edits", type=int, default=200, help="to compare")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if args.saves:
        measure(args.saves)
    if args.edits:
        with new_project() as project, open(os.devnull, "w") as nothing, contextlib.redirect_stdout(nothing):
            compared = edits.compare(project, args.seed, args.edits)
        print(
            f"{args.edits} edits, of which {compared.changes} changed a verdict: {len(compared.differences)} differ "
            f"from the cold runs of their {compared.cold_runs} distinct states"
        )
        sys.exit("\n".join(compared.differences) or None)


if __name__ == "__main__":
    main()
