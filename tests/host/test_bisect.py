"""`ci-lib bisect`, on real repositories."""

import json
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from ci_lib.decisions.bisection import FAILED, Trial
from ci_lib.host.bisecting import read_trials
from tests.support import wait_until

pytestmark = pytest.mark.slow

TEST = "test_a.py::test_a"
GOOD, BAD = "def f(): return 1", "def f(): return 2"


def git(project, *words):
    identity = ("-c", "user.name=ci", "-c", "user.email=ci@example.com")
    return subprocess.check_output(["git", *identity, *words], cwd=project.folder, text=True).strip()


def history(project, sources, file="lab.py", more_tests=""):
    git(project, "init", "--quiet")
    project.write("test_a.py", f"import lab\ndef test_a(): assert lab.f() == 1\n{more_tests}")
    commits = []
    for source in sources:
        project.write(file, source)
        git(project, "add", "test_a.py", file)
        git(project, "commit", "--quiet", "--allow-empty", "-m", "change")
        commits.append(git(project, "rev-parse", "HEAD"))
    return commits


def bisect(project, good, *flags):
    ran = project.run("bisect", TEST, "--good", good, "--json", *flags)
    return ran.code, json.loads(ran.output.splitlines()[-1])


def test_a_hang_is_found_and_the_checkout_is_left_alone(project):
    commits = history(project, [GOOD, GOOD, "import signal\ndef f(): signal.pause()", BAD])
    project.write("lab.py", "not committed")
    code, found = bisect(project, commits[0], "--timeout", "2")
    assert (code, found["first_bad"]) == (0, commits[2])
    assert (project.folder / "lab.py").read_text() == "not committed"
    assert git(project, "rev-parse", "HEAD") == commits[-1]


def test_a_fault_that_shows_every_other_time(project):
    sometimes = """
        import os
        def f():
            with open(os.environ["SCRATCH"] + "/calls", "a") as calls:
                calls.write(".")
                return 2 - calls.tell() % 2
    """
    commits = history(project, [GOOD, GOOD, sometimes, sometimes])
    code, found = bisect(project, commits[0])
    assert (code, found["first_bad"]) == (0, commits[2])
    assert found["confidence"] >= 0.95


def test_setup_runs_and_a_commit_that_does_not_build_is_set_aside(project):
    project.write("pipelines/ci.yml", "version: 1\nsuites: {unit: {tests: test_a.py, setup: sh build.sh}}")
    scripts = [f"echo '{GOOD}' > lab.py", "exit 1", f"echo '{BAD}' > lab.py"]
    commits = history(project, scripts, "build.sh")
    code, found = bisect(project, commits[0], "--suite", "unit")
    assert (code, found["first_bad"], found["suspects"]) == (1, None, commits[1:])
    assert list(found["set_aside"]) == [commits[1]]


def test_another_failure_is_set_aside_and_the_ends_are_checked(project):
    commits = history(project, [GOOD, "def f(): raise KeyError", BAD, BAD])
    assert "KeyError" in bisect(project, commits[0])[1]["set_aside"][commits[1]]
    for flags, words in (
        (["--good", commits[2]], "fails at the good end too"),
        (["--good", commits[1]], "cannot be judged"),
        (["--good", "HEAD", "--bad", commits[0]], "no ancestor"),
    ):
        ran = project.run("bisect", TEST, *flags)
        assert (ran.code, words in ran.output) == (2, True)


def test_a_failure_that_moves_to_another_line_is_the_same_failure(project):
    crash = "import os\ndef f(): os.abort()"
    commits = history(project, [GOOD, crash, f"import sys\n{crash}"])
    ran = project.run("bisect", TEST, "--good", commits[0])
    assert (ran.code, f"first bad: {commits[1]}" in ran.output) == (0, True)
    assert "lab.py:2" in ran.output
    assert "lab.py:3" in ran.output
    assert "#" not in ran.output


def test_in_a_whole_file_the_assertion_of_another_test_is_another_failure(project):
    sources = [f"{GOOD}\nG = 1", f"{GOOD}\nG = 2", f"{BAD}\nG = 1"]
    commits = history(project, sources, more_tests="def test_b(): assert int(lab.G) == 1")
    ran = project.run("bisect", "test_a.py", "--good", commits[0], "--json")
    found = json.loads(ran.output.splitlines()[-1])
    assert (ran.code, found["suspects"], list(found["set_aside"])) == (1, commits[1:], [commits[1]])


def test_it_resumes(project):
    waiting = """
        import os, signal
        def f():
            if not os.path.exists(mark := os.environ["SCRATCH"] + "/waiting"):
                os.mkdir(mark)
                signal.pause()
            return 1
    """
    commits = history(project, [GOOD, waiting, BAD])
    first = project.start("bisect", TEST, "--good", commits[0])
    wait_until((project.scratch / "waiting").exists)
    first.send_signal(signal.SIGTERM)
    assert project.finish(first).code == 143
    ran = project.run("bisect", TEST, "--good", commits[0])
    assert "resuming after trial 2" in ran.output
    assert f"first bad: {commits[2]}" in ran.output


def test_the_stored_trials_of_a_released_version_are_read():
    sample = Path(__file__).parent.parent / "stored/samples/bisect.trials"
    assert read_trials(sample) == [Trial(3, FAILED, "assert N == N")]


def test_the_reports_commands_reproduce_and_bisect_a_matrix_jobs_failure(project):
    project.write(
        "pipelines/ci.yml",
        "version: 1\nmatrices: {m: {axes: {MODE: [a, b]}}}\nsuites: {unit: {tests: test_a.py}}",
    )
    commits = history(project, [GOOD, "import os\ndef f(): return 1 + (os.environ['MODE'] == 'b')", GOOD])
    for commit in commits[:2]:
        git(project, "checkout", "--quiet", commit)
        night = project.run("run", "unit", "--matrix", "m")
        report = project.run("report")
    reproduce, find = (
        shlex.split(text.partition(start)[2].splitlines()[0])
        for text, start in ((night.output, "To reproduce: ci-lib "), (report.output, "    ci-lib "))
    )
    assert project.run(*reproduce).outcomes == {"test_a": "failure"}
    assert f"first bad: {commits[1]}" in project.run(*find).output


def test_trials_are_no_results_of_the_checkout(project):
    project.write("pipelines/ci.yml", "version: 1\nsuites: {bisect: {tests: test_a.py}}")
    commits = history(project, [GOOD, BAD])
    assert project.run("run", "bisect").code == 1
    assert bisect(project, commits[0], "--suite", "bisect")[1]["first_bad"] == commits[1]
    assert project.run("report").code == 1
    assert project.run("run", "bisect", "--failed").code == 1
