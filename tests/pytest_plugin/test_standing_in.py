"""When plain pytest leaves the imports to the job."""

import pytest

from ci_lib.model.handover import Offered, OfferedTest
from ci_lib.pytest_plugin import guess, standing_in

CONFTEST = """
    import os, pytest

    with open(os.environ["SCRATCH"] + "/imports", "a") as file:
        print("job" if "CI_LIB_GANG" in os.environ else "pytest", file=file)
    import torch

    def pytest_addoption(parser):
        parser.addoption("--size", type=int)
        parser.addini("flavour", "")

    def pytest_collection_modifyitems(items):
        items[:] = [item for item in items if item.function.__name__ != "test_dropped"]
"""
SUITE = """
    import pytest

    @pytest.mark.ranks(1)
    class TestOne:
        def test_option(self, request): assert request.config.getoption("size") == 3

        @pytest.mark.skipif(False, reason="a stand-in must not act on this")
        def test_fails(self): assert 1 == 2

        @pytest.mark.xfail
        def test_expected(self): assert 1 == 2

        def test_dropped(self): assert 1 == 2

    def test_unmarked(): pass
"""
LATE_DEATH = """
    import atexit, os, pytest

    @pytest.mark.ranks(1)
    def test_crashes_at_exit(): atexit.register(os.abort)
"""


@pytest.mark.slow
def test_only_the_job_imports_marked_tests_and_their_conftest(project):
    project.write("pytest.ini", "[pytest]\nflavour = mild\naddopts = --strict-config")
    project.write("conftest.py", CONFTEST)
    project.write("test_a.py", SUITE)
    project.write("test_b.py", LATE_DEATH)
    ran = project.run_pytest("--size", "3", "-k", "not unmarked")
    assert (project.scratch / "imports").read_text().split() == ["job"]
    assert (ran.code, ran.outcomes) == (
        1,
        {
            "test_option": "passed",
            "test_fails": "failure",
            "test_expected": "skipped",
            "test_crashes_at_exit": "error",
        },
    )
    assert ran.cases["test_option"].element.get("classname") == "test_a.TestOne"
    assert "2 deselected" in ran.output


@pytest.mark.parametrize(
    ("files", "seems_so"),
    [
        ({"test_a.py": "@pytest.mark.ranks(2)\ndef test_a(): pass"}, True),
        ({"test_a.py": "def test_a(x, world): pass"}, True),
        ({"test_a.py": "def test_a(world): pass", "conftest.py": "def world(): pass"}, False),
        ({"test_a.py": "def test_a(world_size): pass"}, False),
        ({"test_a.py": "def test_a(world): pass", "test_b.py": "def test_b(): pass"}, False),
        ({}, False),
    ],
)
def test_guess(tmp_path, files, seems_so):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert guess.has_marked_tests([str(tmp_path), "an option's value"], str(tmp_path)) == seems_so


MARKED, UNMARKED = OfferedTest("a.py::a", "/a.py", 0, "", True), OfferedTest("a.py::b", "/a.py", 0, "", False)


@pytest.mark.parametrize(
    ("offered", "is_possible"),
    [
        (Offered((MARKED,), (UNMARKED,), project_hooks=("pytest_generate_tests",)), True),
        (Offered((MARKED, UNMARKED)), False),
        (Offered((MARKED,), has_problems=True), False),
        (Offered((MARKED,), project_hooks=("pytest_terminal_summary",)), False),
        (Offered(), False),
    ],
)
def test_pytest_imports_the_tests_itself_unless_it_only_reports(offered, is_possible):
    assert standing_in.is_possible(offered) == is_possible
