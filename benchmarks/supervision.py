"""What supervision costs, and how busy it keeps the chips. Needs the stand-in: python -m tests.standin

Usage: python -m benchmarks.supervision [packing|verdict|scale|idle|help ...]
"""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests import standin
from tests.support import Project, wait_until

SLEEPERS = """
    import os, time, pytest
    @pytest.mark.parametrize("seconds", [pytest.param(s, marks=pytest.mark.ranks(n)) for n, s in {tests}])
    def test_sleep(seconds):
        started = time.time()
        time.sleep(seconds)
        with open(os.environ["SCRATCH"] + "/slept", "a") as file:
            print(started, time.time(), file=file)
"""
PASSING = """
    import pytest, torch
    @pytest.mark.ranks(2)
    @pytest.mark.parametrize("n", range({count}))
    def test_n(n): torch.distributed.all_reduce(torch.ones(1))
"""


def finish(process):
    assert process.wait() == 0, process.log.read_text()


def packing(project):
    """The share of chip time spent inside test bodies, from the first body's start to the last one's end."""
    dice = random.Random(1)
    sizes = [1] * 24 + [2] * 12 + [4] * 6 + [8] * 3
    dice.shuffle(sizes)
    project.write("test_sleep.py", SLEEPERS.format(tests=[(n, round(dice.uniform(4, 12), 2)) for n in sizes]))
    env = {**standin.environment(chips=8), "CI_LIB_LOCKS": str(project.scratch / "locks")}
    for record in ("without", "with"):
        started = time.time()
        finish(project.start("test", "test_sleep.py", env=env))
        whole = time.time() - started
        spans = [
            tuple(map(float, line.split())) for line in (project.scratch / "slept").read_text().splitlines()
        ]
        (project.scratch / "slept").unlink()
        busy, span = sum(end - start for start, end in spans) / 8, max(e for _, e in spans) - min(spans)[0]
        print(
            f"chips busy {record} recorded durations: {busy / span:.1%} ({busy / whole:.1%} of the whole command)"
        )


def verdict(project):
    project.write(
        "test_fail.py",
        """
        import os, signal, threading, time, pytest
        @pytest.mark.ranks(4)
        def test_fail(world):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if world.rank == 1:
                open(os.environ["SCRATCH"] + "/failed", "w").write(str(time.time()))
                raise ValueError
            threading.Event().wait()
        """,
    )
    delays = []
    for _ in range(5):
        process = project.start("test", "test_fail.py")
        wait_until(lambda process=process: "FAIL" in process.log.read_text())
        delays.append(time.time() - float((project.scratch / "failed").read_text()))
        process.wait()
    print(f"from a failure to its verdict, with three peers stuck: at most {max(delays):.2f} s")


def supervisors(process):
    """The command and the runner."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return [process.pid, *map(int, wait_until(lambda: children.read_text().split()))]


def scale(project):
    seconds = {}
    for count in (100, 1000):
        project.write("test_n.py", PASSING.format(count=count))
        started = time.perf_counter()
        process = project.start("test", "test_n.py", "--jobs", "1")
        pids, peaks, files = supervisors(process), [0, 0], []
        with contextlib.suppress(OSError, IndexError):
            while True:
                statuses = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
                peaks = [int(status.partition("VmHWM:")[2].split()[0]) / 1024 for status in statuses]
                files.append(sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids))
                time.sleep(0.25)
        finish(process)
        seconds[count] = time.perf_counter() - started
        halves = max(files[: len(files) // 2]), max(files[len(files) // 2 :])
        print(
            f"{count} tests: {seconds[count]:.1f} s; peak memory {peaks[0]:.0f} MB in the command and "
            f"{peaks[1]:.0f} MB in the runner; at most {halves[0]}, then {halves[1]} open files"
        )
    print(f"1000 tests cost {seconds[1000] / seconds[100]:.1f} times what 100 do")


def idle(project):
    project.write("test_sleep.py", SLEEPERS.format(tests=[(2, 15)]))
    process = project.start("test", "test_sleep.py")
    wait_until(lambda: "collected" in process.log.read_text())
    time.sleep(2)

    def nanoseconds():
        return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in supervisors(process))

    before = nanoseconds()
    time.sleep(10)
    print(f"CPU used while waiting: {(nanoseconds() - before) / 1e10:.3%} of a core")
    finish(process)


def help_time(project):
    times = []
    for _ in range(11):
        started = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("ci-lib"), "--help"], check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    print(f"ci-lib --help: {statistics.median(times):.3f} s")


if __name__ == "__main__":
    parts = {"packing": packing, "verdict": verdict, "scale": scale, "idle": idle, "help": help_time}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder, contextlib.closing(Project(Path(folder))) as project:
            parts[name](project)
