"""CPU time and verdicts of other projects' suites, against plain pytest, with no flags and no history.

Usage: python benchmarks/public_suites.py FOLDER [--rounds N] [--keep FOLDER] [--only-pytest] [SUITE ...]
FOLDER holds a checkout for each table of public_suites.toml, and this Python can run their tests. Without names, it
runs the selections. A whole suite takes long, and runs only if it is named.

A suite's floor is the CPU time that no runner could save: each module imported once, and the tests' own work. Both
are measured inside plain pytest's processes. What is not seen there, such as a killed process, only lowers the floor.

Its exact floor also keeps the rule that a warm process means what a cold one means. Children have two hash seeds, so
they need two imports of each module. They can share with the test process only the base, such as torch.
"""

import argparse
import contextlib
import functools
import json
import os
import pickle
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import tomllib
from compare import Suite, difference, median, under_ci_lib, under_pytest, write_bytecode

START = "(the interpreter's start)"  # which a fork does not have
SESSIONS_MODULE = "_pytest.setuponly"  # which `import pytest` alone does not import


@functools.cache
def base_packages():
    """Return the packages that come with torch, its compiler and pytest."""
    code = "import sys, filelock, pytest, torch._dynamo; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    return {START, *sys.stdlib_module_names, *(module.partition(".")[0] for module in modules)}


def floor_of(log):
    """Return the seconds of importing each module once, of the rest, and of the further imports of the exact floor."""
    processes = [json.loads(line) for line in log.read_text().splitlines()]
    by_module = defaultdict(list)
    for process in processes:
        for module, seconds in process["imports"].items():
            by_module[module].append(seconds)
    work = sum(process["total"] - sum(process["imports"].values()) for process in processes)
    once = {module: statistics.median(seconds) for module, seconds in by_module.items()}
    interpreters = [process["imports"] for process in processes if START in process["imports"]]
    of_session = next(imports for imports in interpreters if SESSIONS_MODULE in imports)
    again = 0.0
    for module, count in Counter(module for imports in interpreters for module in imports).items():
        has_third = module in of_session and module.partition(".")[0] not in base_packages()
        again += once[module] * (min(count, 2 + has_third) - 1)
    return sum(once.values()), work, again


@contextlib.contextmanager
def timed_imports(log):
    """Give the variables with which this Python times its imports. A .pth file does it, as tests replace PYTHONPATH."""
    hook = Path(sysconfig.get_path("purelib"), f"import-times-{os.getpid()}.pth")
    folder = str(Path(__file__).resolve().parent)
    load = f"sys.path.append({folder!r}) or __import__('import_times') and sys.path.remove({folder!r})"
    hook.write_text(f"import os, sys; os.getenv('IMPORT_TIMES') == {str(log)!r} and ({load})\n")
    try:
        yield {"IMPORT_TIMES": str(log)}
    finally:
        hook.unlink()


def pytest_side(suite, stem):
    """Return plain pytest's run and the floor. Both are kept in files, and a run that is there is not made again."""
    kept, log = Path(f"{stem}.run"), Path(f"{stem}.times")
    if not kept.exists():
        log.unlink(missing_ok=True)
        write_bytecode(suite)
        with timed_imports(log) as env:
            kept.write_bytes(pickle.dumps(under_pytest(replace(suite, env={**suite.env, **env}))))
    return pickle.loads(kept.read_bytes()), *floor_of(log)


def measure(name, suite, rounds, keep):
    """Print the suite's line. Return its ratio, or None if a verdict differs."""
    runs = []
    for number in range(rounds):  # in turns, so that a change in the machine's load hits both alike
        runs.append((*pytest_side(suite, keep / f"{name}.{number}"), under_ci_lib(suite)))
    theirs, *floor, ours = zip(*runs)
    why = next(filter(None, map(difference, theirs, ours)), "")
    theirs, ours = median(theirs), median(ours)
    imports, work, again = map(statistics.median, floor)
    print(
        f"{name:14} CPU {theirs.cpu:6.1f} s, {ours.cpu:5.1f} s: {theirs.cpu / ours.cpu:4.1f}x   "
        f"floor {imports:4.1f} s of imports + {work:5.1f} s of work: {theirs.cpu / (imports + work):4.1f}x   "
        f"exact floor + {again:4.1f} s: {theirs.cpu / (imports + work + again):4.1f}x   "
        f"wall {theirs.wall:6.1f} s, {ours.wall:5.1f} s: {theirs.wall / ours.wall:4.1f}x   "
        f"{dict(Counter(ours.verdicts.values()))} {why}",
        flush=True,
    )
    return None if why else theirs.cpu / ours.cpu


def main():
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    selections = [name for name, table in tables.items() if "whole" not in table]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", metavar="SUITE", default=selections)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--keep", type=Path, help="keep pytest's runs in this folder, and use those that it has"
    )
    parser.add_argument("--only-pytest", action="store_true", help="only fill that folder")
    args = parser.parse_intermixed_args()
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        keep = Path(args.keep or scratch).resolve()
        keep.mkdir(exist_ok=True)
        for name in args.suites:
            suite = Suite(args.folder / tables[name].pop("whole", name), **tables[name])
            if args.only_pytest:
                for number in range(args.rounds):
                    pytest_side(suite, keep / f"{name}.{number}")
            else:
                ratios.append(measure(name, suite, args.rounds, keep))
    if None in ratios:
        sys.exit("some verdicts differ")
    if ratios:
        print(f"median {statistics.median(ratios):.1f}x, worst {min(ratios):.1f}x")


if __name__ == "__main__":
    main()
