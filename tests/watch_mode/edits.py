"""Seeded edits of a small project under `--watch`, with each round's verdicts compared with a new cold run's.

A cold run imports torch in each process. So the edits wander among few states, and each state gets one cold run,
in a new folder that has no bytecode and no history.
"""

import random
import shutil
from dataclasses import dataclass, field

from tests.watch_mode import watcher
from tests.watch_mode.watcher import Watcher

FIXED = {
    "package/__init__.py": "",
    "test_ranks.py": """
import json, pytest, torch, torch.distributed as dist
from package import model

@pytest.mark.ranks(2)
def test_sum(world):
    with open("data.json") as file:
        total = torch.ones(1) * model.scale() * json.load(file)
    dist.all_reduce(total)
    assert total.item() == 2 and total.dtype == torch.float32
""",
}
ORDERED = "seen = []\ndef test_first():\n    seen.append(1)\ndef test_second():\n    assert seen == [{}]\n"
# The first text of each file passes, and None removes the file. Most texts of one file have one size.
TEXTS = {
    "package/model.py": (
        "def scale(): return 1\n",
        "def scale(): return 2\n",
        "def scale(): return (\n",
        None,
        "import torch\ntorch.set_default_dtype(torch.float64)\ndef scale(): return 1\n",
        "import os\ndef scale(): return 1 if os.environ['RANK'] == '0' else os._exit(3)\n",
    ),
    "data.json": ("1", "2"),
    "test_ordered.py": (None, ORDERED.format(1), ORDERED.format(2)),
    "conftest.py": (None, "collect_ignore = ['test_ranks.py']\n", "raise ValueError\n"),
    "pytest.ini": (None, "[pytest]\npython_functions = test_f test_su\n"),
}
_PAIR = {"package/model.py", "test_ordered.py"}  # only these may differ from their first texts at once


@dataclass
class Comparison:
    differences: list = field(default_factory=list)
    changes: int = 0  # edits after which some verdict was another
    cold_runs: int = 0


def states(rng, count):
    """Yield states, each as the numbers of its texts, with the one file in which it differs from the last."""
    state = dict.fromkeys(TEXTS, 0)
    while count:
        name = rng.choice(list(TEXTS))
        new = {**state, name: rng.randrange(len(TEXTS[name]))}
        changed = {other for other, number in new.items() if number}
        if new != state and (len(changed) <= 1 or (changed == _PAIR and new["test_ordered.py"] == 2)):
            state, count = new, count - 1
            yield name, state


def write(folder, state):
    for name, text in {**FIXED, **{name: TEXTS[name][number] for name, number in state.items()}}.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)


def cold_run(project, state):
    watched, project.folder = project.folder, project.scratch / "cold"
    try:
        write(project.folder, state)
        return project.run("test", ".", "--cold").outcomes
    finally:
        shutil.rmtree(project.folder)
        project.folder = watched


def compare(project, seed, count):
    rng, found, cold = random.Random(seed), Comparison(), {}
    write(project.folder, dict.fromkeys(TEXTS, 0))
    watch = Watcher(project, ".")
    last = watch.wait()
    for number, (name, state) in enumerate(states(rng, count)):
        text, save = TEXTS[name][state[name]], rng.choice(watcher.SAVES)
        if text is None:
            (project.folder / name).unlink()
        else:
            save(project.folder / name, text)
        warm, key = watch.wait(), tuple(state.values())
        if key not in cold:
            cold[key] = cold_run(project, state)
        if warm != cold[key]:
            found.differences.append(f"edit {number}, {save.__name__}, {state}: {warm}, but cold {cold[key]}")
        found.changes += warm != last
        last = warm
    found.cold_runs = len(cold)
    return found
