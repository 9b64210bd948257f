"""Retries, plugins that rerun, `--failed` and `--lf`: only a pass replaces a failure."""

import re
import shlex

import pytest

pytestmark = pytest.mark.slow

FIRST_TIME = """
    import atexit, os, pytest

    def is_first(name=""):
        path = os.environ["SCRATCH"] + "/seen" + name
        return not os.path.exists(path) and not open(path, "w").close()
"""


def earlier_attempts(case):
    messages = (child.get("message") for child in case.element if child.tag.startswith(("flaky", "rerun")))
    return [re.sub(r" \(test_a\.py:\d+\)$", "", message) for message in messages]


def test_a_retry_that_skips_leaves_the_failure(project):
    project.write(
        "test_a.py",
        FIRST_TIME
        + "\n    def test_a(): 1 / 0 if is_first() else pytest.skip('later')\n    def test_b(): pass",
    )
    ran = project.run("test", ".", "--retries", "2")
    assert (ran.code, ran.outcomes) == (1, {"test_a": "failure", "test_b": "passed"})
    assert "gave a skip (later)" in ran.cases["test_a"].text


def test_a_rerun_of_failures_that_skips_is_red(project):
    project.write("pipelines/ci.yml", "version: 1\nsuites: {unit: {tests: tests}}")
    project.write("tests/test_a.py", "def test_a(): 1 / 0\ndef test_b(): 1 / 0")
    assert project.run("run", "unit").code == 1
    project.write("tests/test_a.py", "import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('later')")
    ran = project.run("run", "unit", "--failed")
    assert (ran.code, ran.outcomes) == (1, {"test_a": "passed", "test_b": "failure"})
    assert [project.run(*words).code for words in (["report"], ["run", "unit"], ["report"])] == [1, 0, 0]


@pytest.mark.parametrize(
    ("env", "conftest"),
    [
        ({"PYTEST_ADDOPTS": "-k good"}, ""),
        ({"PYTEST_ADDOPTS": "--ignore tests/test_b.py"}, ""),
        ({"PYTEST_ADDOPTS": "-o python_files=test_a.py"}, ""),
        ({}, "def pytest_collection_modifyitems(items): del items[1:]"),
    ],
)
def test_a_filter_from_anywhere_erases_no_failure(project, env, conftest):
    project.write("pipelines/ci.yml", "version: 1\nsuites: {unit: {tests: tests}}")
    project.write("tests/test_a.py", "def test_good(): pass")
    project.write("tests/test_b.py", "class TestB:\n    def test_bad(self): 1 / 0")
    assert project.run("run", "unit").code == 1
    project.write("tests/conftest.py", conftest)
    assert project.run("run", "unit", env=env).outcomes == {"test_good": "passed"}
    assert project.run("report").code == 1
    project.write("tests/conftest.py", "")
    (project.folder / "tests/test_b.py").unlink()
    assert [project.run(*words).code for words in (["run", "unit"], ["report"])] == [0, 0]


def test_two_commands_on_other_paths_give_one_report(project):
    for folder, body in (("a", "1 / 0"), ("b", "pass")):  # the two tests have one id
        project.write(f"{folder}/pytest.ini", "[pytest]")
        project.write(f"{folder}/test_it.py", f"def test_it(): {body}")
    assert [project.run(*words).code for words in (["test", "a"], ["test", "b"], ["report"])] == [1, 0, 1]


def test_last_failed_remembers_marked_tests_without_the_first_session(project):
    project.write(
        "conftest.py",
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
    )
    project.write("test_a.py", "def test_marked(world): assert world.rank == 0")
    project.write("test_b.py", "def test_plain(): 1 / 0\ndef test_good(): pass")
    project.run("test", ".")
    assert set(project.run("test", ".", "--", "--lf").cases) == {"test_marked", "test_plain"}


@pytest.mark.parametrize("flags", [(), ("--launch", "script")], ids=["session", "script"])
def test_a_crash_at_exit_is_retried_with_all_its_tests(project, flags):
    tests = """
    def test_first():
        if is_first() or "ALWAYS" in os.environ: atexit.register(os.abort)
    def test_b(): pass
    if __name__ == "__main__": pytest.main([__file__])
    """
    project.write("test_a.py", FIRST_TIME + tests)
    ran = project.run("test", ".", "--retries", "1", *flags)
    assert (ran.code, "1 flaky" in ran.output) == (0, True)
    assert ["SIGABRT" in text for case in ran.cases.values() for text in earlier_attempts(case)] == [True]
    assert project.run("test", ".", "--retries", "1", *flags, env={"ALWAYS": ""}).code == 1


