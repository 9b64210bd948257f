"""`--affected`, with real processes. These projects need no torch, which keeps them quick."""

import re
import shutil
import signal

import pytest

from tests.support import Project, wait_until

LIBRARY = """
    import logging
    import os

    log = logging.getLogger(__name__)
    LIMIT = 3
    UNUSED = 4

    def in_parent():
        return LIMIT

    def in_fork():
        return 1

    def in_spawn():
        return 1

    def in_program():
        return 1

    def in_killed_child():
        return 1

    def never_called():
        return 1

    def mode():
        return os.environ.get("lab_mode", "")
"""
CHILD = """
    import multiprocessing
    from lab import core

    def child():
        assert core.in_{0}() == 1

    def test_{0}():
        process = multiprocessing.get_context("{0}").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
"""
TESTS = {
    "parent": "from lab import core\ndef test_parent(): assert core.in_parent() == 3",
    "fork": CHILD.format("fork"),
    "spawn": CHILD.format("spawn"),
    "program": """
        import subprocess, sys
        def test_program(): subprocess.run([sys.executable, "tool.py"], check=True)
    """,
    "killed": """
        import multiprocessing, signal
        from lab import core

        def child(pipe):
            pipe.send(core.in_killed_child())
            signal.pause()

        def test_killed():
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(target=child, args=(theirs,))
            process.start()
            answer = ours.recv()
            process.kill()
            process.join()
            assert answer == 1
    """,
    "data": "import pathlib\ndef test_data(): assert pathlib.Path('data/a.txt').read_text() == 'a'",
    "listing": "import os\ndef test_listing(): assert os.listdir('data') == ['a.txt']",
    "absent": "import os\ndef test_absent(): assert not os.path.exists('data/stop')",
    "optional": """
        import importlib.util
        def test_optional(): assert not importlib.util.find_spec("lab.extra")
    """,
    "variable": "from lab import core\ndef test_variable(): assert core.mode() != 'broken'",
    "output": """
        import pathlib
        def test_output(tmp_path):
            for folder in (tmp_path, pathlib.Path()):
                (folder / "out.txt").write_text("x")
                assert (folder / "out.txt").read_text() == "x"
    """,
}


def write_project(project):
    project.write("lab/__init__.py", "")
    project.write("lab/core.py", LIBRARY)
    project.write("tool.py", "from lab import core\nassert core.in_program() == 1")
    project.write("data/a.txt", "a")
    for name, source in TESTS.items():
        project.write(f"tests/test_{name}.py", source)


def run(project, *flags, **options):
    return project.run("test", "tests", "--affected", *flags, **options)


def that_ran(ran):
    left_out = "not run: unchanged"
    return {name[5:] for name, case in ran.cases.items() if not case.message.startswith(left_out)}


@pytest.fixture(scope="module", params=["warm", pytest.param("cold", marks=pytest.mark.exhaustive)])
def recorded(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("recorded"))
    write_project(project)
    project.flags = ["--cold"] * (request.param == "cold")
    first = run(project, *project.flags, env={"lab_mode": "s3cret-value"})
    assert (first.code, that_ran(first)) == (0, set(TESTS))
    project.close()
    return project


@pytest.fixture
def checkout(project, recorded):
    """The same files in another folder, with the record."""
    shutil.copytree(recorded.folder, project.folder, dirs_exist_ok=True)
    project.env["lab_mode"], project.flags = "s3cret-value", recorded.flags
    return project


def edit(project, path, old, new):
    file = project.folder / path
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_an_unchanged_test_names_its_run_and_never_shows_as_having_run(checkout):
    [first] = [folder.name for folder in (checkout.folder / "ci-results").iterdir() if folder.is_dir()]
    ran = run(checkout, *checkout.flags)
    assert (ran.code, that_ran(ran), set(ran.outcomes.values())) == (0, set(), {"skipped"})
    assert ran.cases["test_fork"].message == f"not run: unchanged since it passed in run {first}"
    assert re.search(r"11 unchanged and not run .* saved \d+\.\d s", ran.output)
    report = checkout.run("report")
    assert (report.code, "11 unchanged" in report.output, "no cell" in report.output) == (0, True, False)
    assert b"s3cret" not in (checkout.folder / "ci-results/passes.sqlite").read_bytes()


def test_each_kind_of_change_runs_just_the_tests_that_it_can_affect(checkout):
    for name in ("fork", "spawn", "killed_child"):
        edit(checkout, "lab/core.py", f"{name}():\n    return 1", f"{name}():\n    return 22")
    checkout.write("data/stop", "")
    checkout.write("lab/extra.py", "")
    ran = run(checkout, *checkout.flags, env={"lab_mode": "broken"})
    broken = {"fork", "spawn", "killed", "absent", "listing", "optional", "variable"}
    assert that_ran(ran) == broken
    assert {name[5:] for name, outcome in ran.outcomes.items() if outcome != "skipped"} == broken
    assert "passed" not in ran.outcomes.values()
    assert that_ran(run(checkout, *checkout.flags)) == broken  # a failure is never reused


