"""The rules of the comparison, on made-up steps and with no torch."""

import math
import random

import pytest

from ci_lib.model.errors import UsageError
from ci_lib.training import judging
from ci_lib.training.marks import parse_marker
from ci_lib.training.rules.records import AFTER, BEFORE, FLOAT32, GRADIENT, Piece
from ci_lib.training.traces import TraceWriter

NAMES = ("first", "last")


def vector(*key):
    generator = random.Random(repr(key))
    return [generator.gauss(0, 1) for _ in range(64)]


def record(
    folder, steps=(1, 2, 3), ranks=1, launch=0, names=NAMES, noise=0.0, change=None, lr=0.1, share=1.0
):
    """`change` takes a rank, a step, a kind and a name, and gives a factor."""
    for rank in range(ranks):
        writer = TraceWriter(str(folder), launch, rank, ranks)
        for number, step in enumerate(steps, 1):
            pieces = {}
            for kind, key in ((BEFORE, step - 1), (GRADIENT, -step), (AFTER, step)):
                for name in names:
                    factor = (change(rank, step, kind, name) if change else 1) * share
                    errors = vector(folder.name, key, name)
                    sketch = [factor * (x + noise * error) for x, error in zip(vector(key, name), errors)]
                    region = "" if share == 1 else str(rank)
                    pieces.setdefault(kind, []).append(
                        Piece([name], [64], region, share, 255, FLOAT32, sketch)
                    )
            writer.write(number, pieces, {"settings": [[names, {"lr": lr, "fused": ranks > 1}]]})
    return str(folder)


def reference(folder, noise=1e-6, again=None, **options):
    for role, perturbation in judging.ROLES.items():
        own = {"change": again} if role == judging.AGAIN and again else {}
        record(folder / role, noise=noise if perturbation else 0.0, **{**options, **own})
    return str(folder)


def only(wanted, factor):
    return lambda *place: factor if place[-len(wanted) :] == wanted else 1


@pytest.mark.parametrize(
    ("run", "of_reference", "wanted"),
    [
        ({"ranks": 2, "noise": 2e-6}, {}, ""),
        ({"ranks": 2, "share": 0.5}, {}, ""),
        ({"noise": 3e-3}, {"noise": 2e-3}, ""),
        ({"noise": 3e-3}, {}, "step 1: "),
        (
            {"ranks": 3, "change": only((2, 2, GRADIENT, "first"), 1.0001)},
            {},
            "step 2: the gradient of first on rank 2",
        ),
        (
            {"change": lambda _, step, kind, __: 2 if (step, kind) == (3, GRADIENT) else 1},
            {},
            "step 3: the gradient of last",
        ),
        ({"change": only((3, AFTER, "first"), 1.001)}, {}, "step 3: first after the step differs"),
        (
            {"change": only((2, GRADIENT, "last"), math.nan)},
            {},
            "step 2: the gradient of last is finite either",
        ),
        ({"lr": 0.2}, {}, "step 1: the optimizer's lr is 0.2, and 0.1 in it"),
        ({"steps": (1, 2)}, {}, "step 3: the test made 2 steps, and it has 3"),
        ({"steps": (1, 2, 3, 4)}, {}, "step 4: the test made 4 steps"),
        ({"steps": ()}, {}, "the test made no optimizer step"),
        ({}, {"steps": ()}, "cannot compare with it: the reference made no optimizer step"),
        ({"names": ["first"]}, {}, "step 1: no optimizer has a gradient of last"),
        ({}, {"names": ["first"]}, "step 1: an optimizer has a gradient of last"),
        ({"names": ["first", "other"]}, {}, "cannot compare with it: its tensors cannot be matched"),
        ({"ranks": 3, "share": 0.25}, {}, "cannot compare with it: the ranks' shards of first make up 0.75"),
        (
            {},
            {"again": only((2, GRADIENT, "last"), 1.1)},
            "cannot compare with it: the reference is not repeatable: at step 2",
        ),
        ({}, {"again": only((2, GRADIENT, "last"), 1 + 1e-6)}, ""),
        (
            {},
            {"noise": 0.5},
            "cannot compare with it: in every step its gradients are zero, not finite, or mostly",
        ),
        ({"change": lambda *_: 0}, {"change": lambda *_: 0}, "cannot compare with it: in every step"),
        (
            {"change": lambda *_: math.nan},
            {"change": lambda *_: math.nan},
            "cannot compare with it: in every step",
        ),
    ],
)
def test_a_run_against_its_reference(tmp_path, run, of_reference, wanted):
    result = judging.against_reference(
        record(tmp_path / "run", **run), reference(tmp_path, **of_reference), "it"
    )
    assert result.message.startswith(wanted)
    assert bool(result.message) == bool(wanted)


