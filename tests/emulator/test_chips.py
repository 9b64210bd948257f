"""The real torch_npu on emulated chips. Each sample's docstring is its verdict, and one without must pass."""

import ast
import contextlib
import shutil
from pathlib import Path

import pytest

from tests.support import Project

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("emulated chips")]

SAMPLES = Path(__file__).with_name("samples") / "chips"
VERDICTS = {
    node.name: ast.get_docstring(node) or "passed"
    for file in sorted(SAMPLES.glob("test_*.py"))
    for node in ast.parse(file.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("test_")
}


@pytest.fixture(scope="module")
def ran(standin, tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("chips"))) as project:
        shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
        yield project.run("test", ".", "--emulate", "A3", "--timeout", "200", env=standin.torch_npu_only())


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(ran, name):
    outcome, *phrases = VERDICTS[name].split(" | ")
    cases = [case for sample, case in ran.cases.items() if sample.partition("[")[0] == name]
    assert {case.outcome for case in cases} == {outcome}, [case.text for case in cases]
    for case in cases:
        assert all(phrase in case.message + case.text for phrase in phrases), case.text
