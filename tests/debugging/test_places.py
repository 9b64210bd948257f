"""Headlines, tracebacks and skips, as a user sees them after one run."""

import contextlib

import pytest

from ci_lib.debugging import places, tracebacks
from ci_lib.linux.boot import PACKAGE
from tests.support import Project

HELPERS = """
    def check(rank):
        if rank == 1:
            raise ValueError("weights differ")

    def hidden_check():
        __tracebackhide__ = True
        raise ValueError("at the caller")

    def reduce(tensor, op):
        import torch.distributed as dist
        dist.all_reduce(tensor, op)
"""
SUITE = """
    import json, pytest, torch, torch.distributed as dist, torch.multiprocessing as mp
    from lib import utils

    def test_spawned():
        mp.start_processes(utils.check, nprocs=2, start_method="fork")

    def test_in_a_library():
        json.loads("{")

    def test_hidden_helper():
        utils.hidden_check()

    def test_breakpoint():
        breakpoint()

    @pytest.mark.ranks(2)
    def test_wrapper(world):
        utils.reduce(torch.ones(1), dist.ReduceOp.SUM if world.rank else dist.ReduceOp.MAX)

    @pytest.mark.ranks(1)
    def test_crash():
        import os; os.abort()

    @pytest.mark.parametrize("n", range(5))
    def test_skipped(n):
        pytest.skip("no chip")

    def test_prints():
        print("said by a pass")
"""
HEADLINES = {
    "test_spawned": "): ValueError: weights differ (lib/utils.py:3)",
    "test_in_a_library": "(char 1) (tests/unit/test_a.py:8)",
    "test_hidden_helper": "ValueError: at the caller (tests/unit/test_a.py:11)",
    "test_breakpoint": "run `ci-lib test` with --debug-rank 0 (tests/unit/test_a.py:14)",
    "test_wrapper": "all_reduce (lib/utils.py:11, from tests/unit/test_a.py:18): rank 0 has max; rank 1 has sum",
    "test_crash": "killed by SIGABRT in test_crash (tests/unit/test_a.py:22)",
    "tests.unit.test_b": "SyntaxError: invalid syntax (tests/unit/test_b.py:2)",
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("places"))) as project:
        project.write("pytest.ini", "[pytest]\ntestpaths = tests\npythonpath = .\naddopts = -s")
        project.write("lib/utils.py", HELPERS)
        project.write("tests/unit/test_a.py", SUITE + "\n    def test_left_out(): 1 / 0")
        project.write("tests/unit/test_b.py", "import os\nx = = 1")
        project.write("examples/test_c.py", "def test_outside_testpaths(): pass")
        return project.run("test", "-k", "not left_out")


@pytest.mark.slow
@pytest.mark.xdist_group("places")
class TestOneRun:
    @pytest.mark.parametrize("name", HEADLINES)
    def test_a_headline_has_the_users_line(self, ran, name):
        place = HEADLINES[name].removeprefix("SyntaxError: invalid syntax")
        assert ran.cases[name].message.endswith(place)
        assert place in ran.output

    def test_a_spawned_ranks_traceback_comes_first_and_has_only_the_users_frames(self, ran):
        text = ran.cases["test_spawned"].text
        assert text.strip().splitlines()[3].endswith('utils.py", line 3, in check')
        assert text.count('raise ValueError("weights differ")') == 1
        assert "spawn.py" not in text
        assert str(PACKAGE) not in text

    def test_a_librarys_function_is_not_shown_whole(self, ran):
        assert "in raw_decode" in ran.cases["test_in_a_library"].text
        assert "def raw_decode" not in ran.cases["test_in_a_library"].text

    def test_skips_with_one_reason_have_one_line(self, ran):
        [line] = [line for line in ran.output.splitlines() if "no chip" in line]
        assert line.startswith("SKIP  5 tests (")

    def test_pytest_chooses_the_tests_and_what_is_shown(self, ran):
        assert {"test_outside_testpaths", "test_left_out"}.isdisjoint(ran.cases)
        assert "--- output of tests/unit/test_a.py::test_prints ---\nsaid by a pass\n" in ran.output


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("/p/a/b.py", "a/b.py"),
        ("/p/tests/../lib/b.py", "lib/b.py"),
        ("/p2/b.py", "/p2/b.py"),
        ("/p/../b.py", "/b.py"),
    ],
)
def test_a_path_starts_from_the_root(file, named):
    assert places.from_root(file, "/p") == named


def test_a_root_may_be_a_link(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path.resolve() / "real")
    assert places.from_root(f"{tmp_path.resolve()}/real/a.py", f"{tmp_path}/link") == "a.py"


LAUNCHER, LIBRARY = "/e/site-packages/torch/multiprocessing/spawn.py", "/e/site-packages/torch/nn/module.py"


@pytest.mark.parametrize(
    ("files", "shown"),
    [
        ([LIBRARY, LAUNCHER, "/p/a.py", LIBRARY, f"{PACKAGE}/collectives/hooks.py"], [2, 3]),
        (["/p/a.py", LAUNCHER, "/p/b.py"], [0, 2]),
        ([LAUNCHER, LIBRARY], [0, 1]),
    ],
)
def test_folded_frames(files, shown):
    assert tracebacks.shown(files) == shown
