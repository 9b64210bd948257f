"""Suites with several nodes in plans and in generated pipelines."""

import json
import re

import pytest
from ruamel.yaml import YAML

from tests.support import REPOSITORY

EXAMPLE = re.search(r"```yaml\n(version: 1.*?)```", (REPOSITORY / "docs/nodes.md").read_text(), re.DOTALL)[1]
ALONE = "version: 1\nsuites: {s: {nodes: 2, command: 'test $WORLD_SIZE = 1'}}\n"


@pytest.fixture
def lab(project):
    project.write("pipelines/ci.yml", EXAMPLE)
    project.write("tests/e2e/test_a.py", "")
    return project


def test_with_no_cluster_the_plan_says_so_and_nothing_is_green(project):
    project.write("pipelines/ci.yml", ALONE)
    assert "no: needs 2 nodes, and no cluster is set up" in project.run("plan").output
    ran = project.run("run", "s")
    assert (ran.code, "give `ci-lib run` --nnodes" in ran.output) == (5, True)
    ran = project.run("gitlab")
    assert (ran.code, "Add one under `clusters`" in ran.output) == (2, True)
    assert project.run("run", "s", "--nnodes", "1").code == 0


def test_a_missing_client_is_named(project):
    project.write("pipelines/ci.yml", ALONE + "clusters: {lab: {srun: --partition=npu}}")
    ran = project.run("run", "s", env={"PATH": str(project.scratch)})
    assert (ran.code, "this machine has no srun" in ran.output) == (2, True)


def test_each_cell_takes_the_cluster_with_its_device(lab):
    jobs = json.loads(lab.run("plan", "nightly", "--json").output)["jobs"]
    assert {job["axes"]["device"]: (job["cluster"], job["nodes"]) for job in jobs} == {
        "A2": ("hpc", 2),
        "A3": ("cloud", 2),
    }
    assert "on 2 nodes of cloud" in lab.run("plan").output


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ("{tags: x}", "neither `srun` nor `pod`"),
        ("{pod: {spec: {}}}", "no list of `containers`"),
        ("{srun: -p x, kubectl: -n y}", "`kubectl` goes only with `pod`"),
        ("""{srun: "-p 'x"}""", "Write the arguments as a list"),
    ],
)
def test_slips(project, entry, complaint):
    project.write("pipelines/ci.yml", f"{ALONE}clusters: {{lab: {entry}}}")
    ran = project.run("plan")
    assert (ran.code, "ci.yml:3" in ran.output, complaint in ran.output) == (2, True, True)


def test_on_gitlab_a_runner_without_chips_submits_once_the_image_is_pushed(lab):
    assert lab.run("gitlab").code == 0
    document = YAML(typ="safe").load(lab.folder / ".gitlab-ci.yml")
    jobs = [
        job
        for job in document.values()
        if isinstance(job, dict) and "CI_LIB_CELL" in job.get("variables", {})
    ]
    slurm, kubernetes = ({**document[job["extends"]], **job} for job in jobs)
    assert (slurm["tags"], slurm["needs"]) == (["slurm-login"], [])
    assert (kubernetes["tags"], kubernetes["image"]["name"]) == (
        ["in-cluster"],
        "registry.example.com/tools/kubectl-python",
    )
    assert "--push" in str(document[kubernetes["needs"][0]["job"]]["script"])
    assert "--here" not in str([slurm["script"], kubernetes["script"]])


def test_on_github_too(lab):
    assert lab.run("github").code == 0
    jobs = YAML(typ="safe").load(lab.folder / ".github/workflows/ci-lib-nightly.yml")["jobs"]
    [submitting] = [job for job in jobs.values() if job["runs-on"] == ["in-cluster"] and "needs" in job]
    assert submitting["container"] == {"image": "registry.example.com/tools/kubectl-python"}
    assert submitting["needs"][0].startswith("images")
