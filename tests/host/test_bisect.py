"""`ci-lib bisect`, on real repositories."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from ci_lib.host.bisect import rules
from ci_lib.host.bisect.rules import FAILED, Trial
from ci_lib.host.bisect.search import read_trials
from tests.support import wait_until

pytestmark = pytest.mark.slow

TEST = "test_a.py::test_a"
GOOD, BAD = "def f(): return 1", "def f(): return 2"


@pytest.fixture(autouse=True)
def one_trial_for_each_commit(monkeypatch):
    """These faults show every time, so one pass is proof. test_bisection.py has the search's statistics."""
    monkeypatch.setattr(rules, "CONFIDENCE", 0.7)


def git(project, *words):
    identity = ("-c", "user.name=ci", "-c", "user.email=ci@example.com")
    return subprocess.check_output(["git", *identity, *words], cwd=project.folder, text=True).strip()


def history(project, sources, file="lab.py", more_tests="", tracked=()):
    git(project, "init", "--quiet")
    project.write("test_a.py", f"import lab\ndef test_a(): assert lab.f() == 1\n{more_tests}")
    commits = []
    for source in sources:
        project.write(file, source)
        git(project, "add", "test_a.py", file, *tracked)
        git(project, "commit", "--quiet", "--allow-empty", "-m", "change")
        commits.append(git(project, "rev-parse", "HEAD"))
    return commits


def bisect(project, good, *flags):
    ran = project.call("bisect", TEST, "--good", good, "--json", *flags)
    return ran.code, json.loads(ran.output.splitlines()[-1])


def test_a_hang_is_found_and_the_checkout_is_left_alone(project):
    commits = history(project, [GOOD, GOOD, "import signal\ndef f(): signal.pause()", BAD])
    project.write("lab.py", "not committed")
    code, found = bisect(project, commits[0], "--timeout", "2")
    assert (code, found["first_bad"]) == (0, commits[2])
    assert (project.folder / "lab.py").read_text() == "not committed"
    assert git(project, "rev-parse", "HEAD") == commits[-1]


def test_a_fault_that_shows_every_other_time(project, monkeypatch):
    monkeypatch.undo()  # the real confidence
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
        ran = project.call("bisect", TEST, *flags)
        assert (ran.code, words in ran.output) == (2, True)


def test_a_failure_that_moves_to_another_line_is_the_same_failure(project):
    crash = "import os\ndef f(): os.abort()"
    commits = history(project, [GOOD, crash, f"import sys\n{crash}"])
    ran = project.call("bisect", TEST, "--good", commits[0])
    assert (ran.code, f"first bad: {commits[1]}" in ran.output) == (0, True)
    assert "lab.py:2" in ran.output
    assert "lab.py:3" in ran.output
    assert "#" not in ran.output


def test_in_a_whole_file_the_assertion_of_another_test_is_another_failure(project):
    sources = [f"{GOOD}\nG = 1", f"{GOOD}\nG = 2", f"{BAD}\nG = 1"]
    commits = history(project, sources, more_tests="def test_b(): assert int(lab.G) == 1")
    ran = project.call("bisect", "test_a.py", "--good", commits[0], "--json")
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
    ran = project.call("bisect", TEST, "--good", commits[0])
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
        night = project.call("run", "unit", "--matrix", "m")
        report = project.call("report")
    reproduce, find = (
        shlex.split(text.partition(start)[2].splitlines()[0])
        for text, start in ((night.output, "To reproduce: ci-lib "), (report.output, "    ci-lib "))
    )
    assert project.call(*reproduce).outcomes == {"test_a": "failure"}
    assert f"first bad: {commits[1]}" in project.call(*find).output


def test_trials_are_no_results_of_the_checkout(project):
    project.write("pipelines/ci.yml", "version: 1\nsuites: {bisect: {tests: test_a.py}}")
    commits = history(project, [GOOD, BAD])
    assert project.call("run", "bisect").code == 1
    assert bisect(project, commits[0], "--suite", "bisect")[1]["first_bad"] == commits[1]
    assert project.call("report").code == 1
    assert project.call("run", "bisect", "--failed").code == 1


def users_python(project, *folders):
    """Returns the interpreter and the site folder of an environment that has all of ours, and these folders."""
    environment = project.scratch / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    [site] = environment.glob("lib/*/site-packages")
    ours = [entry for entry in sys.path if entry.endswith("-packages")]
    (site / "more.pth").write_text("\n".join(map(str, [*ours, *folders])))
    return environment / "bin/python", site


