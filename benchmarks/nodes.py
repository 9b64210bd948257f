"""What spanning nodes costs. All nodes are processes of this machine, and meet over loopback.

Usage: python -m benchmarks.nodes [cost|growth ...]
"""

import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.nodes.hosts import Hosts
from tests.support import wait_until

TESTS, ROUNDS, COMMANDS = 100, 3, 200
PASSING = f"""
    import pytest, torch
    @pytest.mark.ranks
    @pytest.mark.parametrize("n", range({TESTS}))
    def test_n(n): torch.distributed.all_reduce(torch.ones(1))
"""


def start(hosts, *args):
    return hosts.start(*args) if len(hosts) > 1 else [hosts[0].start(*args, "--jobs", "1")]


def finish(processes):
    for process in processes:
        assert process.wait() == 0, process.log.read_text()


@contextlib.contextmanager
def some_hosts(count):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        yield Hosts(Path(folder), count, stack)


def seconds(count, *flags):
    """Of one test, from the first verdict to the last, and of the whole command."""
    with some_hosts(count) as hosts:
        hosts.write("test_n.py", PASSING)
        began = time.perf_counter()
        processes = start(hosts, "test", "test_n.py", *flags)
        times = []
        for verdicts in (1, TESTS):
            wait_until(lambda verdicts=verdicts: processes[0].log.read_text().count("PASS") >= verdicts)
            times.append(time.perf_counter())
        finish(processes)
        return (times[1] - times[0]) / (TESTS - 1), time.perf_counter() - began


def cost():
    for flags in (("--ranks", "2"), ("--ranks", "4"), ("--ranks", "2", "--reuse")):
        rounds = [(*seconds(1, *flags), *seconds(2, *flags)) for _ in range(ROUNDS)]
        one, whole_one, two, whole_two = map(statistics.median, zip(*rounds))
        print(
            f"{' '.join(flags)}: a test takes {one * 1000:.1f} ms on one node and {two * 1000:.1f} ms on two "
            f"({two / one:.2f}x); the command {whole_one:.1f} s and {whole_two:.1f} s ({whole_two / whole_one:.2f}x)"
        )


def cpu_seconds(process):
    """Of a node's command and its supervisor, with all their threads."""
    pids = [process.pid, *Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]
    files = (file for pid in pids for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def growth():
    """Commands that do nothing, one rank on each node, so that only supervision is left."""
    for count in (2, 4, 8, 16):
        with some_hosts(count) as hosts:
            hold = 'touch "$SCRATCH/{0}"; until [ -e "$SCRATCH/after-{0}" ]; do sleep 0.2; done'.format
            commands = [hold("first"), *(f"true {number}" for number in range(COMMANDS)), hold("last")]
            hosts.write(
                "pipelines/ci.yml", json.dumps({"version": 1, "suites": {"s": {"command": commands}}})
            )
            processes, readings = start(hosts, "run", "s"), []
            for mark in ("first", "last"):
                wait_until(lambda mark=mark: all((host.scratch / mark).exists() for host in hosts))
                readings.append(list(map(cpu_seconds, processes)))
                if mark == "last":
                    time.sleep(5)
                    readings.append(list(map(cpu_seconds, processes)))
                for host in hosts:
                    (host.scratch / f"after-{mark}").touch()
            finish(processes)
        first, *others = ((after - before) / COMMANDS * 1000 for before, after, _ in zip(*readings))
        print(
            f"{count:2} nodes: CPU for each test {first:.1f} ms on node 0, and {statistics.mean(others):.1f} ms on "
            f"each other; node 0 uses {(readings[2][0] - readings[1][0]) / 5:.1%} of a core while a test runs"
        )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("cost", "growth"):
        {"cost": cost, "growth": growth}[name]()
