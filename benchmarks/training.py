"""What comparing a training costs: the time of each run, the supervisor's memory, the disk, and a baseline's size.

Usage: python benchmarks/training.py [time] [size]
`time` gives the CPU time of each compared run over that of the same test with no marker, in one job.
`size` trains 100 million parameters for 20 steps, and for 4, to show what grows with the steps.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TESTS = """
import json, os, sys, time
import pytest, torch
from torch import nn
from torch.distributed.fsdp import fully_shard

def transformer(width, layers):
    blocks = [nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, "gelu", batch_first=True) for _ in range(layers)]
    return nn.Sequential(nn.Embedding(1000, width), *blocks, nn.Linear(width, 1000))

def train(world, name, width, layers, words, steps):
    torch.optim.SGD([nn.Parameter(torch.ones(1))], 1)  # the first optimizer imports the compiler
    started = time.process_time()
    torch.manual_seed(0)
    model = transformer(width, layers)
    count = sum(parameter.numel() for parameter in model.parameters())
    for module in (*model, model) if world.size > 1 else ():
        fully_shard(module, mesh=world.mesh(dp=-1))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for step in range(steps):
        batch = torch.randint(1000, (2, words // 2 + 1)).chunk(world.size)[world.rank]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
    is_loaded = "ci_lib.training.probes.hooks" in sys.modules
    with open(os.environ["FIGURES"], "a") as file:
        print(json.dumps([name, world.size, world.rank, time.process_time() - started, count, is_loaded]), file=file)

SHAPE = json.loads(os.environ["SHAPE"])

@pytest.mark.ranks(1, 2)
def test_plain(world):
    train(world, "plain", *SHAPE)

@pytest.mark.ranks(2)
@pytest.mark.trains_like(ranks=1)
def test_compared(world):
    train(world, "compared", *SHAPE)

@pytest.mark.ranks(1)
@pytest.mark.trains_like(baseline=True)
def test_baseline(world):
    train(world, "baseline", *SHAPE)
"""


def run(folder, shape, tests, **variables):
    """Return the ranks' figures, and the most that the supervisor's memory and the traces on the disk have been."""
    figures, scratch = folder / "figures", Path(tempfile.mkdtemp(dir=folder))
    figures.write_text("")
    env = {
        **os.environ,
        "FIGURES": str(figures),
        "SHAPE": json.dumps(shape),
        "TMPDIR": str(scratch),
        **variables,
    }
    command = [sys.executable, "-m", "ci_lib", "test", "test_it.py", "--jobs", "1", "--timeout", "1h"]
    process = psutil.Popen(
        [*command, "--", "-k", tests], cwd=folder, env=env, stdout=subprocess.PIPE, text=True
    )
    memory = disk = 0
    while process.poll() is None:
        time.sleep(0.2)
        try:
            traces = (*scratch.glob("*/*/training/*"), *scratch.glob("*/reference.*/*/*"))
            disk = max(disk, sum(path.stat().st_size for path in traces))
            for child in process.children():
                status = Path(f"/proc/{child.pid}/status").read_text().partition("VmHWM:")[2]
                memory = max(memory, int((status.split() or [0])[0]) * 1024)
        except (OSError, psutil.Error):  # it has just ended
            continue
    if process.returncode:
        sys.exit(process.stdout.read())
    return [json.loads(line) for line in figures.read_text().splitlines()], memory, disk


def ratios(figures):
    def seconds(name, size):
        return [own[3] for own in figures if own[:2] == [name, size]]

    assert not any(own[5] for own in figures if own[0] == "plain"), (
        "a test with no marker has loaded the hooks"
    )
    test = statistics.mean(seconds("compared", 2)) / statistics.mean(seconds("plain", 2))
    references = " ".join(f"{own / seconds('plain', 1)[0]:.2f}" for own in seconds("compared", 1))
    return f"the test {test:.2f}, the reference's four runs {references}"


def main():
    parts = sys.argv[1:] or ["time", "size"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "test_it.py").write_text(TESTS)
        for shape in ([128, 4, 512, 10], [512, 4, 256, 6]) if "time" in parts else ():
            figures, _, _ = run(folder, shape, "plain or compared")
            print(
                f"{figures[0][4] / 1e6:.0f} million parameters, {shape[2]} words: {ratios(figures)}",
                flush=True,
            )
        for steps in (4, 20) if "size" in parts else ():
            figures, memory, disk = run(
                folder, [1024, 8, 16, steps], "compared" if steps > 4 else "plain or compared"
            )
            about = f"{figures[0][4] / 1e6:.0f} million parameters, {steps} steps"
            print(f"{about}: supervisor {memory / 1e6:.1f} MB, traces {disk / 1e6:.1f} MB", flush=True)
            if steps == 4:
                print(f"{about}, 16 words: {ratios(figures)}", flush=True)
        if "size" in parts:
            run(folder, [128, 8, 16, 20], "baseline", CI_LIB_RECORD_BASELINES="1")
            size = (folder / "baselines.training.json").stat().st_size
            print(f"the baseline of as many tensors and 20 steps: {size / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
