"""Whole-command wall time of 100 two-rank all-reduce tests, one gang at a time, beside the peers.

Usage: python benchmarks/startup.py [--tests N] [--rounds N] [WAY ...]
"""

import argparse
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

ALIKE = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # whatever else is installed here
    "RES_OPTIONS": "attempts:0",  # or the peers' ranks would each ask the name server, which may stall
}
PYTEST = ["-m", "pytest", "-q"]
OURS = ["-m", "ci_lib", "test", "--backend", "gloo", "--jobs", "1"]
WAYS = {
    "fresh": [*OURS, "marked.py"],
    "reuse": [*OURS, "marked.py", "--reuse"],
    "unchanged": [*OURS, "spawned.py"],
    "floor": ["floor.py"],
    "torchrun": [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        *PYTEST,
        "every_rank.py",
    ],
    "MultiProcContinuousTest": [*PYTEST, "torch_continuous.py"],
    "mp.spawn": [*PYTEST, "spawned.py"],
    "MultiProcessTestCase": [*PYTEST, "torch_fresh.py"],
}
RECORDING = ("fresh", "reuse", "unchanged")
WAYS |= {f"{way}-unrecorded": [*WAYS[way], "--ignore-collectives"] for way in RECORDING}
# Ours, the peer, and how many times faster ours should be.
TARGETS = [
    ("fresh", "mp.spawn", 30),
    ("fresh", "MultiProcessTestCase", 50),
    ("fresh", "floor", 1 / 1.4),
    ("reuse", "torchrun", 1.25),
    ("reuse", "MultiProcContinuousTest", 2),
    ("unchanged", "mp.spawn", 12),
    *((way, f"{way}-unrecorded", 1 / 1.1) for way in RECORDING),
]
TAKE_MINUTES = ("mp.spawn", "MultiProcessTestCase")  # so they run once


def measure(way, folder, tests):
    env = {**os.environ, **ALIKE, "TESTS": str(tests)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *WAYS[way]], cwd=folder, env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode or f"{tests} passed" not in done.stdout:
        sys.exit(f"{way} did not pass {tests} tests:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", metavar="WAY", default=list(WAYS), help=", ".join(WAYS))
    parser.add_argument("--tests", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {version('torch')}")
    times = {way: [] for way in args.ways}
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(Path(__file__).with_name("peers"), Path(scratch, "peers"))
        # In turns, so that a change in the machine's load hits all alike.
        for turn in range(1, args.rounds + 1):
            for way, seconds in times.items():
                if way not in TAKE_MINUTES or turn == (args.rounds + 1) // 2:
                    seconds.append(measure(way, folder, args.tests))
                    print(f"round {turn}: {way} {seconds[-1]:.2f} s", file=sys.stderr)
    medians = {way: statistics.median(seconds) for way, seconds in times.items()}
    for way, seconds in times.items():
        print(
            f"{way:24} {medians[way]:7.2f} s  (from {min(seconds):.2f} to {max(seconds):.2f}, {len(seconds)} runs)"
        )
    for ours, peer, target in TARGETS:
        if ours in medians and peer in medians:
            ratio = medians[peer] / medians[ours]
            figure = (
                f"{ratio:.2f}x faster (target {target})"
                if target > 1
                else f"{1 / ratio:.2f}x its time (target {1 / target:.1f})"
            )
            print(f"{ours:10} against {peer:24} {figure}{'' if ratio >= target else '  MISSED'}")


if __name__ == "__main__":
    main()
