"""What recording collectives costs: for a call, for a DDP loop, in memory, and in `stopwatch` figures.

Usage: python benchmarks/collectives.py [--calls N]
For the first two, the ways take turns inside one pair of ranks.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import ALIKE

TESTS = """
import contextlib, json, os, statistics, time
from pathlib import Path
import pytest, torch, torch.distributed as dist
from ci_lib.collectives.patch import paused

pytestmark = pytest.mark.ranks(2)

def report(world, **figures):
    if world.rank == 0:
        with open(os.environ["FIGURES"], "a") as file:
            print(json.dumps(figures), file=file)

@contextlib.contextmanager
def hook(seen):
    'The bare hook keeps what it sees in a list. Without a list, it only passes each call on.'
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    op, library = torch.ops.c10d.allreduce_.default, torch.library.Library("c10d", "IMPL")
    def kernel(keys, *args):
        if seen is not None:
            seen.append((args[0][0].dtype, args[0][0].shape, dist.ProcessGroup.unbox(args[1]).group_name, args[2].op()))
        return op.redispatch(keys & below, *args)
    with paused():
        library.impl("allreduce_", kernel, "BackendSelect", with_keyset=True)
        yield
        library._destroy()

def in_turns(ways, step, clock, rounds, steps):
    times = {name: [] for name in ways}
    for turn in range(rounds):
        for name in list(ways)[:: (-1) ** turn]:
            with ways[name]():
                for _ in range(steps):
                    start = clock()
                    step()
                    times[name].append(clock() - start)
    return {name: statistics.median(some) for name, some in times.items()}

def test_call(world):
    tensor = torch.zeros(4)
    ways = {"off": paused, "empty": lambda: hook(None), "bare": lambda: hook([]), "on": contextlib.nullcontext}
    report(world, call=in_turns(ways, lambda: dist.all_reduce(tensor), time.thread_time, 100, 50))

def test_ddp(world):
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(512, 512), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(int(os.environ["SIZE"]), 512)
    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    report(world, ddp=in_turns({"off": paused, "on": contextlib.nullcontext}, step, time.perf_counter, 150, 3))

def test_stopwatch(world, stopwatch):
    tensor = torch.zeros(4)
    report(world, stopwatch=stopwatch("sum", lambda: dist.all_reduce(tensor), rounds=2000))

def resident(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

def supervisor():
    pid = os.getpid()
    while b"ci_lib.supervisor" not in Path(f"/proc/{pid}/cmdline").read_bytes():
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])
    return pid

def test_memory(world):
    'The last call differs, to show that the whole record was followed.'
    sizes, calls = [], int(os.environ["SIZE"])
    for number in range(100, calls + 1, 100):
        tensors = [torch.zeros(1 + (number + offset) % 997) for offset in range(100)]
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
        if number in (calls // 10, calls):
            sizes.append([resident(os.getpid()), resident(supervisor())])
    report(world, memory=sizes)
    dist.all_reduce(torch.zeros(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][world.rank])
"""


def run(folder, test, *flags, size=0):
    figures = folder.parent / "figures"
    figures.unlink(missing_ok=True)
    env = {**os.environ, **ALIKE, "FIGURES": str(figures), "SIZE": str(size)}
    command = [
        sys.executable,
        "-m",
        "ci_lib",
        "test",
        f"test_cost.py::test_{test}",
        "--timeout",
        "3600",
        *flags,
    ]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    is_right = "differ in the reduce op" in done.stdout if test == "memory" else not done.returncode
    assert is_right, done.stdout + done.stderr
    return json.loads(figures.read_text())[test]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["call", "ddp", "stopwatch", "memory"])
    parser.add_argument("--calls", type=int, default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "project")
        folder.mkdir()
        (folder / "test_cost.py").write_text(TESTS)
        if "call" in args.parts:
            off, *others = (seconds * 1e6 for seconds in run(folder, "call").values())
            empty, bare, on = (figure - off for figure in others)
            print(
                f"a call's CPU time: {off:.0f} us. An empty hook adds {empty:.0f} us, the bare hook {bare:.0f} us "
                f"and recording {on:.0f} us: {on / bare:.2f}x the bare hook"
            )
        for batch in (64, 512) if "ddp" in args.parts else ():
            off, on = run(folder, "ddp", size=batch).values()
            print(f"a DDP step of {off * 1e3:.0f} ms: recording adds {on / off - 1:.1%}")
        if "stopwatch" in args.parts:
            pairs = [
                [run(folder, "stopwatch", *flag) for flag in (["--ignore-collectives"], [])] for _ in range(5)
            ]
            off, on = (statistics.median(some) * 1e6 for some in zip(*pairs))
            print(f"a stopwatch figure: {off:.0f} us with --ignore-collectives, {on:.0f} us without")
        if "memory" in args.parts:
            early, late = run(folder, "memory", size=args.calls)
            for who, before, after in zip(("a rank", "the supervisor"), early, late):
                print(
                    f"{who}: {before:.1f} MB after {args.calls // 10} calls, {after:.1f} MB after {args.calls}"
                )


if __name__ == "__main__":
    main()