@pytest.mark.parametrize(
    ("resumed", "change", "step"),
    [
        ((4, 5), None, None),
        ((2, 3, 4, 5), None, None),
        ((2, 3, 4, 5), only((2, AFTER, "last"), 1.01), 2),
        ((4, 5), lambda *_: 1.01, 4),
        ((5,), None, 4),
    ],
)
def test_a_launch_continues_where_its_parameters_belong(tmp_path, resumed, change, step):
    record(tmp_path / "run", (1, 2, 3), launch=1)
    run = record(tmp_path / "run", resumed, ranks=2, launch=2, change=change)
    result = judging.against_reference(run, reference(tmp_path, steps=range(1, 6)), "it")
    assert (result.comparison.step, bool(result.message)) == (step, step is not None)


def test_a_rank_that_left_no_record_is_no_pass(tmp_path):
    run = record(tmp_path / "run", ranks=2)
    (tmp_path / "run/0.1.2").unlink()
    assert "only 1 of 2 ranks" in judging.against_reference(run, reference(tmp_path), "it").message


def test_a_baseline_is_small_and_sees_one_tensor_on_one_rank(tmp_path):
    options = {"names": [f"layers.{number}" for number in range(130)], "ranks": 2, "steps": (1, 2)}
    steps = judging.baseline_of(reference(tmp_path, **options))
    assert len(steps["step 2"]) == 2 * 65 + 1
    assert judging.against_baseline(record(tmp_path / "right", noise=1e-6, **options), steps).message == ""
    wrong = record(tmp_path / "wrong", change=only((1, 2, GRADIENT, "layers.11"), 1.001), **options)
    assert judging.against_baseline(wrong, steps).message.startswith(
        "step 2: the gradient of layers.10 to layers.11"
    )
    other = record(tmp_path / "other", ranks=2)
    assert "not those of the baseline" in judging.against_baseline(other, steps).message


@pytest.mark.parametrize(
    "steps",
    [
        {},
        {"step 2": {}},
        {"step 1": {"gradient a": "1 2 +- 1"}},
        {"step 1": {"data": "7"}},
        {"step 1": {"x": ""}},
    ],
)
def test_a_damaged_baseline_is_refused(tmp_path, steps):
    with pytest.raises(ValueError, match=r"not numbered| is '"):
        judging.against_baseline(record(tmp_path), steps)


@pytest.mark.parametrize(
    ("args", "options", "wanted"),
    [
        ((), {}, "needs a reference"),
        ((1,), {}, "needs a reference"),
        ((), {"rank": 1}, "'ranks'"),
        ((), {"ranks": 0}, "from 1 to 256"),
        ((), {"ranks": True}, "from 1 to 256"),
        ((), {"device": "npu"}, "two cells"),
        ((), {"baseline": False}, "baseline=True"),
        ((), {"baseline": True, "ranks": 1}, "no other option"),
    ],
)
def test_a_wrong_marker_is_refused(args, options, wanted):
    with pytest.raises(UsageError, match=wanted):
        parse_marker("test", args, options)
