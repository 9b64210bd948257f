import argparse
import json
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from ci_lib.cli import github
from ci_lib.model.errors import UsageError
from ci_lib.platforms.github import text
from tests.platforms.pipelines import FLEET, LAB, LEAST, check_schema, sized
from tests.support import REPOSITORY, missing

EXPRESSION = "${{ github.event.pull_request.title }}"
HOSTILE = {
    "version": 1,
    "github": {"install": f"git+https://x:${{TOKEN}}@host/{EXPRESSION}"},
    "matrices": {EXPRESSION: {"axes": {"OWN": [EXPRESSION, "it's"]}}},
    "suites": {
        EXPRESSION: {"tests": "tests", "changes": [EXPRESSION], "artifacts": [EXPRESSION]},
        "9.0": {"command": "true"},
    },
    "workflows": {
        f"{EXPRESSION}!": {
            "stages": {
                "a": [{"name": f"测试 {EXPRESSION}", "run": f"echo '{EXPRESSION}'", "matrix": EXPRESSION}],
                "b": [{"suite": EXPRESSION, "matrix": EXPRESSION, "label": "it's ready"}, {"suite": "9.0"}],
            }
        }
    },
}


@pytest.fixture
def command(repository):
    def command(pipeline, check=False):
        Path("pipelines/ci.yml").write_text(textwrap.dedent(pipeline), "utf-8")
        return github.run(argparse.Namespace(file="pipelines", check=check))

    return command


@pytest.fixture
def generated(command):
    def generated(pipeline):
        assert command(pipeline) == 0
        return {path.stem[7:]: YAML(typ="safe").load(path) for path in Path(".github/workflows").iterdir()}

    return generated


def actionlint(*options, cwd=None):
    tool = shutil.which("actionlint") or missing("actionlint, which `. .ci/tools` installs")
    done = subprocess.run([tool, "-shellcheck=", *options], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "pipeline",
    [LEAST, FLEET, LAB, sized(500), sized(3, 200), json.dumps(HOSTILE)],
    ids=["least", "fleet", "lab", "500-cells", "600-shards", "hostile"],
)
def test_github_would_accept_it(generated, pipeline):
    for workflow in generated(pipeline).values():
        *others, closing = workflow["jobs"]
        assert (workflow["jobs"][closing]["needs"], workflow["jobs"][closing]["if"]) == (others, "always()")
        assert workflow["permissions"] == {"contents": "read"}
        for name, job in workflow["jobs"].items():
            rows = job.get("strategy", {}).get("matrix", {}).get("include", [])
            assert len(name) < 100
            assert len(rows) <= 256
            assert all(len(row["name"]) <= 100 for row in rows)
            assert all(
                step.get("uses", "actions/").startswith(("actions/", "docker://")) for step in job["steps"]
            )
            assert not any("${{" in step.get("run", "") for step in job["steps"])
        assert "${{ github.event.pull_request.title" not in str(workflow)
    actionlint("-ignore", "label .* is unknown")
    check_schema("github-workflows", Path(".github/workflows").iterdir())


def test_our_own_workflows():
    assert github.run(argparse.Namespace(file=REPOSITORY / "pipelines", check=True)) == 0
    actionlint(cwd=REPOSITORY)


@given(st.text("${} '\"\\\na&!"))
def test_a_command_does_what_it_says_and_holds_no_expression(words):
    written = text.command("printf %s '" + words.replace("'", "'\\''") + "${{'")
    assert "${{" not in written
    assert subprocess.check_output(["bash", "-c", written], text=True) == words + "${{"


@pytest.mark.parametrize(
    ("pipeline", "complaint"),
    [
        (sized(1000), "finds only 1,000"),
        (LEAST.replace("tests}", "tests, job_timeout: 200h}"), "after 5 days"),
        (LEAST + "\ngithub: {tags: '${{ matrix.os }}'}", "would not take"),
    ],
    ids=["artifacts", "time", "expression"],
)
def test_what_github_would_refuse_is_refused(command, pipeline, complaint):
    with pytest.raises(UsageError, match=complaint):
        command(pipeline)


def test_a_labs_steps(generated, capsys):
    workflows = generated(LAB)
    assert capsys.readouterr().err == ""
    assert len(LAB.splitlines()) < 150
    on, jobs = workflows["merge-request"]["on"], workflows["merge-request"]["jobs"]
    assert "labeled" in on["pull_request"]["types"]
    assert "labels.*.name, 'npu-tests')" in jobs["e2e-a3"]["if"]
    assert (jobs["kernels-a3"]["runs-on"], jobs["e2e-a3"]["runs-on"]) == (["cpu-arm"], ["a3-4"])
    lengths = {path.stem: len(path.read_text().splitlines()) for path in Path(".github/workflows").iterdir()}
    assert (lengths["ci-lib-merge-request"] <= 354, lengths["ci-lib-nightly"] <= 570) == (True, True)
    assert jobs["e2e-a3"]["container"]["options"].endswith("-e ASCEND_VISIBLE_DEVICES")
    nightly = workflows["nightly"]["jobs"]
    models = [job for name, job in nightly.items() if name.startswith("models")]
    assert sorted(job["runs-on"][0] for job in models) == ["a3-2", "a3-4", "a3-8"]
    assert {job["environment"] for job in models} == {"models"}
    assert "secrets.HF_TOKEN" in str(models[0]["steps"])
    assert nightly["tell"]["if"] == "${{ failure() }}"


def test_only_our_own_files_are_replaced_or_removed(command):
    flows = "\nworkflows: {%s: {stages: {s: {suite: unit}}}}"
    assert [command(LEAST + flows % "a", check=True), command(LEAST + flows % "a")] == [1, 0]
    mine = Path(".github/workflows/ci-lib-mine.yml")
    mine.write_text("on: push")
    assert [command(LEAST + flows % "b", check) for check in (True, False, True)] == [1, 0, 0]
    assert sorted(path.name for path in mine.parent.iterdir()) == ["ci-lib-b.yml", mine.name]
    with pytest.raises(UsageError, match="not written by ci-lib"):
        command(LEAST + flows % "mine")
    assert mine.read_text() == "on: push"
