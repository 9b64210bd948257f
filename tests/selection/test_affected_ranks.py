"""`--affected` with torch: ranks, `torch.compile`, and devices."""

import pytest

from tests.selection.test_affected import edit, reasons, run, that_ran
from tests.supervisor.chips import chips_of, hold

pytestmark = pytest.mark.slow

LIBRARY = """
    import os

    def on_rank_one():
        return 1

    def inlined(tensor):
        return tensor + 1 + len(os.environ.get("LAB_OFFSET", ""))

    def never_called():
        return 1
"""


def test_what_one_rank_or_a_compiled_function_calls_counts(project):
    project.write("lab.py", LIBRARY)
    project.write(
        "tests/test_ranks.py",
        """
        import lab, pytest, torch

        @pytest.mark.ranks(2)
        def test_rank(world):
            assert not world.rank or lab.on_rank_one() == 1

        @pytest.mark.ranks(2)
        @pytest.mark.requires(torch=">=2.0")
        def test_other(world):
            torch.distributed.barrier()

        def test_compiled():
            assert torch.compile(lambda one: lab.inlined(one), backend="eager", fullgraph=True)(torch.zeros(1)) == 1
        """,
    )
    assert run(project).code == 0
    edit(project, "lab.py", "one():\n    return 1", "one():\n    return 22")
    assert "other" not in (ran := that_ran(run(project)))
    assert "rank" in ran
    edit(project, "lab.py", "tensor + 1", "tensor + 22")
    assert run(project).outcomes["test_compiled"] == "failure"


@pytest.mark.parametrize("launch", [[], ["--launch", "torchrun"], ["--launch", "script"]])
def test_each_launcher_leaves_out_what_is_unchanged(project, launch):
    project.write("lab.py", LIBRARY)
    project.write("pytest.ini", "")
    project.env["PYTHONPATH"] = "."  # as `python tests/test_a.py` needs
    source = """
        import lab, pytest
        def test_a(): assert lab.on_rank_one() == 1
        if __name__ == "__main__": raise SystemExit(pytest.main([__file__]))
    """
    project.write("tests/test_a.py", source)
    assert that_ran(run(project, *launch)) == {"a"}
    edit(project, "lab.py", "called():\n    return 1", "called():\n    return 22")
    again = run(project, *launch)
    assert (again.code, that_ran(again)) == (0, set())
    if "torchrun" in launch:  # whose collection would need the devices
        project.write("tests/test_b.py", "def test_b(): pass")
        assert that_ran(run(project, *launch)) == {"b"}
    edit(project, "lab.py", "one():\n    return 1", "one():\n    return 22")
    assert run(project, *launch).outcomes["test_a"] == "failure"


@pytest.mark.parametrize("launch", [[], ["--launch", "torchrun"]])
def test_with_nothing_affected_no_chip_is_needed(project, npus, launch):
    npus(chips=2)
    project.write("tests/test_a.py", "def test_a(): pass")
    flags = [*launch, "--backend", "hccl", "--device-wait", "1"]
    assert that_ran(run(project, *flags)) == {"a"}
    hold(project, "other", 2)
    chips_of(project, "other")
    ran = run(project, *flags)
    assert (ran.code, that_ran(ran)) == (0, set()), reasons(project, *flags)


def test_the_import_of_torch_npu_leaves_no_doubt(project, npus):
    npus(chips=2)
    source = "import pytest, torch\n@pytest.mark.ranks(2)\ndef test_a(world): torch.distributed.barrier()"
    project.write("tests/test_a.py", source)
    assert run(project, "--backend", "hccl").outcomes == {"test_a": "passed"}
    assert reasons(project, "--backend", "hccl") == {}
