"""Many seeded runs of correct layouts, on one gang. Each of its four ranks makes one run of the reference."""

import json
import os
import shutil

import pytest
import torch.distributed as dist
from layouts import LAYOUTS

from ci_lib.model.training import Recording
from ci_lib.training import judging
from ci_lib.training.recording import recorded


@pytest.mark.ranks(4)
def test_no_false_alarm(world):
    """Each seed gives two runs, on two ranks and on four."""
    meshes = {size: world.mesh(other=-1, own=size)["own"] for size in (1, 2, 4)}
    role, perturbation = list(judging.ROLES.items())[world.rank]
    for seed in range(*map(int, os.environ["SEEDS"].split())):
        turn, folder = seed // len(LAYOUTS), world.workdir / str(seed)
        layout, short = LAYOUTS[(seed + turn) % len(LAYOUTS)], turn // 2 % 2 == seed % 2
        with recorded(Recording(perturbation, folder=f"{folder}/{role}"), 0, 1):
            layout(meshes[1], seed, short)
        for size in (size for size in (4, 2) if world.rank < size):
            with recorded(Recording(folder=f"{folder}/{size}"), world.rank, size):
                layout(meshes[size], seed, short)
        dist.barrier()
        if world.rank == 3:
            for size in (2, 4):
                result = judging.against_reference(f"{folder}/{size}", str(folder), "one rank")
                closest = max((gap.difference / gap.noise for gap in result.comparison.gaps), default=None)
                found = [layout.__name__, size, seed, short, closest, result.message or result.warning]
                with open(os.path.join(os.environ["SCRATCH"], "runs.jsonl"), "a") as file:
                    print(json.dumps(found), file=file)
            shutil.rmtree(folder)
