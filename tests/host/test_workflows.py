"""Workflows on this machine. Most suites here are commands, which start without importing torch."""

import json
import signal
import sys
import xml.etree.ElementTree as ET

import pytest

from tests.installing import call
from tests.support import read_junit, wait_until

HEAD = """
version: 1
matrices:
  modes: {axes: {MODE: [a, b]}}
  more-modes: {axes: {MODE: [a, b, c]}}
  chips: {axes: {device: [A2, A3]}}
  old: {axes: {torch: 1.13.1}}
suites:
  unit: {command: 'echo unit-$MODE >> $SCRATCH/order; test ! -e $SCRATCH/break-$MODE'}
  later: {command: 'echo later >> $SCRATCH/order'}
workflows:
  nightly:
    stages:
"""
NOTE = "echo {} >> $SCRATCH/order".format


def write(project, **stages):
    project.write(
        "pipelines/ci.yml", HEAD + "".join(f"      {k}: {json.dumps(v)}\n" for k, v in stages.items())
    )


def order(project):
    """What has run since the last look."""
    path = project.scratch / "order"
    ran = path.read_text().split() if path.exists() else []
    path.write_text("")
    return ran


def outcomes(ran):
    return {
        suite.get("name").partition(":")[0]: [child.tag for case in suite.iter("testcase") for child in case][
            :1
        ]
        for suite in ET.parse(ran.junit).getroot()
    }


def test_steps_run_in_dependency_order_and_pass_their_artifacts_on(project):
    write(
        project,
        build=[
            {"name": "pack", "run": ["cd dist", "cat wheel >> $SCRATCH/order"], "needs": "wheel"},
            {"name": "wheel", "run": "mkdir -p dist; echo wheel > dist/wheel", "artifacts": ["dist", "docs"]},
        ],
        test={"suite": "unit", "matrix": "modes"},
    )
    ran = project.call("run", "nightly")
    assert (ran.code, order(project)) == (0, ["wheel", "unit-a", "unit-b"])
    assert "nightly: passed (4 jobs: 4 passed)" in ran.output
    assert "nothing new is at the artifact path docs" in ran.output
    assert "artifact path dist" not in ran.output


def test_a_failed_cell_holds_up_only_what_needs_it_and_is_rerun_with_that(project):
    write(
        project,
        build=[{"name": "wheel", "run": NOTE("wheel")}, {"name": "lint", "run": NOTE("lint")}],
        test={"suite": "unit", "matrix": "modes", "needs": "wheel"},
        last=[{"suite": "later", "needs": "unit"}, {"name": "free", "run": NOTE("free"), "needs": []}],
    )
    assert project.call("run", "nightly", "--failed").code == 2
    (project.scratch / "break-a").touch()
    ran = project.call("run", "nightly")
    assert (ran.code, order(project)) == (1, ["wheel", "lint", "unit-a", "unit-b", "free"])
    assert "it waits for unit, which failed" in ran.output
    assert {job: tags for job, tags in outcomes(ran).items() if tags} == {
        "unit [MODE.a]": ["failure"],
        "later": ["skipped"],
    }

    (project.scratch / "break-a").unlink()
    assert (project.call("run", "nightly", "--failed").code, order(project)) == (
        0,
        ["wheel", "unit-a", "later"],
    )
    ran = project.call("run", "nightly", "--failed")
    assert (ran.code, order(project), "Nothing failed" in ran.output) == (5, [], True)


def test_only_the_failed_tests_of_a_job_are_rerun(project):
    project.write("pipelines/ci.yml", "version: 1\nsuites: {unit: {tests: test_it.py}}")
    project.write("test_it.py", "def test_good(): pass\ndef test_bad(): assert False")
    assert project.call("run", "unit").code == 1
    assert project.call("run", "unit", "--failed").outcomes == {"test_bad": "failure"}


@pytest.mark.slow
def test_a_part_of_a_job_amends_its_result_and_hides_no_failure(project):
    def reported(*flags):
        ran = project.call("report", "ci-results", "--junit", ran_all, *flags)
        return ran.code, {name: case.outcome for name, case in read_junit(ran_all).items()}

    ran_all = project.scratch / "all.xml"
    project.write(
        "pipelines/ci.yml",
        """
        version: 1
        suites: {unit: {tests: tests}}
        workflows: {w: {stages: {check: {name: lint, run: "true"}, test: {suite: unit}}}}
        """,
    )
    project.write("tests/test_it.py", "def test_good(): pass\ndef test_bad(): assert False")
    project.write("tests/test_late.py", "import lacking")
    ran = project.call("run", "unit", "--only", "./tests/test_it.py::test_good", "--only", "test_gone")
    assert (ran.outcomes, "no test matches 'test_gone'" in ran.output) == ({"test_good": "passed"}, True)
    assert reported("--expect", "w")[0] == 3

    assert project.call("run", "w").code == 1
    assert project.call("run", "unit", "--only", "tests/test_it.py", "--", "-k", "good").code == 0
    for words in (["-xk", "good"], ["-vkgood"]):
        assert project.call("run", "unit", "--", *words).outcomes["test_good"] == "passed"
    whole = {"lint": "passed", "test_good": "passed", "test_bad": "failure", "tests.test_late": "error"}
    assert reported() == reported("--expect", "w") == (1, whole)

    project.write("tests/test_it.py", "def test_good(): pass\ndef test_bad(): pass")
    project.write("tests/test_late.py", "def test_late(): pass")
    assert set(project.call("run", "w", "--failed").outcomes) == {"lint", "test_bad", "test_late"}
    whole = dict.fromkeys(["lint", "test_good", "test_bad", "test_late"], "passed")
    assert reported() == reported("--expect", "w") == (0, whole)
    assert project.call("run", "w", "--failed").code == 5


