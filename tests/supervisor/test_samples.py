"""Runs the suites of tests/samples, and holds each test to the verdict in its docstring."""

import ast
import contextlib
import functools
import os
import shutil
import socket
import subprocess
import sys
import xml.etree.ElementTree as ET
from concurrent.futures import Future

import pytest

from ci_lib.model.hardware.versions import satisfies
from tests.support import PYTHON, REPOSITORY, Project, missing

SAMPLES = REPOSITORY / "tests" / "samples"
RUNS = {
    "marked": ["marked.py", "--jobs", "1", "--grace", "2"],
    "marked-reused": ["marked.py", "--jobs", "1", "--grace", "2", "--reuse"],
    "marked-cold": ["marked.py", "--jobs", "1", "--grace", "2", "--cold"],
    "marked-old": [
        "marked.py",
        "--jobs",
        "1",
        "--grace",
        "2",
        "--python",
        os.environ.get("CI_LIB_OLD_PYTHON", ""),
    ],
    "changing-ids": ["changing_ids.py"],
    "changing-ids-reused": ["changing_ids.py", "--reuse"],
    "changing-ids-cold": ["changing_ids.py", "--cold"],
    "spawning": ["spawning.py", "--grace", "2"],
    "spawning-cold": ["spawning.py", "--grace", "2", "--cold"],
    "fixed-ports": ["fixed_ports.py", "--grace", "2"],
    "fixed-ports-cold": ["fixed_ports.py", "--grace", "2", "--cold"],
    "spawn-meaning": ["spawn_meaning.py"],
    "spawn-meaning-cold": ["spawn_meaning.py", "--cold"],
    "program-meaning": ["program_meaning.py"],
    "program-meaning-cold": ["program_meaning.py", "--cold"],
    "torch-harness": ["torch_harness.py"],
    # These three mostly wait, so their tests do that side by side.
    "disagreeing": ["disagreeing.py", "--jobs", "3"],
    "hanging": ["hanging.py", "--jobs", "3"],
    "agreeing": ["agreeing.py", "--grace", "2", "--jobs", "3"],
    "hidden-ranks": ["hidden_ranks.py", "--grace", "2"],
    "hidden-ranks-cold": ["hidden_ranks.py", "--grace", "2", "--cold"],
    "expected-failures": ["expected_failures.py", "--grace", "2"],
    "expected-failures-reused": ["expected_failures.py", "--grace", "2", "--reuse"],
    "hidden-causes": ["hidden_causes.py", "--grace", "2"],
    "hidden-causes-cold": ["hidden_causes.py", "--grace", "2", "--cold"],
    "every-rank": ["every_rank.py", "--launch", "torchrun", "--grace", "2"],
}
# These restart after most tests, and a second hash seed would import torch again each time. The other runs have two.
ONE_HASH_SEED = ("spawning", "hanging")
# What a run cannot promise.
EXEMPT = {"marked-reused": {"test_fresh_processes_and_folder"}}
# Samples that need at least this version of a component.
NEEDS = {
    "test_subtest_fails": ("pytest", "9"),
    "test_a_subtest_is_named": ("pytest", "9"),
    "test_a_thread_strands_its_peer": ("torch", "2.4"),
    "test_a_thread_puts_its_rank_out_of_step": ("torch", "2.4"),
    "test_a_reused_rank_replays": ("python", "3.10"),
    "test_a_rank_replays_by_hand": ("python", "3.11"),
    "test_unittest_teardown_hides_nothing": ("python", "3.11"),
    "test_finally_does_not_hide_the_failure": ("python", "3.10"),
    "test_second_exits_with_a_skip_code": ("torch", "2.8"),
    "test_a_skip_hides_no_failure": ("torch", "2.8"),
    "test_c_still_runs": ("torch", "2.8"),
    "test_b_fails": ("torch", "2.8"),
    "test_the_peers_wait_for_each_other": ("torch", "2.4"),
    "test_functional": ("torch", "2.10"),
    "test_functional_calls_in_a_cycle": ("torch", "2.7"),
    "test_a_background_save_on_one_rank": ("torch", "2.7"),
    "test_fsdp_and_dtensor": ("torch", "2.7"),
    "test_one_leaves_a_collective_unanswered": ("torch", "2.4"),
    "test_one_returns_while_the_other_waits_for_its_work": ("torch", "2.4"),
}
COLLECTIVES = ("disagreeing", "hanging", "agreeing")
SLOW = {"marked-reused", "marked-old", "expected-failures-reused"}
EVERYDAY = {"marked", "disagreeing"}


