"""Each assertion of the kit fails on a seeded fault, and only then: on gloo, and on HCCL over the stand-in."""

import json
from pathlib import Path

import pytest

from tests.support import Project

pytestmark = pytest.mark.xdist_group("kit-faults")

SAMPLE = Path(__file__).with_name("samples") / "test_on_ranks.py"
BASELINES = {
    "test_on_ranks.py::test_fault_slow_on_one_rank (world size 3)": {"step": 0.001},
    "test_on_ranks.py::test_warm_up_and_stray_rounds_do_not_count (world size 1)": {"step": 0.04},
    "test_on_ranks.py::test_without_a_baseline (world size 2)": {"step": 1e-12},
}
FAULTS = {
    "different_groups": "rank 2 called group([1, 2]); rank 0, rank 1 called group([0, 1])",
    "an_old_group_and_a_new_one": "rank 1 called group([0, 1]); rank 0, rank 2 called group([0, 1, 2])",
    "only_members_ask": "rank 2 left the test without making this call; rank 0, rank 1 called group([0, 1])",
    "different_meshes": "rank 0 called mesh(dp=1, tp=2); rank 1 called mesh(dp=2, tp=1)",
    "one_bit_on_one_rank": "differs on rank 0: first at [211, 13], 1.0000001192092896 on rank 0; 1.0 on rank 1",
    "shape_on_one_rank": "differs on rank 2: torch.float32 of shape (3, 2) on rank 2",
    "within_a_group": "no majority: first at [0], 1 on rank 1; 2 on rank 2",
    "wrong_value_on_one_rank": "rank 1: AssertionError: 1 of 6 elements differ",
    "missing_operator": "aten::mm did not run",
    "slow_on_one_rank": "times its baseline of 1 ms",
}


@pytest.fixture(
    scope="module", params=["gloo", *(pytest.param(name, marks=pytest.mark.slow) for name in ("hccl", "old"))]
)
def cases(request, tmp_path_factory):
    env = request.getfixturevalue("standin").environment() if request.param == "hccl" else {}
    python = ["--python", request.getfixturevalue("old_python")] if request.param == "old" else []
    project = Project(tmp_path_factory.mktemp("faults"))
    request.addfinalizer(project.close)  # noqa: PT021
    project.write(SAMPLE.name, SAMPLE.read_text())
    text = json.dumps({"format": 1, "seconds": dict.fromkeys(["gloo-cpu", "hccl-Ascend910B3"], BASELINES)})
    baselines = project.write("baselines.json", text)
    ran = project.run("test", SAMPLE.name, "--timeout", 100, *python, env=env)
    assert ran.code == 1
    assert baselines.read_text() == text
    return ran.cases


def properties(case):
    return {element.get("name"): element.get("value") for element in case.element.iter("property")}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_and_is_explained(cases, fault):
    case = cases[f"test_fault_{fault}"]
    assert case.outcome == "failure"
    assert FAULTS[fault] in case.message


def test_nothing_else_fails(cases):
    others = {name: case for name, case in cases.items() if name.removeprefix("test_fault_") not in FAULTS}
    assert len(others) == 13
    for name, case in others.items():
        assert case.outcome == "passed" or (case.outcome == "skipped" and "dtensor" in name), name


def test_groups_were_counted_on_reused_ranks(cases):
    first, second = (properties(cases[f"test_groups_end_with_the_test[{turn}]"]) for turn in (0, 1))
    assert first["pid0"] == second["pid0"]


def test_figures_reach_junit_with_or_without_a_baseline(cases):
    slow = json.loads(properties(cases["test_fault_slow_on_one_rank"])["timing:step"])
    assert slow["seconds"] >= 0.05
    assert slow["baseline"] == 0.001
    assert json.loads(properties(cases["test_without_a_baseline"])["timing:step"])["baseline"] is None
