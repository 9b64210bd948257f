"""Runs the suites of samples/ on emulated chips."""

import ast
import shutil
from pathlib import Path

import pytest

from ci_lib.emulator import reference, references

SAMPLES = Path(__file__).with_name("samples")


def run(project, *paths, **variables):
    shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONHASHSEED": "0", **variables}
    return project.run("test", *paths, "--emulate", "A2", "--span-files", env=env)


def not_passed(ran):
    assert ran.cases
    return {name: case.message for name, case in ran.cases.items() if case.outcome != "passed"}


@pytest.mark.slow
@pytest.mark.usefixtures("emulated")
def test_only_the_gaps_do_not_pass(project):
    ran = run(project, ".", OP_INFO_EVERY="29")
    gaps = {
        node.name: f"not emulated: {ast.get_docstring(node)}"
        for node in ast.parse((SAMPLES / "test_gaps.py").read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
    }
    assert (not_passed(ran), ran.code) == (gaps, 0)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("emulated")
def test_all_of_torchs_samples_agree_with_the_cpu(project):
    ran = run(project, "test_op_info.py")
    assert (not_passed(ran), ran.code) == ({}, 0)


def test_a_reference_leaves_no_trace_without_emulated_chips(monkeypatch):
    monkeypatch.setattr(references, "_functions", {})
    monkeypatch.setattr(references.os, "environ", {})
    assert reference("my_ops::size")(len) is len
    assert references.os.environ == {}


@pytest.mark.parametrize("name", [len, "", "my_ops.scale.default", "my_ops::"])
def test_a_reference_needs_an_operators_name(name):
    with pytest.raises(ValueError, match="is not the name of an operator"):
        reference(name)
