"""`trains_like`, with real ranks. The samples' docstrings say what each must give."""

import ast
import contextlib
import json
import shutil
from pathlib import Path

import pytest

from tests.nodes.hosts import Hosts

SAMPLES = Path(__file__).with_name("samples")


def run_samples(project, *args, **options):
    shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
    return project.run("test", *args, **options)


def check(ran, file):
    functions = (
        node for node in ast.parse((SAMPLES / file).read_text()).body if isinstance(node, ast.FunctionDef)
    )
    wanted = {node.name: ast.get_docstring(node) for node in functions if node.name.startswith("test_")}
    cases = ran.cases
    assert {name.partition("[")[0] for name in cases} == wanted.keys()
    for name, case in cases.items():
        headline, *others = wanted[name.partition("[")[0]].splitlines()
        assert (case.message or case.outcome).startswith(headline), name
        assert [line for line in others if line not in case.text] == [], name


@pytest.mark.slow
def test_nothing_passes_for_lack_of_evidence(project):
    ran = run_samples(project, "test_evidence.py")
    check(ran, "test_evidence.py")
    assert sorted((project.scratch / "sizes").read_text()) == list("111123")
    assert "1 // (world.size - 1)" in ran.cases["test_the_reference_fails"].text
    assert "set aside, since it is the run on 1 rank: failed" in ran.cases["test_the_reference_fails"].text


@pytest.mark.exhaustive
def test_silent_bugs_are_named_at_their_first_step(project):
    ran = run_samples(project, "test_bugs.py")
    check(ran, "test_bugs.py")
    assert set(ran.outcomes.values()) == {"failure"}
    assert all("the optimizer makes step" in case.text for case in ran.cases.values())


@pytest.mark.exhaustive
def test_correct_layouts_raise_no_alarm_in_200_seeded_runs(project):
    shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
    process = project.start("test", "test_in_bulk.py", "--timeout", "1h", env={"SEEDS": "0 100"})
    assert project.finish(process, patience=3600).code == 0
    runs = [json.loads(line) for line in (project.scratch / "runs.jsonl").read_text().splitlines()]
    assert len(runs) == 200
    assert [run for run in runs if run[-1]] == []


@pytest.mark.exhaustive
def test_other_ways_to_train(project):
    check(run_samples(project, "test_features.py"), "test_features.py")


@pytest.mark.exhaustive
def test_a_rank_on_another_node_is_compared(tmp_path):
    with contextlib.ExitStack() as stack:
        hosts = Hosts(tmp_path, 2, stack)
        for name in ("model.py", "layouts.py", "test_bugs.py"):
            hosts.write(name, (SAMPLES / name).read_text())
        ran = hosts.run("test", "test_bugs.py::test_one_element_of_a_shard_is_stale")
    [case] = ran.cases.values()
    assert case.message.startswith("step 3: the gradient of blocks.1.up.weight on rank 1 differs")
