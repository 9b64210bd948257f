"""A required check passes only if the tests ran, or says which did not."""

import json

import pytest

from ci_lib.cli import main
from ci_lib.devices.gates import refusal
from ci_lib.model.gates import Gate
from ci_lib.model.hardware.devices import Device, Machine
from tests.platforms.services.base import in_job
from tests.platforms.services.github import GitHub
from tests.platforms.services.gitlab import GitLab
from tests.reports.nights import passed, skipped, write_job

PIPELINE = """
    version: 1
    registry: registry.example.com/lab
    gitlab: {install: ../ci-lib}
    github: {install: ../ci-lib, login: true, buildctl_image: ""}
    runners:
      A2: {count: 2, tags: a2, only_if: HAS_A2}
    matrices:
      chips: {%s axes: {device: A2}}
    suites:
      unit: {tests: tests, fallback_packages: []}
      npu: {tests: tests, backend: hccl %s}
    workflows:
      review:
        stages: {test: [{suite: unit}, {suite: npu, matrix: chips %s}]}
"""


def states(run):
    return {suite["name"]: suite["jobs"][0]["state"] for suite in run.report["suites"]}


@pytest.mark.parametrize("kind", [GitLab, GitHub])
@pytest.mark.parametrize("changes", ["", ", changes: src"])
def test_a_fork_that_cannot_see_the_variable_is_red_and_says_why(new_service, kind, changes):
    service = new_service(kind, PIPELINE % ("", changes, ""))
    service.variables["HAS_A2"], service.forks_run_here = "1", False
    run = service.run("merge_request", "fix", is_fork=True)
    assert (service.is_green(run), states(run)) == (False, {"unit": "passed", "npu": "missing"})
    assert "for a fork, so it gets none of the project's variables and secrets, such as HAS_A2" in str(
        run.report
    )


@pytest.mark.parametrize("kind", [GitLab, GitHub])
@pytest.mark.parametrize(("variables", "state"), [({"HAS_A2": "1"}, "passed"), ({}, "not run")])
def test_the_projects_own_request_goes_by_the_variable(new_service, kind, variables, state):
    service = new_service(kind, PIPELINE % ("", "", ""))
    service.variables = variables
    run = service.run("merge_request", "fix")
    assert (service.is_green(run), states(run)["npu"]) == (True, state)


@pytest.mark.parametrize(
    ("event", "is_fork", "labels", "job"),
    [
        ("merge_request", True, ("npu",), "npu-a2-fork"),
        ("merge_request", False, ("npu",), "npu-a2"),
        ("merge_request", True, (), None),
        ("merge_group", False, (), "npu-a2"),
    ],
)
def test_on_github_a_labelled_fork_and_a_merge_queue_get_their_container_job(
    new_service, event, is_fork, labels, job
):
    service = new_service(GitHub, PIPELINE % ("image: cpu,", "", ", label: npu"))
    service.variables["HAS_A2"] = "1"
    service.secrets = {"CI_LIB_REGISTRY_USER": "lab", "CI_LIB_REGISTRY_PASSWORD": "secret"}
    run = service.run(event, "fix", is_fork=is_fork, labels=labels)
    started = [name for name, result in run.results.items() if name.startswith("npu") and result != "skipped"]
    assert (service.is_green(run), started) == (True, [job] if job else [])
    assert states(run)["npu"] == ("passed" if job else "not run")


def test_a_test_that_no_job_had_the_devices_for_is_named(tmp_path, capsys):
    (tmp_path / "pipelines").mkdir()
    (tmp_path / "tests").mkdir()
    (tmp_path / "pipelines/ci.yml").write_text(
        "version: 1\nmatrices: {m: {axes: {N: [1, 2]}}}\nsuites: {unit: {tests: tests}}\n"
        "workflows: {w: {stages: {s: {suite: unit, matrix: m}}}}"
    )
    too_few = refusal(Gate(devices=16), Machine("hccl", (Device(0, "Ascend910B3"),)))
    others = [skipped("t.py::test_16", too_few), skipped("t.py::test_old", "needs cann <8, found 9")]
    write_job(tmp_path / "ci-results", [passed("t.py::test_8"), *others], {"N": "1"})
    write_job(
        tmp_path / "ci-results",
        [passed("t.py::test_2"), skipped("t.py::test_8", "needs 8 devices, found 2"), *others],
        {"N": "2"},
    )
    with in_job(tmp_path, {}):
        assert main(["report", "--expect", "w"]) == 0
    [notice] = json.loads((tmp_path / "ci-results/report.json").read_text())["notices"]
    assert notice.startswith("No job had enough devices for 1 test: t.py::test_16 (16 devices).")
    assert notice in capsys.readouterr().out
