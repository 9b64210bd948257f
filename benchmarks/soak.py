"""Thousands of gangs with random crashes, hangs and kills: every verdict must be right, and nothing left.

Faults that end a whole job get short jobs of their own. The full disk needs user namespaces.

Usage: python -m benchmarks.soak [GANGS [SEED]]
"""

import contextlib
import fcntl
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support import Project, wait_until

SUITE = """
    import atexit, contextlib, ctypes, multiprocessing, os, random, signal, subprocess, sys, threading, time, unittest
    import pytest, torch, torch.distributed as dist
    from ci_lib.linux import processes

    def forever(): threading.Event().wait()

    def in_child(target):
        child = multiprocessing.get_context("fork").Process(target=target)
        child.start()
        child.join()
        return child

    def skip_as_zero():
        try:
            raise unittest.SkipTest("in the child")
        except unittest.SkipTest:
            sys.exit(0)

    def unread_rank():
        join = "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)"
        subprocess.run([sys.executable, "-c", "import torch.distributed as d; " + join + "; 1 / 0"])

    class Endless:
        def __repr__(self): forever()

    def share(storage): raise OSError("cannot share")

    def full_disk():
        name = os.environ["TMPDIR"] + "/filling"
        with contextlib.suppress(OSError), open(name, "wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
        in_child(os.abort)
        os.remove(name)

    def supervisor(pid):
        is_it = "ci_lib.supervisor.main" in processes.command_line(pid)
        return pid if is_it else supervisor(processes.look_up(pid).parent)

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
        "xfail": lambda: pytest.xfail("known"),
        "late": lambda: (time.sleep(1.5), 1 / 0),
        "atexit": lambda: ctypes.CDLL(None).__cxa_atexit(ctypes.CDLL(None).abort, None, None),
        "skipcode": lambda: in_child(skip_as_zero),
        "crashskip": lambda: in_child(os.abort).exitcode and pytest.skip("unknown code"),
        "program": unread_rank,
        "format": lambda: share(Endless()),
        "disk": full_disk,
        "keeper": lambda: os.kill(os.getppid(), signal.SIGSTOP),
        "supervisor": lambda: os.kill(supervisor(os.getpid()), signal.SIGSTOP),
    }}
    WEIGHTS = [66, 3, 6, 6, 4, 1, 1, 3, 0.5, 1.5, 1, 2, 2, 1.5, 1, 0.5, 0, 0, 0]
    dice = random.Random({seed})

    def case(number):
        [fault] = dice.choices(list(FAULTS), WEIGHTS)
        if {fatal!r}:
            fault = {fatal!r} if number == {seed} % {gangs} else "none"
        size = dice.choice([2, 2, 3])
        marks = [pytest.mark.ranks(size), pytest.mark.timeout(3 if fault == "hang" else 120)]
        return pytest.param(number, fault, dice.randrange(size), marks=marks)

    @pytest.mark.parametrize("number, fault, culprit", [case(number) for number in range({gangs})])
    def test_gang(world, number, fault, culprit):
        dist.barrier()
        if world.rank == culprit:
            FAULTS[fault]()
        elif fault == "late":
            pytest.xfail("known")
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
    "xfail": ("skipped", "expected failure: known"),
    "late": ("failure", "rank {}: ZeroDivisionError"),
    "atexit": ("passed", ""),
    "atexit (exit)": ("error", "after its tests: rank {}: killed by SIGABRT"),
    "skipcode": ("skipped", "child skip_as_zero"),
    "crashskip": ("error", "child abort"),
    "program": ("failure", "rank 0 (pid"),
    "format": ("failure", "rank {}: OSError: cannot share"),
}
FATAL, FATAL_ROUNDS, FATAL_GANGS = ("disk", "keeper", "supervisor"), 4, 12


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


def run_job(project, gangs, seed, fatal=""):
    project.write("test_soak.py", SUITE.format(gangs=gangs, seed=seed, fatal=fatal))
    temporary = project.scratch / "tmp"
    env = {"TMPDIR": str(temporary), "CI_LIB_LOCKS": str(project.scratch / "locks")}
    env |= {"CI_LIB_ANSWER_TIMEOUT": "8"} if fatal else {}
    # What is left on that disk goes with it, so it is looked for here.
    script = (
        'mount -t tmpfs -o size=64m tmpfs "$0"; "$@"; code=$?; [ -z "$(ls -A "$0")" ] || code=99; exit $code'
    )
    under = ["unshare", "-rm", "sh", "-c", script, str(temporary)] if fatal == "disk" else []
    jobs = (
        "1" if fatal == "disk" else "4"
    )  # a neighbour's end would make room, and the death would be recorded
    flags = ("--backend", "gloo", "--jobs", jobs, "--grace", "4")
    with contextlib.redirect_stdout(None):
        return project.finish(
            project.start("test", "test_soak.py", *flags, env=env, under=under), patience=7200
        )


def wrong_verdicts(cases, faults):
    for name, case in cases.items():
        _, fault, culprit, suffix = re.fullmatch(r"(.*)-(\w+)-(\d)\](.*)", name).groups()
        faults[fault] += not suffix
        outcome, start = EXPECTED.get(fault + suffix, ("no case", ""))
        is_lost = fault == "atexit" and not suffix and f"{name} (exit)" not in cases
        if case.outcome != outcome or not case.message.startswith(start.format(culprit)) or is_lost:
            yield f"{name}: {case.outcome}: {case.text[:1500] or case.message}"


def wrong_endings(project, seed):
    """The machine is to blame, and no test. A death that could not be recorded is no pass."""
    for number, fatal in enumerate(FATAL * FATAL_ROUNDS):
        ran = run_job(project, FATAL_GANGS, seed + number, fatal)
        wait_until(lambda: not project.processes())
        if ran.code != 3 or any(
            "-disk-" in name and case.outcome != "error" for name, case in ran.cases.items()
        ):
            yield f"{fatal}: exit code {ran.code}\n{ran.output[-1500:]}"


def soak(project, gangs=5000, seed=1):
    temporary, locks, ports = project.scratch / "tmp", project.scratch / "locks", listening_ports()
    temporary.mkdir()
    started, faults = time.monotonic(), Counter()
    wrong = [*wrong_verdicts(run_job(project, gangs, seed).cases, faults), *wrong_endings(project, seed)]
    left = {
        "processes": project.processes(),
        "ports": sorted(listening_ports() - ports),
        "leases": list(held_locks(locks)),
        "temporary files": list(temporary.iterdir()),
    }
    print(f"{faults.total()} gangs: {dict(faults)}")
    print(f"and {len(FATAL) * FATAL_ROUNDS} jobs with a fatal fault, in {time.monotonic() - started:.0f} s")
    print(f"{len(wrong)} wrong verdicts", *wrong[:10], sep="\n")
    print("left behind:", {kind: found for kind, found in left.items() if found} or "nothing")
    return faults.total() == gangs and not wrong and not any(left.values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Project(Path(folder))) as project:
        sys.exit(0 if soak(project, *map(int, sys.argv[1:])) else 1)
