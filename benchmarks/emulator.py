"""What emulated chips cost: a transformer's steps beside gloo's, and the start of a marked test.

Usage: python benchmarks/emulator.py [--rounds N] [--steps N] [--tests N]
It needs torch_npu and ci-lib[emulator]. A step's CPU time is that of all threads of both ranks.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from compare import Suite, under_ci_lib

TESTS = """
import json, os, time
import pytest, torch, torch.distributed as dist
from torch import nn

pytestmark = pytest.mark.ranks(2)
WIDTH, LENGTH, WORDS = 256, 128, 1024

def report(**figures):
    with open(os.environ["FIGURES"], "a") as file:
        print(json.dumps(figures), file=file)

class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True) for _ in range(2)
        )
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, words):
        x = self.embed(words)
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return self.head(x)

def train(world, way):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Transformer().to(world.device))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    words = torch.randint(WORDS, (2, 4, LENGTH))[world.rank].to(world.device)
    steps = int(os.environ["STEPS"])
    for step in range(-2, steps):
        if step == 0:
            started = time.process_time()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(words).flatten(0, 1), words.flatten())
        loss.backward()
        optimizer.step()
        last = loss.item()
    report(way=way, cpu=(time.process_time() - started) / steps, loss=last)

def test_steps(world):
    train(world, "gloo" if world.device.type == "cpu" else "checked")

def test_unchecked(world):
    from ci_lib.races import emulated
    emulated.check.switch_off()
    train(world, "unchecked")

@pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
def test_start(world, number):
    dist.all_reduce(one := torch.ones(1, device=world.device))
    assert one.item() == 2
    if world.rank == 0:
        report(at=time.monotonic())
"""


def run(folder, flags, names, **variables):
    """Return the run, and the figures that its ranks have reported."""
    figures = folder.parent / "figures"
    figures.unlink(missing_ok=True)
    env = {"FIGURES": str(figures), "TESTS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
    paths = [f"test_cost.py::test_{name}" for name in names]
    done = under_ci_lib(Suite(folder, paths, env=env), [*flags, "--jobs", "1"])
    if set(done.verdicts.values()) != {"passed"}:
        sys.exit(done.output)
    return done, [json.loads(line) for line in figures.read_text().splitlines()]


def measure_steps(folder, rounds, steps):
    times, losses = {}, []
    for _ in range(rounds):  # in turns, so that a change in the machine's load hits all alike
        _, on_cpu = run(
            folder, ["--backend", "gloo"], ["steps"], STEPS=steps, TORCH_DEVICE_BACKEND_AUTOLOAD="0"
        )
        _, on_chips = run(folder, ["--emulate", "A2"], ["steps", "unchecked"], STEPS=steps)
        for way in ("gloo", "unchecked", "checked"):
            ranks = [figures for figures in on_cpu + on_chips if figures["way"] == way]
            times.setdefault(way, []).append(sum(rank["cpu"] for rank in ranks))
            losses.append(sum(rank["loss"] for rank in ranks))
    if max(losses) - min(losses) > 1e-3 * max(losses):
        sys.exit(f"the ways have not trained alike: {losses}")
    gloo, unchecked, checked = map(statistics.median, times.values())
    print(
        f"a step's CPU time: {gloo * 1e3:.0f} ms over gloo, {unchecked / gloo:.2f}x that on emulated chips, "
        f"and {checked / gloo:.2f}x with the race check"
    )


def measure_start(folder, tests):
    one, _ = run(folder, ["--emulate", "A2"], ["start"])
    many, figures = run(folder, ["--emulate", "A2"], ["start"], TESTS=str(tests + 1))
    between = statistics.median(later["at"] - earlier["at"] for earlier, later in zip(figures, figures[1:]))
    print(
        f"one more marked test of two ranks: {between:.2f} s from one to the next, "
        f"and {(many.cpu - one.cpu) / tests:.2f} s of CPU time in all processes"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--tests", type=int, default=50)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "project")
        folder.mkdir()
        (folder / "test_cost.py").write_text(TESTS)
        measure_steps(folder, args.rounds, str(args.steps))
        measure_start(folder, args.tests)


if __name__ == "__main__":
    main()
