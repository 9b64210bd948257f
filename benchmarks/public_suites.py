"""CPU time and verdicts of other projects' suites, against plain pytest, with no flags and no history.

Usage: python benchmarks/public_suites.py FOLDER [--rounds N] [SUITE ...]
FOLDER holds a checkout for each table of public_suites.toml, and this Python can run their tests.

A suite's floor is the CPU time that no runner could save: each module imported once, and the tests' own work. Both
are measured inside plain pytest's processes. What is not seen there, such as a killed process, only lowers the floor.
"""

import argparse
import json
import os
import statistics
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import tomllib
from compare import Suite, compare


def floor_of(log, rounds):
    """Return the seconds of the imports, with each module counted once, and of the rest."""
    processes = [json.loads(line) for line in log.read_text().splitlines()]
    by_module = defaultdict(list)
    for process in processes:
        for module, seconds in process["imports"].items():
            by_module[module].append(seconds)
    work = sum(process["total"] - sum(process["imports"].values()) for process in processes)
    return sum(map(statistics.median, by_module.values())), work / rounds


def measure(name, suite, rounds):
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "times")
        path = [
            str(Path(__file__).with_name("import_times")),
            suite.env.get("PYTHONPATH", os.getenv("PYTHONPATH")),
        ]
        env = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "IMPORT_TIMES": str(log)}
        return *compare(name, suite, rounds, env), *floor_of(log, rounds)


def main():
    selections = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", metavar="SUITE", default=list(selections))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    ratios = []
    for name in args.suites:
        theirs, ours, imports, work = measure(
            name, Suite(args.folder / name, **selections[name]), args.rounds
        )
        ratios.append(theirs.cpu / ours.cpu)
        print(
            f"{name:14} CPU {theirs.cpu:6.1f} s, {ours.cpu:5.1f} s: {ratios[-1]:4.1f}x   "
            f"floor {imports:4.1f} s of imports + {work:5.1f} s of work: {theirs.cpu / (imports + work):4.1f}x   "
            f"wall {theirs.wall:6.1f} s, {ours.wall:5.1f} s: {theirs.wall / ours.wall:4.1f}x   "
            f"{dict(Counter(ours.verdicts.values()))}",
            flush=True,
        )
    print(f"median {statistics.median(ratios):.1f}x, worst {min(ratios):.1f}x")


if __name__ == "__main__":
    main()