def test_explain_gives_each_reason_and_runs_nothing(checkout):
    edit(checkout, "lab/core.py", "LIMIT = 3\nUNUSED = 4", "LIMIT = 33\nUNUSED = 44\ndef added(): pass")
    edit(checkout, "lab/core.py", "program():\n    return 1", "program():\n    return 22")
    checkout.write("data/a.txt", "b")
    checkout.write("tests/test_new.py", "def test_new(): raise SystemExit")
    ran = checkout.run("test", "tests", "--explain", *checkout.flags)
    reasons = dict(re.findall(r"^run   \S+::test_(\w+): (.*)", ran.output, re.MULTILINE))
    assert reasons == {
        "parent": "lab/core.py: LIMIT has changed",
        "program": "lab/core.py: in_program() has changed",
        "killed": "lab/core.py: LIMIT has changed",  # what a killed process ran is not known
        "data": "data/a.txt has changed",
        "new": "it is new, or shares its process with other tests than before",
    }
    assert (ran.code, ran.output.count("nothing has changed since run")) == (0, 7)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("tests/conftest.py", "import pytest\n@pytest.fixture(autouse=True)\ndef everywhere(): pass"),
        ("tests/test_acting.py", "import sys\nsys.setrecursionlimit(2000)"),
        ("pytest.ini", "[pytest]\nfilterwarnings = error"),
    ],
)
def test_a_new_file_that_acts_on_all_tests_runs_them_all(checkout, path, text):
    checkout.write(path, text)
    assert "skip  " not in checkout.run("test", "tests", "--explain", *checkout.flags).output


def test_shards_divide_what_is_left_and_the_report_merges_their_passes(checkout):
    for name in ("data", "listing"):
        edit(checkout, f"tests/test_{name}.py", "assert", "assert True and")
    shards = [run(checkout, "--shard", f"{index}/2", *checkout.flags) for index in (1, 2)]
    assert sorted(map(sorted, map(that_ran, shards))) == [["data"], ["listing"]]
    assert sorted(name[5:] for shard in shards for name in shard.cases) == sorted(TESTS)
    checkout.run("report")
    assert that_ran(run(checkout, *checkout.flags)) == set()


def test_a_damaged_record_is_reported_and_kept_and_everything_runs(project):
    project.write("tests/test_a.py", "def test_a(): pass")
    record = project.write("ci-results/passes.sqlite", "not a database, " * 20)
    ran = run(project)
    assert (ran.code, that_ran(ran), "cannot be used" in ran.output) == (0, {"a"}, True)
    assert record.read_text().startswith("not a database")


def test_in_doubt_a_test_runs(project):
    starts = "import os, subprocess, sys\ndef test_{}(): assert not {}"
    project.write("tests/test_shell.py", starts.format("shell", "subprocess.call('true', shell=True)"))
    project.write("tests/test_system.py", starts.format("system", "os.system('true')"))
    project.write(
        "tests/test_hidden.py", starts.format("hidden", "subprocess.call([sys.executable, '-Ic', ''])")
    )
    project.write(
        "tests/test_flaky.py",
        """
        import os
        def test_flaky():
            mark = os.environ["SCRATCH"] + "/tried"
            if not os.path.exists(mark):
                os.mkdir(mark)
                raise AssertionError
        """,
    )
    project.write("tests/test_plain.py", "def test_plain(): pass")
    assert run(project, "--retries", "1").code == 0
    said = project.run("test", "tests", "--explain").output
    assert dict(re.findall(r"^run   \S+::test_(\w+): (.*)", said, re.MULTILINE)).keys() == {
        *("shell", "system", "hidden", "flaky")
    }
    assert "test_flaky: it failed, or was flaky" in said


def test_an_audit_names_what_native_code_hid_and_an_input_mends_it(project):
    project.write("data/a.txt", "")
    project.write(
        "tests/test_native.py",
        "import ctypes\ndef test_native(): assert ctypes.CDLL(None).access(b'data/a.txt', 0) == 0",
    )
    for flags in ([], ["--input", "data/*.txt", "--results", "ci-results/named"]):
        assert run(project, *flags).code == 0
    (project.folder / "data/a.txt").unlink()
    assert run(project, "--input", "data/*.txt", "--results", "ci-results/named").code == 1
    audit = run(project, "--audit-affected")
    assert "would have missed 1 failure: tests/test_native.py::test_native" in audit.output
    assert run(project).code == 1


def test_two_jobs_at_once_and_a_killed_one_lose_nothing(project):
    for name in "ab":
        project.write(f"{name}/test_{name}.py", f"def test_{name}(): pass")
    project.write(
        "b/test_stuck.py",
        """
        import os, signal
        def test_stuck():
            os.mkdir(os.environ["SCRATCH"] + "/stuck")
            signal.pause()
        """,
    )
    first, second = (project.start("test", name, "--affected", "--jobs", "1") for name in "ab")
    wait_until((project.scratch / "stuck").exists)
    project.finish(first)
    wait_until(lambda: "skip  b/test_b.py" in project.run("test", "b", "--explain").output)
    second.send_signal(signal.SIGKILL)
    assert "run   b/test_stuck.py" in project.run("test", "b", "--explain").output
    assert "skip  a/test_a.py" in project.run("test", "a", "--explain").output


def test_a_variable_that_an_override_passes_on_under_another_name(project):
    project.write("tests/test_a.py", "import os\ndef test_a(): assert os.environ['INNER'] == 'good'")
    suite = "{tests: tests, affected: true, overrides: {'*': {env: {INNER: '{env:OUTER}'}}}}"
    project.write("pipelines/ci.yml", f"version: 1\nsuites: {{unit: {suite}}}")
    runs = [project.run("run", "unit", env={"OUTER": value}) for value in ("good", "good", "bad")]
    assert [ran.outcomes["test_a"] for ran in runs] == ["passed", "skipped", "failure"]
