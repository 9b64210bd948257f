"""Runs the suites in `samples`, and holds each test to its docstring."""

import ast
import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import PATIENCE, PYTHON, Project

SAMPLES = Path(__file__).with_name("samples")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("launching")]


def docstrings(file):
    functions = (
        node for node in ast.parse((SAMPLES / file).read_text()).body if isinstance(node, ast.FunctionDef)
    )
    return {node.name: ast.get_docstring(node) for node in functions if node.name.startswith("test_")}


def with_samples(project):
    shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
    project.write("pytest.ini", "[pytest]\nmarkers = timeout")
    (project.scratch / "tmp").mkdir()
    project.env["TMPDIR"] = str(project.scratch / "tmp")
    return project


def check_verdict(case, expected):
    """A phrase after ! must not be in the headline."""
    outcome, *phrases = expected.split(" | ")
    assert case.outcome == outcome, case.text
    for phrase in phrases:
        assert (phrase.lstrip("!") in case.message.partition("\n")[0]) != phrase.startswith("!"), case.message


def properties(case):
    return {element.get("name"): element.get("value") for element in case.element.iter("property")}


def megabytes(case, place):
    return [
        int(size) / 2**20 for name, size in properties(case).items() if name.startswith(f"peak_{place}_bytes")
    ]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param([], id="warm", marks=pytest.mark.compat),
        pytest.param(["--cold"], id="cold", marks=pytest.mark.exhaustive),
    ],
)
def cases(request, tmp_path_factory):
    with contextlib.closing(with_samples(Project(tmp_path_factory.mktemp("samples")))) as project:
        words = ["test", "launching.py", "memory.py", "--python", PYTHON, *request.param]
        # With one hash seed, the ranks that the tests spawn need only one warm parent.
        env = {"PYTHONHASHSEED": "1", "IS_WARM": "" if request.param else "1"}
        ran = project.finish(project.start(*words, env=env), patience=900)
        assert not project.processes()
        assert not list(project.scratch.glob("tmp/**/ci-lib-launch-*"))
        assert "runs again" not in ran.output
        return ran.cases


@pytest.mark.parametrize(("name", "expected"), docstrings("launching.py").items())
def test_verdict(cases, name, expected):
    check_verdict(cases[name], expected)


@pytest.mark.parametrize(("name", "expected"), docstrings("memory.py").items())
def test_peak_on_the_host(cases, name, expected):
    assert cases[name].outcome == "passed"
    assert megabytes(cases[name], "host") == pytest.approx(list(map(int, expected.split())), abs=15)


def test_the_headline_has_the_ranks_own_line(cases):
    line = (SAMPLES / "launching.py").read_text().splitlines().index("    assert left == right") + 1
    assert cases["test_an_assertion_shows_its_values"].message.endswith(
        f"assert 2 == 3 (launching.py:{line})"
    )


def test_each_ranks_property_is_kept(cases):
    assert {"loss": "0.5", "loss (rank 1)": "1.5"}.items() <= properties(cases["test_marked"]).items()


@pytest.mark.exhaustive
def test_under_plain_pytest(project):
    ran = with_samples(project).run_pytest("launching.py")
    for name, case in ran.cases.items():
        if case.message != "needs the supervisor":
            check_verdict(case, docstrings("launching.py")[name])
    assert not project.processes()
    assert [path.name for path in (project.scratch / "tmp").iterdir()] == []


def test_on_devices(project, emulated):
    cases = with_samples(project).run("test", "on_devices.py", "--emulate", "A2", "--ranks", "2").cases
    for name, expected in docstrings("on_devices.py").items():
        check_verdict(cases[name], expected)
    peaks = {name: list(map(round, megabytes(case, "device"))) for name, case in cases.items()}
    assert peaks["test_within_its_lease"] == [10, 20]
    assert (peaks["test_resets_the_peak_itself"], peaks["test_still_reads_the_earlier_peak"]) == ([40], [10])


IN_A_MODULE = """
    import dataclasses
    import os
    from ci_lib import kit

    @dataclasses.dataclass
    class Answer:
        name: str

    def answer(world, asked):
        return Answer(f"{asked.name} from {os.path.basename(os.path.dirname(__file__))}")

    def test_it():
        folder = os.path.basename(os.path.dirname(__file__))
        assert kit.launch(answer, Answer("hello"), ranks=1) == [Answer(f"hello from {folder}")]
"""


@pytest.mark.compat
@pytest.mark.parametrize("mode", ["importlib", pytest.param("append", marks=pytest.mark.exhaustive)])
def test_the_function_comes_from_the_tests_own_file(project, mode):
    """Under `importlib`, no search finds the first file, and a search would take the second for Python's `test`."""
    project.write("pytest.ini", "[pytest]")
    project.write("no-package/test_first.py", IN_A_MODULE)
    project.write("test/test_second.py", IN_A_MODULE.replace("test_it", "test_other"))
    ran = project.run("test", ".", "--python", PYTHON, "--", f"--import-mode={mode}")
    assert ran.outcomes == {"test_it": "passed", "test_other": "passed"}


def test_a_script_without_the_supervisor(project):
    script = project.write("script.py", IN_A_MODULE + '\n    if __name__ == "__main__":\n        test_it()\n')
    subprocess.run([sys.executable, script], env=project.env, check=True, timeout=PATIENCE)
