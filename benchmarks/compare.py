"""Runs a suite under plain pytest and under ci-lib, in turns, and compares their verdicts and their times."""

import ctypes
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ET
from dataclasses import dataclass, field, replace
from pathlib import Path

ALIKE = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RES_OPTIONS": "attempts:0",  # or pytest's ranks would each ask the name server, which may stall
    "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),
}
PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Suite:
    folder: Path
    paths: list
    options: list = field(default_factory=list)  # for pytest
    env: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    wall: float
    cpu: float
    verdicts: dict
    output: str


def measure(command, suite, junit):
    """The CPU time is that of the whole process tree, orphans included."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    env = {**os.environ, **ALIKE, **suite.env}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        cpu, started = cpu_of_children(), time.perf_counter()
        subprocess.run(command, cwd=suite.folder, env=env, stdout=output, stderr=output, check=False)
        wall = time.perf_counter() - started
        while has_children():
            os.wait()
        output.seek(0)
        return Run(wall, cpu_of_children() - cpu, verdicts(junit), output.read())


def cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def has_children():
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def verdicts(junit):
    found = {}
    for case in ET.parse(junit).iter("testcase") if junit.exists() else ():
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        # pytest gives no class to a file that it cannot collect.
        found[case.get("classname") or case.get("name"), case.get("name")] = outcome
    return found


def under_pytest(suite):
    with tempfile.TemporaryDirectory() as scratch:
        junit = Path(scratch, "junit.xml")
        words = ["-p", "no:ci_lib", "-q", f"--junitxml={junit}", *suite.paths, *suite.options]
        return measure([sys.executable, "-m", "pytest", *words], suite, junit)


def under_ci_lib(suite, flags=()):
    """With no history: the results folder is new."""
    with tempfile.TemporaryDirectory() as scratch:
        junit = Path(scratch, "junit.xml")
        words = [
            *suite.paths,
            *flags,
            "--results",
            f"{scratch}/results",
            "--junit",
            junit,
            "--",
            *suite.options,
        ]
        shutil.rmtree(suite.folder / ".pytest_cache", ignore_errors=True)
        return measure([sys.executable, "-m", "ci_lib", "test", *words], suite, junit)


def compare(name, suite, rounds):
    """The medians of pytest and of ci-lib. Exits if a verdict differs."""
    write_bytecode(suite)
    theirs, ours = [], []
    for _ in range(rounds):  # in turns, so that a change in the machine's load hits both alike
        theirs.append(under_pytest(suite))
        ours.append(under_ci_lib(suite))
        if why := difference(theirs[-1], ours[-1]):
            sys.exit(f"{name}: {why}")
    return median(theirs), median(ours)


def write_bytecode(suite):
    under_pytest(replace(suite, options=[*suite.options, "--collect-only"]))


def difference(theirs, ours):
    if theirs.verdicts and ours.verdicts == theirs.verdicts:
        return ""
    differing = sorted(set(ours.verdicts.items()) ^ set(theirs.verdicts.items()))
    return f"the verdicts differ: {differing[:20]}\n{ours.output[-5000:]}"


def median(runs):
    wall, cpu = (statistics.median(getattr(run, kind) for run in runs) for kind in ("wall", "cpu"))
    return Run(wall, cpu, runs[-1].verdicts, runs[-1].output)
