"""`--affected`, with real processes. These projects need no torch, which keeps them quick."""

import re
import shutil
import signal
import tempfile

import pytest

from ci_lib.selection import store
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
    project.flags = ["--cold"] if request.param == "cold" else []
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


def reasons(project, *flags, **options):
    """Why each test would run."""
    said = project.run("test", "tests", "--explain", *flags, **options).output
    return dict(re.findall(r"^run   \S+::test_(\w+): (.*)", said, re.MULTILINE))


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
    edit(checkout, "lab/core.py", "program():\n    return 1", "program():\n    return 22")
    edit(checkout, "tests/test_spawn.py", "def child", "LIMIT = 1\ndef child")
    checkout.write("data/a.txt", "b")
    checkout.write("out.txt", "y")
    found = reasons(checkout, *checkout.flags)
    assert (checkout.folder / "out.txt").read_text() == "y"
    assert found["program"] == "lab/core.py: in_program() has changed"
    assert found["spawn"] == "tests/test_spawn.py has changed outside the bodies of its functions"
    assert found["killed"] == "lab/core.py has changed"  # what a killed process ran is not known
    assert "fork" not in found


def test_a_top_level_counts_for_just_the_tests_whose_processes_import_it(project):
    project.write("lab.py", "LIMIT = 1")
    project.write("tests/test_a.py", "def test_a(): import lab")
    project.write("tests/test_b.py", "def test_b(): pass")
    assert run(project).code == 0
    project.write("lab.py", "LIMIT = 1\ndef added(): pass")
    assert reasons(project) == {"a": "lab.py has changed outside the bodies of its functions"}


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("tests/conftest.py", "import pytest\n@pytest.fixture(autouse=True)\ndef everywhere(): pass"),
        ("pytest.ini", "[pytest]\nfilterwarnings = error"),
    ],
)
def test_a_new_file_that_acts_on_all_tests_runs_them_all(checkout, path, text):
    checkout.write(path, text)
    assert reasons(checkout, *checkout.flags).keys() == TESTS.keys()


@pytest.mark.slow
def test_what_another_test_file_does_on_import_counts(project):
    project.write("tests/test_a.py", "import sys\ndef test_a(): assert sys.getrecursionlimit() != 2000")
    project.write("tests/test_b.py", "def test_b(): pass")
    assert run(project).code == 0
    project.write("tests/test_acting.py", "import sys\nsys.setrecursionlimit(2000)")
    assert run(project).outcomes["test_a"] == "failure"


@pytest.mark.slow
def test_pytests_files_of_options_and_a_plugin_that_is_named_like_a_test_count(project):
    project.write("pytest.ini", "[pytest]\npythonpath = .\naddopts = @options.txt")
    project.write("options.txt", "--strict-markers")
    project.write("conftest.py", "pytest_plugins = ['test_plugin']")
    project.write("test_plugin.py", "")
    project.write("tests/test_a.py", "def test_a(): pass")
    assert run(project).code == 0
    project.write("test_plugin.py", "import pytest\n@pytest.fixture(autouse=True)\ndef everywhere(): pass")
    assert reasons(project) == {"a": "test_plugin.py has changed outside the bodies of its functions"}
    project.write("options.txt", "-Werror")
    assert reasons(project) == {"a": "options.txt has changed"}


@pytest.mark.slow
def test_a_file_that_one_test_leaves_for_another(project):
    project.write("lab.py", "def weight(): return '1'")
    project.write("tests/test_1.py", "import lab\ndef test_train(): open('weights', 'w').write(lab.weight())")
    project.write("tests/test_2.py", "def test_load(): assert open('weights').read() == '1'")
    assert [that_ran(run(project)) for _ in range(2)] == [{"train", "load"}, {"load"}]
    project.write("lab.py", "def weight(): return '22'")
    assert run(project).outcomes == {"test_train": "passed", "test_load": "failure"}
    project.write("lab.py", "def weight(): return '1'")  # its first pass would hold, but for what it left
    assert run(project).outcomes == {"test_train": "passed", "test_load": "passed"}


@pytest.mark.slow
def test_no_name_or_place_hides_an_input(project):
    """Each is like something that is not traced: an installed package, a module of Python's, a probe."""
    files = {
        "vendor/site-packages/vendored.py": "def value(): return 1",
        "warnings_helper.py": "def value(): return int(open('helper.txt').read())",
        "helper.txt": "1",
        "platform_tools.py": "import subprocess\ndef value(): return 1 + subprocess.call('true')",
    }
    for path, text in files.items():
        project.write(path, text)
    for module in ("vendored", "warnings_helper", "platform_tools"):
        source = f"import sys; sys.path.append('vendor/site-packages'); import {module}; {module}.value()"
        project.write(f"tests/test_{module}.py", f"def test_{module}(): {source}")
    with tempfile.NamedTemporaryFile("w", dir="/dev/shm") as in_memory:
        project.write("tests/test_memory.py", f"def test_memory(): open({in_memory.name!r}).read()")
        assert run(project).code == 0
        print("more", file=in_memory, flush=True)
        edit(project, "vendor/site-packages/vendored.py", "1", "22")
        project.write("helper.txt", "2")
        assert reasons(project) == {
            "vendored": "vendor/site-packages/vendored.py: value() has changed",
            "warnings_helper": "helper.txt has changed",
            "platform_tools": "it starts true, which is not Python",
            "memory": f"{in_memory.name} has changed",
        }