def test_an_editable_install_from_any_folder_and_an_absolute_path(project):
    commits = history(project, [GOOD, BAD, BAD], "python/lab/__init__.py")
    python, _ = users_python(project, project.folder / "python")
    (project.scratch / "link").symlink_to(project.folder)
    test = project.scratch / "link" / TEST
    ran = project.call("bisect", test, "--good", commits[0], "--python", python)
    assert (ran.code, f"first bad: {commits[1]}" in ran.output) == (0, True)


@pytest.mark.parametrize("way", ["installed", "another clone", "absolute path", "child"])
def test_code_from_elsewhere_is_refused(project, way):
    python, site = users_python(project, project.scratch / "clone")
    folder = project.folder / "python"
    start = f"import sys; sys.path.insert(0, {str(folder)!r})"
    if way == "absolute path":
        project.write("conftest.py", start)
    if way == "child":
        code = f"{start}; import lab; exit(lab.f())"
        project.write(
            "lab.py",
            f"import subprocess, sys\ndef f(): return subprocess.call([sys.executable, '-c', {code!r}])",
        )
    commits = history(project, [GOOD, BAD], "python/lab/__init__.py", tracked=["."])
    if way in ("installed", "another clone"):
        shutil.copytree(folder / "lab", (site if way == "installed" else project.scratch / "clone") / "lab")
    ran = project.call("bisect", TEST, "--good", commits[0], "--python", python)
    assert (ran.code, "lab/__init__.py, which is not from that commit" in ran.output) == (2, True)


def test_an_installed_copy_whose_compiled_part_may_be_stale_is_refused(project):
    import _ctypes_test

    python, site = users_python(project)
    commits = history(project, [f"from . import _ctypes_test\n{BAD}"] * 2, "python/lab/__init__.py")
    shutil.copytree(project.folder / "python/lab", site / "lab")
    shutil.copy(_ctypes_test.__file__, site / "lab")
    ran = project.call("bisect", TEST, "--good", commits[0], "--python", python)
    assert (ran.code, ".so, which is not from that commit" in ran.output) == (2, True)


def test_setup_installs_nothing_into_the_users_environment(project):
    def pack(source):
        with zipfile.ZipFile(project.folder / wheel, "w") as archive:
            archive.writestr("lab.py", source)
            archive.writestr("lab-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: lab\nVersion: 1\n")
            archive.writestr("lab-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            archive.writestr("lab-1.dist-info/RECORD", "")
        git(project, "add", wheel)
        return history(project, [source], "python/lab.py")[0]

    wheel = "lab-1-py3-none-any.whl"
    install = f"pip install --no-index --force-reinstall {wheel}"
    project.write("pipelines/ci.yml", f"version: 1\nsuites: {{unit: {{tests: test_a.py, setup: {install}}}}}")
    python, site = users_python(project)
    git(project, "init", "--quiet")
    commits = [pack(GOOD), pack(BAD)]
    subprocess.run([python, "-m", *install.split()], cwd=project.folder, check=True)
    before = {path: path.stat().st_ctime_ns for path in site.rglob("*")}
    assert bisect(project, commits[0], "--suite", "unit", "--python", python)[1]["first_bad"] == commits[1]
    assert {path: path.stat().st_ctime_ns for path in site.rglob("*")} == before


def test_a_submodule_with_a_relative_url_from_within_a_hook_of_git(project):
    project.env |= {
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": "protocol.file.allow",
        "GIT_CONFIG_VALUE_0": "always",
    }
    versions = history(project, [GOOD, BAD])
    os.rename(project.folder / ".git", project.scratch / "lab.git")
    (project.folder / "lab.py").unlink()
    project.write("pytest.ini", "[pytest]\npythonpath = lib")
    project.write(".gitmodules", '[submodule "lib"]\npath = lib\nurl = ../lab.git')
    git(project, "init", "--quiet")
    git(project, "remote", "add", "origin", str(project.scratch / "project.git"))
    git(project, "add", ".")
    for version in versions:
        git(project, "update-index", "--add", "--cacheinfo", f"160000,{version},lib")
        git(project, "commit", "--quiet", "-m", "change")
    index = project.folder / ".git/index"
    before, project.env["GIT_INDEX_FILE"] = index.read_bytes(), str(index)
    assert bisect(project, "HEAD~")[1]["first_bad"] == git(project, "rev-parse", "HEAD")
    assert index.read_bytes() == before

    shutil.rmtree(project.scratch / "lab.git")
    ran = project.call("bisect", TEST, "--good", "HEAD~")
    assert (ran.code, "lab.git' does not exist" in ran.output) == (2, True)