def test_a_skip_replaces_no_crash_at_exit(project):
    tests = """
    def test_a(): atexit.register(os.abort) if is_first() else pytest.skip("later")
    def test_b(): pass
    """
    project.write("test_a.py", FIRST_TIME + tests)
    assert project.run("test", ".", "--retries", "1").outcomes["test_a"] == "error"


def test_a_plugins_rerun_keeps_the_first_attempt_and_takes_the_whole_gang(project):
    tests = """
    def test_plain(): assert not is_first("plain"), "at first"

    def test_gang(world):
        import torch.distributed as dist
        dist.barrier()
        assert world.rank == 0 or not (is_first("1") or is_first("2")), "at first"
        dist.barrier()

    def test_child():
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=os.abort if (first := is_first("c")) else int)
        child.start(); child.join()
        assert not first, "at first"

    @pytest.fixture
    def meeting():
        yield
        import torch.distributed as dist
        dist.barrier()

    def test_stuck(world, meeting):
        import torch, torch.distributed as dist
        assert world.rank == 0 or not is_first("s"), "at first"
        dist.broadcast(torch.ones(1), 1)

    @pytest.mark.flaky(reruns=2, only_rerun="KeyError")
    def test_filtered(world):
        import torch.distributed as dist
        dist.barrier()
        if is_first(f"f{world.rank}"): raise [KeyError, ValueError][world.rank]

    def test_never(world): assert world.rank == 0, "always"
    """
    project.write("test_a.py", FIRST_TIME + tests)
    cases = project.run("test", ".", "--", "--reruns", "2").cases
    assert {name: (case.outcome, earlier_attempts(case)) for name, case in cases.items()} == {
        "test_plain": ("passed", ["AssertionError: at first"]),
        "test_gang": ("passed", ["rank 1: AssertionError: at first"] * 2),
        "test_child": ("passed", ["AssertionError: at first"]),
        "test_stuck": ("passed", ["rank 1: AssertionError: at first"]),
        "test_filtered": ("failure", []),
        "test_never": ("failure", ["rank 1: AssertionError: always"] * 2),
    }


def repeat(project, case):
    return project.run(*shlex.split(re.search("To reproduce: ci-lib (.*)", case.text)[1]))


@pytest.mark.parametrize("command", [("test", "test_a.py", "--reuse"), ("run", "unit")])
def test_the_command_for_a_failure_on_reused_ranks_reproduces_it(project, command):
    project.write("pipelines/ci.yml", "version: 1\nsuites: {unit: {tests: test_a.py, reuse: true}}")
    project.write(
        "test_a.py", "USED = []\ndef test_a(world): USED.append(1)\ndef test_b(world): assert not USED"
    )
    case = project.run(*command).cases["test_b"]
    assert "the same ranks ran test_a.py::test_a" in case.text
    assert repeat(project, case).outcomes == {"test_a": "passed", "test_b": "failure"}


def test_every_world_size_runs(project):
    hook = """
        import pytest
        def pytest_collection_modifyitems(items):
            for item in items:
                if "hooked" in item.name: item.add_marker(pytest.mark.ranks(1, 3))
    """
    project.write("conftest.py", hook)
    tests = """
        import pytest
        pytestmark = pytest.mark.ranks(4)
        @pytest.mark.ranks(1)
        @pytest.mark.ranks(2)
        def test_stacked(world): pass
        def test_hooked(world): assert world.size != 3
        @pytest.mark.ranks(1, 2)
        def test_also_hooked(world): pass
    """
    project.write("test_a.py", tests)
    cases = project.run("test", ".").cases
    sizes = {"test_stacked": "12", "test_hooked": "13", "test_also_hooked": "123"}
    assert set(cases) == {f"{name}[ranks{size}]" for name, some in sizes.items() for size in some}
    assert repeat(project, cases["test_hooked[ranks3]"]).outcomes == {"test_hooked[ranks3]": "failure"}