@pytest.mark.slow
def test_every_program_is_a_doubt_unless_the_suite_rules_it_out(project):
    project.write("tests/test_a.py", "import platform\ndef test_probe(): platform.processor()")
    project.write("tests/test_b.py", "import subprocess\ndef test_other(): subprocess.call('true')")
    project.write("tests/test_c.py", "import subprocess\ndef test_named(): subprocess.call('nproc')")
    flags = ["--input", "!true"]
    assert run(project, *flags).code == 0
    assert reasons(project, *flags) == {
        "probe": "it starts uname, which is not Python",
        "named": "it starts nproc, which is not Python",
    }


@pytest.mark.slow
def test_source_that_a_test_quotes_or_reads_through_a_library_counts_whole(project):
    tests = {
        "traceback": "import quoted, traceback; assert 'old' in quoted.call(traceback.format_stack)[-1]",
        "data": "import pkgutil; assert b'old' in pkgutil.get_data('quoted', 'quoted.py')",
        "local": "import py; assert 'old' in py.path.local('quoted.py').read()",
        "import": "import quoted; quoted.call(int)",
    }
    project.write("quoted.py", "def call(function): return function()  # old")
    for name, body in tests.items():
        project.write(f"tests/test_{name}.py", f"def test_{name}(): {body}")
    assert run(project).code == 0
    edit(project, "quoted.py", "old", "new")
    assert reasons(project) == dict.fromkeys(tests.keys() - {"import"}, "quoted.py has changed")


@pytest.mark.slow
def test_a_walk_over_the_environment_reads_all_but_what_the_suite_rules_out(project):
    project.write("tests/test_a.py", "import os\ndef test_walk(): dict(os.environ)")
    project.write("tests/test_b.py", "import os\ndef test_named(): os.getenv('JOB_NAME')")
    project.write(
        "tests/test_c.py",
        "import subprocess, sys\ndef test_program(): subprocess.run([sys.executable, '-c', ''], check=True)",
    )
    flags = ["--input", "!$JOB_*"]
    assert run(project, *flags).code == 0
    assert reasons(project, *flags, env={"JOB_NAME": "2"}) == {"named": "the variable JOB_NAME has changed"}
    assert reasons(project, *flags, env={"OTHER": "1"}) == {
        "walk": "it goes through all variables, and one has changed"
    }


@pytest.mark.parametrize("env", [{}, {"GITLAB_CI": "true", "CI": "true"}], ids=["here", "in CI"])
@pytest.mark.slow
def test_a_failure_without_the_flag_ends_a_pass(project, env):
    project.write(
        "tests/test_a.py", "import ctypes\ndef test_a(): assert ctypes.CDLL(None).access(b'stop', 0)"
    )
    project.write("tests/test_b.py", "def test_b(): pass")
    assert run(project).code == 0
    project.write("stop", "")
    record = project.folder / "ci-results/passes.sqlite"
    if env:  # where a job has no record, and the report brings the two together
        record = record.rename(project.scratch / "carried.sqlite")
    assert project.run("test", "tests", env=env).code == 1
    if env:
        project.run("report", "--passes", record)
    assert reasons(project) == {"a": "it failed, or was flaky, when it last ran"}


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


@pytest.mark.slow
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
    found = reasons(project)
    assert found.keys() == {"shell", "system", "hidden", "flaky"}
    assert found["flaky"] == "it failed, or was flaky, when it last ran"


@pytest.mark.slow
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


@pytest.mark.slow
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

    def passed():
        record = store.read(project.folder / "ci-results/passes.sqlite", ("test", ""))
        return {earlier.verdicts[0].test for earlier in record.passes}

    wait_until(lambda: "b/test_b.py::test_b" in passed())
    second.send_signal(signal.SIGKILL)
    second.wait()
    assert passed() == {"a/test_a.py::test_a", "b/test_b.py::test_b"}


@pytest.mark.slow
def test_a_variable_that_an_override_passes_on_under_another_name(project):
    project.write("tests/test_a.py", "import os\ndef test_a(): assert os.environ['INNER'] == 'good'")
    suite = "{tests: tests, affected: true, overrides: {'*': {env: {INNER: '{env:OUTER}'}}}}"
    project.write("pipelines/ci.yml", f"version: 1\nsuites: {{unit: {suite}}}")
    runs = [project.run("run", "unit", env={"OUTER": value}) for value in ("good", "good", "bad")]
    assert [ran.outcomes["test_a"] for ran in runs] == ["passed", "skipped", "failure"]
