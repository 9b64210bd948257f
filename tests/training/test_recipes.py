"""The recipes of docs/training.md, run as they stand, and `compare` and `bisect` on them."""

import json
import re
import subprocess

import pytest

from tests.support import REPOSITORY

PAGE = (REPOSITORY / "docs/training.md").read_text()
RECIPES = "\n\n".join(re.findall(r"^```python\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL))
RECORD = {"CI_LIB_RECORD_BASELINES": "1"}


def git(project, *words):
    command = ["git", "-c", "user.name=Tester", "-c", "user.email=tester@localhost", *words]
    return subprocess.run(
        command, cwd=project.folder, check=True, capture_output=True, text=True
    ).stdout.strip()


def commit(project, text, subject):
    project.write("test_fit.py", f"{text}\n# {subject}\n")
    git(project, "init", "-q")
    git(project, "add", "test_fit.py")
    git(project, "commit", "-qm", subject)
    return git(project, "rev-parse", "HEAD")


def compared(project, *args):
    ran = project.run("compare", *args, "--json")
    return ran.code, json.loads(ran.output.splitlines()[-1])


@pytest.mark.slow
def test_the_recipes_pass(project):
    project.write("test_fit.py", RECIPES)
    ran = project.run("test", "test_fit.py", env=RECORD)
    assert list(ran.outcomes.values()) == ["passed"] * 7
    assert "shows only that it is repeatable" in ran.output
    assert (project.folder / "baselines.training.json").stat().st_size < 5000

    unwrapped = RECIPES.replace("wrap=DistributedDataParallel", "wrap=lambda model: model")
    same, new = (
        f"\n\n@pytest.mark.ranks(2)\n@pytest.mark.trains_like(baseline=True)\ndef test_{name}(world):\n"
        for name in ("as_before", "new")
    )
    project.write(
        "test_fit.py", f"{unwrapped}{same}    fit(world, DistributedDataParallel)\n{new}    fit(world)\n"
    )
    cases = project.run("test", "test_fit.py", "--", "-k", "data_parallel or as_before or new").cases
    assert cases["test_as_before"].outcome == "passed"
    assert "it has none in cell gloo-cpu. CI_LIB_RECORD_BASELINES=1 records" in cases["test_new"].message
    [shown] = re.findall(r"^```text\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)
    for line in shown.splitlines():
        assert line.partition("; rounding")[0] in cases["test_data_parallel"].text


@pytest.mark.exhaustive
def test_a_baseline_is_an_input_and_plain_pytest_uses_it(project):
    project.write("test_fit.py", RECIPES)
    chosen = ("test", "test_fit.py", "--affected", "--", "-k", "as_before")
    assert project.run(*chosen, env=RECORD).code == 0
    assert project.run(*chosen).outcomes == {"test_as_before": "passed"}
    assert project.run(*chosen).outcomes == {"test_as_before": "skipped"}
    file = project.folder / "baselines.training.json"
    file.write_text(file.read_text().replace("[0.001]", "[0.002]"))
    wanted = "step 1: the optimizer's lr is 0.001, and 0.002 in its baseline"
    assert project.run(*chosen).cases["test_as_before"].message.startswith(wanted)
    assert wanted in project.run_pytest("-k", "as_before").output


@pytest.mark.exhaustive
def test_a_resumed_run_is_compared_with_an_unbroken_one(project):
    project.write("test_fit.py", RECIPES)
    tests = "test_fit.py::test_resumed", "test_fit.py::test_unbroken"
    code, found = compared(project, *tests)
    assert (code, found["same"], len(found["steps"])) == (0, True, 8)
    project.write("test_fit.py", RECIPES.replace("optimizer.load_state_dict(state)", "pass"))
    code, found = compared(project, *tests)
    assert (code, found["same"], found["step"], found["kind"]) == (1, False, 4, "parameter")


@pytest.mark.slow
def test_another_commit_and_size_leave_the_checkout_alone(project):
    commit(project, RECIPES, "Train")
    project.write("test_fit.py", RECIPES.replace("Tanh", "Softsign"))
    code, found = compared(
        project, "test_fit.py::test_data_parallel", "--against", "HEAD", "--against-ranks", "1"
    )
    assert (code, found["step"], found["tensor"], found["ranks"]) == (1, 1, "2.bias", [0, 1])
    assert "the output of 1 (Softsign) is the first that differs" in found["origin"]
    assert "the run on 1 rank at HEAD" in found["message"]
    assert git(project, "status", "--porcelain", "--ignored") == "M test_fit.py"


@pytest.mark.exhaustive
def test_two_cells(project):
    project.write(
        "test_fit.py",
        RECIPES.replace("AdamW(model.parameters()", "AdamW(model.parameters(), float(os.environ['RATE'])"),
    )
    project.write(
        "pipelines/ci.yml",
        "version: 1\nsuites: {unit: {tests: [test_fit.py]}}\nmatrices: {rates: {axes: {RATE: ['0.1', '0.2']}}}",
    )
    cells = "--suite", "unit", "--matrix", "rates", "--cell", "RATE=0.1", "--against-cell", "RATE=0.2"
    code, found = compared(project, "test_fit.py::test_data_parallel", *cells)
    assert (code, found["step"], found["kind"]) == (1, 1, "setting")
    ran = project.run("compare", "test_fit.py")
    assert (ran.code, "That is 7 tests. Name one" in ran.output) == (2, True)


@pytest.mark.exhaustive
def test_bisect_finds_the_commit_at_which_training_changed(project, monkeypatch):
    monkeypatch.setattr("ci_lib.host.bisect.rules.CONFIDENCE", 0.7)
    changed = RECIPES.replace("Tanh", "Softsign")
    texts = {"Train": RECIPES, "Tidy": RECIPES, "Use Softsign": changed, "Tidy again": changed}
    commits = [commit(project, text, subject) for subject, text in texts.items()]
    ran = project.call("bisect", "test_fit.py::test_data_parallel", "--good", commits[0], "--compare")
    assert (ran.code, f"first bad: {commits[2]}" in ran.output) == (0, True)
    assert "Use Softsign (Tester, " in ran.output


@pytest.mark.exhaustive
def test_emulated_chips_train_like_the_cpu(project, emulated):
    wrong = """
@pytest.mark.ranks(2)
@pytest.mark.trains_like(device="cpu")
def test_on_the_device_with_a_wrong_kernel(world):
    def wrap(model):
        if world.device.type == "npu":
            model[1].forward = lambda x: 1.001 * x.tanh()
        return DistributedDataParallel(model)

    fit(world, wrap)
"""
    project.write("test_fit.py", RECIPES + wrong)
    ran = project.run("test", "test_fit.py", "--emulate", "A2", "--", "-k", "on_the_device")
    assert ran.outcomes == {
        "test_on_the_device": "passed",
        "test_on_the_device_with_a_wrong_kernel": "failure",
    }
    assert "the output of 1 (Tanh) is the first" in ran.cases["test_on_the_device_with_a_wrong_kernel"].text
    assert "repeatable" not in ran.output
