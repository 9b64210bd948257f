"""Thousands of gangs with random crashes, hangs and kills: every verdict must be right, and nothing left.

Usage: python -m benchmarks.soak [GANGS [SEED]]
"""

import contextlib
import fcntl
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support import Project

SUITE = """
    import ctypes, os, random, signal, subprocess, threading, pytest, torch, torch.distributed as dist

    def forever(): threading.Event().wait()

    FAULTS = {{
        "none": lambda: None,
        "raise": lambda: 1 / 0,
        "segfault": lambda: ctypes.string_at(0),
        "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "exit": lambda: os._exit(0),
        "hang": forever,
        "skip": lambda: pytest.skip("alone"),
        "leak": lambda: subprocess.Popen(["sleep", "600"], start_new_session=True),
        "parent": lambda: (os.kill(os.getppid(), signal.SIGKILL), forever()),
    }}
    dice = random.Random({seed})

    def case(number):
        [fault] = dice.choices(list(FAULTS), [72, 3, 7, 7, 5, 1, 1, 3.5, 0.5])
        size = dice.choice([2, 2, 3])
        marks = [pytest.mark.ranks(size), pytest.mark.timeout(3 if fault == "hang" else 120)]
        return pytest.param(number, fault, dice.randrange(size), marks=marks)

    @pytest.mark.parametrize("number, fault, culprit", [case(number) for number in range({gangs})])
    def test_gang(world, number, fault, culprit):
        dist.barrier()
        if world.rank == culprit:
            FAULTS[fault]()
        tensor = torch.ones(1)
        dist.all_reduce(tensor)
        assert tensor.item() == world.size
"""
# The outcome, and how the message starts.
EXPECTED = {
    "none": ("passed", ""),
    "leak": ("passed", ""),
    "raise": ("failure", "rank {}: ZeroDivisionError"),
    "segfault": ("error", "rank {}: killed by SIGSEGV"),
    "kill": ("error", "rank {}: killed by SIGKILL"),
    "exit": ("error", "rank {}: exited with code 0"),
    "hang": ("error", "rank {}: timed out"),
    "skip": ("failure", "rank {} skipped (alone) and left"),
    "parent": ("error", "rank "),
}


def held_locks(folder):
    for path in folder.iterdir():
        with path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield path.name


def listening_ports():
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = (row.split() for table in tables if table.exists() for row in table.read_text().splitlines()[1:])
    return {row[1] for row in rows if row[3] == "0A"}


def soak(project, gangs=5000, seed=1):
    project.write("test_soak.py", SUITE.format(gangs=gangs, seed=seed))
    temporary, locks, ports = project.scratch / "tmp", project.scratch / "locks", listening_ports()
    temporary.mkdir()
    started = time.monotonic()
    env = {"TMPDIR": str(temporary), "CI_LIB_LOCKS": str(locks)}
    process = project.start("test", "test_soak.py", "--backend", "gloo", "--jobs", "4", env=env)
    with contextlib.redirect_stdout(None):
        cases = project.finish(process, patience=7200).cases

    faults, wrong = Counter(), []
    for name, case in cases.items():
        _, fault, culprit = name.rstrip("]").split("-")
        faults[fault] += 1
        outcome, start = EXPECTED[fault]
        if case.outcome != outcome or not case.message.startswith(start.format(culprit)):
            wrong.append(f"{name}: {case.outcome}: {case.text[:1500]}")
    left = {
        "processes": project.processes(),
        "ports": sorted(listening_ports() - ports),
        "leases": list(held_locks(locks)),
        "temporary files": list(temporary.iterdir()),
    }
    print(f"{len(cases)} gangs in {time.monotonic() - started:.0f} s: {dict(faults)}")
    print(f"{len(wrong)} wrong verdicts", *wrong[:10], sep="\n")
    print("left behind:", {kind: found for kind, found in left.items() if found} or "nothing")
    return len(cases) == gangs and not wrong and not any(left.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Project(Path(folder))) as project:
        sys.exit(0 if soak(project, *map(int, sys.argv[1:])) else 1)