@pytest.mark.slow
def test_a_failure_in_one_shard_is_rerun_after_another_shard_has_passed(project):
    project.write(
        "pipelines/ci.yml", "version: 1\nsuites: {unit: {command: [test -e $SCRATCH/mended, 'true']}}"
    )
    assert [project.call("run", "unit", "--shard", shard).code for shard in ("1/2", "2/2")] == [1, 0]
    (project.scratch / "mended").touch()
    assert project.call("run", "unit", "--failed").outcomes == {"test -e $SCRATCH/mended": "passed"}
    assert project.call("report", "ci-results").code == 0


def test_a_chinese_name_runs_from_a_subfolder(project):
    project.write(".git/HEAD", "")
    project.write(
        "pipelines/ci.yml",
        "version: 1\nsuites: {单元: {command: 'true'}}\nworkflows: {w: {stages: {t: {suite: 单元}}}}",
    )
    env = {"LC_ALL": "POSIX", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    ran = project.run("run", "w", env=env, under=["env", "--chdir=pipelines"])
    assert (ran.code, "Set PYTHONUTF8=1" in ran.output) == (2, True)
    ran = project.run("run", "w", env={"LC_ALL": "POSIX"}, under=["env", "--chdir=pipelines"])
    assert (ran.code, ran.outcomes) == (0, {"true": "passed"})


def test_a_failed_command_ends_its_step_and_shows_in_the_reports(project):
    lines = ["echo '<b>why</b>'", "false && true", NOTE("unreached")]
    write(project, check={"name": "lint", "run": lines}, test={"suite": "later"})
    ran = project.call("run", "nightly")
    assert (ran.code, order(project)) == (1, [])
    assert "<b>why</b>" in ran.cases["lint"].text
    report = project.call("report", "ci-results", "--expect", "nightly")
    assert report.code == 1
    assert "the commands of lint: exited with code 1" in report.output
    assert "later: not run: it waits for lint, which failed" in report.output


def test_an_allowed_failure_fails_nothing_and_holds_up_nothing(project):
    write(project, check={"name": "lint", "run": "exit 7", "allow_failure": True}, test={"suite": "later"})
    ran = project.call("run", "nightly")
    assert (ran.code, order(project), ran.outcomes["lint"]) == (0, ["later"], "failure")
    assert project.call("report", "ci-results", "--expect", "nightly").code == 0


def test_cells_of_other_machines_are_not_run_and_nothing_is_not_green(project):
    steps = [{"suite": "unit", "matrix": "chips"}, {"suite": "later", "matrix": "old"}]
    write(project, check={"name": "lint", "run": "true"}, test=steps)
    ran = project.call("run", "nightly")
    assert (ran.code, order(project)) == (5, [])
    assert ran.output.count("NOT RUN") == 3
    assert "the cell says device A3, found none" in ran.output
    assert "the cell says torch 1.13.1, found" in ran.output
    assert project.call("report", "ci-results", "--expect", "nightly").code == 5
    assert project.call("run", "nightly", "--cell", "A2").code == 3

    write(project, test=[*steps, {"name": "here", "suite": "later"}])
    assert (project.call("run", "nightly").code, order(project)) == (0, ["later"])


def test_cells_are_chosen_by_axis_through_nox(project):
    write(project, test={"suite": "unit", "matrix": "more-modes"})
    project.write("noxfile.py", "from ci_lib.nox import add_sessions\nadd_sessions()")
    nox = (sys.executable, "-m", "nox", "-s", "nightly", "--", "--cell", "MODE=a,MODE=c")
    call(*nox, cwd=project.folder, env=project.env)
    assert order(project) == ["unit-a", "unit-c"]


# Its child leaves the session, loses its parent, and ignores SIGTERM.
STUBBORN = "(trap '' TERM; setsid tail -f /dev/null &); touch $SCRATCH/started"


@pytest.mark.parametrize(("rest", "timeout", "code"), [("true", 600, 0), ("tail -f /dev/null", 1, 1)])
def test_a_command_leaves_no_process(project, rest, timeout, code):
    write(project, check={"name": "slow", "run": [STUBBORN, rest], "timeout": timeout})
    ran = project.call("run", "nightly")
    assert (ran.code, project.processes()) == (code, [])
    assert ("timed out after 1 s" in ran.cases["slow"].message) == bool(code)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_the_whole_workflow(project, number):
    slow = {"name": "slow", "run": [STUBBORN, "tail -f /dev/null"], "allow_failure": True}
    write(project, first={"name": "quick", "run": "true"}, check=slow, test={"suite": "later"})
    process = project.start("run", "nightly")
    wait_until((project.scratch / "started").exists)
    process.send_signal(number)
    ran = project.finish(process)
    if number == signal.SIGKILL:
        wait_until(lambda: not project.processes())
        assert not ran.junit.exists()
    else:
        assert (ran.code, project.processes()) == (128 + number, [])
        assert ran.outcomes == {"quick": "passed", "slow": "error", "later": "error"}
    assert order(project) == []
    assert project.call("report", "ci-results", "--expect", "nightly").code in (1, 3)
