"""Runs the samples on emulated chips and over gloo. `samples/conftest.py` says how a sample gives its verdict."""

import ast
import functools
import re
import shutil
from pathlib import Path

import pytest

SAMPLES = Path(__file__).with_name("samples")
ANYWHERE = ["calls.py", "frameworks.py", "generated.py", "processes.py"]
FILES = {"emulated": [*ANYWHERE, "chips.py", "hccl.py"], "gloo": ANYWHERE}
PIPELINE = """
version: 1
suites:
  races:
    tests: {files}
    reuse: true
    span_files: true
    timeout: 120
    overrides: {{"*test_overridden": {{ignore_races: true}}}}
"""


@functools.cache
def samples(file):
    """Return the parts of each test's headline, by the test's name."""
    text = (SAMPLES / file).read_text()
    marked = [(number, line.rpartition("# ")[2]) for number, line in enumerate(text.splitlines(), 1)]
    found = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            lines = {word: f"{file}:{number}" for number, word in marked if number <= node.end_lineno}
            found[node.name] = (ast.get_docstring(node) or "").format_map(lines).split(" | ")
    return found


def run(project, request, where, files, *flags, seeds=1):
    shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
    project.write("pipelines/ci.yml", PIPELINE.format(files=files))
    env = {
        "SEEDS": str(seeds),
        **(request.getfixturevalue("standin").torch_npu_only() if where == "emulated" else {}),
    }
    flags += ("--emulate", "A2") if where == "emulated" else ("--backend", "gloo", "--check-races")
    return project.finish(project.start("run", "races", *flags, env=env), patience=1800)


def mistakes(ran, files):
    """Yield the cases whose verdict is not the right one."""
    expected = {name: parts for file in files for name, parts in samples(file).items()}
    assert {name.partition("[")[0] for name in ran.cases} == expected.keys(), ran.output
    for name, case in ran.cases.items():
        if re.search(r"\bwrong\b", name):
            parts = expected[name.partition("[")[0]]
            is_right = case.outcome == "failure" and all(part in case.message for part in parts)
        else:
            is_right = case.outcome == "passed" or case.message == "it needs a device"
        if not is_right:
            yield name, case.outcome, case.message


@pytest.mark.slow
@pytest.mark.parametrize("where", FILES)
def test_each_sample_has_its_verdict(project, request, where):
    ran = run(project, request, where, FILES[where], seeds=8)
    assert not list(mistakes(ran, FILES[where]))
    text = ran.cases["test_reads_a_gather[wrong]"].text
    assert "work = dist.all_gather(parts" in text
    assert "Call wait() on the work of all_gather first" in text
    # pytest-rerunfailures has a thread in each rank, which must not put off the verdict on a deadlock.
    assert not any("timed out" in case.text for case in ran.cases.values())


@pytest.mark.exhaustive
@pytest.mark.parametrize("where", FILES)
def test_many_generated_programs(project, request, where):
    assert not list(mistakes(run(project, request, where, ["generated.py"], seeds=150), ["generated.py"]))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("where", "files"), [("emulated", ["calls.py", "chips.py", "hccl.py"]), ("gloo", ["calls.py"])]
)
def test_twenty_runs_of_twenty(project, request, where, files):
    ran = run(project, request, where, files, "--repeat", "20")
    assert not list(mistakes(ran, files))
    for name, case in ran.cases.items():
        assert ("It failed in 20 of 20 runs" if case.outcome == "failure" else "") in case.text, name


@pytest.mark.exhaustive
def test_pending_calls_on_chips_that_are_not_emulated(project, npus):
    """The stand-in poses as hardware, and has no arithmetic."""
    npus(chips=2)
    project.write(
        "test_a.py",
        """
        import pytest, torch, torch.distributed as dist

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("wait", ["nothing", "work", "device", "batch", "unwaited_batch"])
        def test_a(world, wait):
            total, got = torch.ones(4).npu(), torch.ones(4).npu()
            work = dist.all_reduce(total, async_op=True)
            if wait == "work":
                work.wait()
            elif wait == "device":
                torch.npu.synchronize()
            elif "batch" in wait:
                ops = [dist.P2POp(dist.isend, total, 1 - world.rank), dist.P2POp(dist.irecv, got, 1 - world.rank)]
                work = dist.batch_isend_irecv(ops)[0]
                got.cpu() if "unwaited" in wait else work.wait()
            total.cpu()
            work.wait()
        """,
    )
    ran = project.run("test", "test_a.py", "--backend", "hccl", "--check-races", "--reuse")
    assert [name for name, outcome in ran.outcomes.items() if outcome != "passed"] == [
        "test_a[nothing]",
        "test_a[unwaited_batch]",
    ]
    assert "(test_a.py:16) reads memory that all_reduce (test_a.py:7)" in ran.cases["test_a[nothing]"].message


@pytest.mark.slow
def test_nothing_is_loaded_or_checked_without_the_flag_and_a_late_race_counts(project):
    project.write(
        "test_a.py",
        """
        import sys, pytest, torch, torch.distributed as dist

        @pytest.fixture(scope="session")
        def late():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            yield
            total = torch.ones(1)
            work = dist.all_reduce(total, async_op=True)
            total.neg()
            work.wait()

        def test_a(late):
            if "ci_lib.races.pending" not in sys.modules:
                assert not torch._C._len_torch_dispatch_stack()
                pytest.skip("off")

        def test_b(): pass
        """,
    )
    assert project.run("test", "test_a.py").outcomes == {"test_a": "skipped", "test_b": "passed"}
    ran = project.run("test", "test_a.py", "--check-races")
    assert ran.code == 1
    assert "race: neg (test_a.py:9) reads memory that all_reduce (test_a.py:8)" in ran.output