def torch_version():
    code = "import importlib.metadata as metadata; print(metadata.version('torch'))"
    return subprocess.check_output([PYTHON, "-c", code], text=True).strip()


def docstrings(file):
    functions = (
        node
        for node in ast.walk(ast.parse((SAMPLES / file).read_text()))
        if isinstance(node, ast.FunctionDef)
    )
    return {node.name: ast.get_docstring(node) for node in functions if node.name.startswith("test_")}


def expectations():
    for run, (file, *_) in RUNS.items():
        kind = "exhaustive" if run.endswith("-cold") else "slow" if run in SLOW else "compat"
        marks = [pytest.mark.xdist_group(run), getattr(pytest.mark, kind)]
        if kind == "compat" and run not in EVERYDAY:
            marks.append(pytest.mark.slow)
        for name, expected in docstrings(file).items():
            if name not in EXEMPT.get(run, ()):
                yield pytest.param(run, name, expected, id=f"{run}-{name}", marks=marks)


def run_samples(run, tmp_path_factory):
    args = RUNS[run]
    if not all(args):
        missing("CI_LIB_OLD_PYTHON names no Python 3.9 with torch 2.3.1")
    if run in COLLECTIVES and not satisfies("torch", torch_version(), ">=2.4"):
        pytest.skip("needs torch 2.4")
    project = Project(tmp_path_factory.mktemp(run))
    with contextlib.closing(project), socket.create_server(("127.0.0.1", 0)) as taken:
        shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
        project.env["TAKEN_PORT"] = str(taken.getsockname()[1])
        if "--cold" in args:
            project.env["COLD"] = ""
        if run in ONE_HASH_SEED:
            project.env["PYTHONHASHSEED"] = "1"
        result = project.finish(
            project.start("test", "--python", PYTHON, *args, "--timeout", "120", "--", "-v"), patience=900
        )
        assert not project.processes()
    cases = result.cases
    assert result.code == int(any(case.outcome in ("failure", "error") for case in cases.values()))
    assert all(name.startswith("test_") for name in cases)
    assert "runs again" not in result.output or run.endswith("meaning")  # that would hide a slow start
    assert ("each rank imports" in result.output) == (
        run == "changing-ids"
    )  # or the usual start goes untested
    return (
        result.output,
        cases,
        {entry.get("name"): entry.get("value") for entry in ET.parse(result.junit).iter("property")},
    )


@pytest.fixture(scope="module")
def result_of(tmp_path_factory):
    """Make each run only once. As a parameter of the module, pytest would repeat it whenever another came between."""

    @functools.cache
    def outcome_of(run):
        outcome = Future()
        try:
            outcome.set_result(run_samples(run, tmp_path_factory))
        except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
            outcome.set_exception(error)
        return outcome

    return lambda run: outcome_of(run).result()


@pytest.mark.parametrize(("run", "name", "expected"), list(expectations()))
def test_verdict(result_of, run, name, expected):
    output, cases, versions = result_of(run)
    component, least = NEEDS.get(name, ("python", "3"))
    if not satisfies(component, versions[component], f">={least}"):
        pytest.skip(f"needs {component} {least}")
    if "hypothesis" in name and cases[name].outcome == "skipped" and sys.executable != PYTHON:
        pytest.skip("needs hypothesis")
    outcome, *phrases = expected.split(" | ")
    found = {full: case for full, case in cases.items() if full.partition("[")[0] == name}
    assert found
    for full, case in found.items():
        assert case.outcome == outcome, case.text or case.message
        assert case.message.startswith(tuple(phrases[:1]) or "")
        for phrase in phrases:
            if phrase.startswith("without: "):
                assert phrase.removeprefix("without: ") not in (case.text + case.message).replace(
                    expected, ""
                )
                continue
            assert phrase in case.message + case.text.replace(expected, "")
            assert phrase in output.replace(expected, "")
        assert f"::{full}" in output
