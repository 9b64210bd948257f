"""CPU time and verdicts of other projects' suites, against plain pytest, with no flags and no history.

Usage: python benchmarks/public_suites.py FOLDER [--rounds N] [SUITE ...]
FOLDER holds a checkout for each table of public_suites.toml, and this Python can run their tests.
"""

import argparse
import statistics
from collections import Counter
from pathlib import Path

import tomllib
from compare import Suite, compare


def main():
    selections = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", metavar="SUITE", default=list(selections))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    ratios = []
    for name in args.suites:
        theirs, ours = compare(name, Suite(args.folder / name, **selections[name]), args.rounds)
        ratios.append(theirs.cpu / ours.cpu)
        print(
            f"{name:14} CPU {theirs.cpu:6.1f} s, {ours.cpu:5.1f} s: {ratios[-1]:4.1f}x   "
            f"wall {theirs.wall:6.1f} s, {ours.wall:5.1f} s: {theirs.wall / ours.wall:4.1f}x   "
            f"{dict(Counter(ours.verdicts.values()))}",
            flush=True,
        )
    print(f"median {statistics.median(ratios):.1f}x, worst {min(ratios):.1f}x")


if __name__ == "__main__":
    main()
