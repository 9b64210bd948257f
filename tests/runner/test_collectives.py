"""The check of collectives from the outside. tests/samples has the faults and the legal programs."""

import os
import shutil

import pytest

from ci_lib.model.ipc import call_log
from ci_lib.runner.gangs.call_logs import RingReader
from ci_lib.worker.call_ring import Ring
from tests.runner.test_samples import SAMPLES, docstrings
from tests.support import missing

DISAGREE = """
import os, pytest, torch, torch.distributed as dist

def disagree():
    dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][dist.get_rank()])

def is_hooked():
    return "BackendSelect" in torch._C._dispatch_dump("c10d::allreduce_")
"""


def test_a_ring_goes_round_and_says_when_it_was_overrun(tmp_path):
    ring = Ring(f"{tmp_path}/ring")
    reader = RingReader(str(tmp_path), call_log.Joined("ring", os.getpid(), 0, "", 1, 2))
    text = "x" * (call_log.RING_BYTES // 100)
    for number in range(250):
        ring.write((call_log.RAISED, float(number), text, True))
        assert reader.new_events() == [(number, text, True)]
    for number in range(101):
        ring.write((call_log.RAISED, float(number), text, True))
    assert reader.new_events() == [
        (0, "the record of rank 1 was lost (calls came faster than they could be read)")
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_an_override_and_a_flag_take_the_hook_out(project):
    tests = """
pytestmark = pytest.mark.ranks(2)
def test_checked(world): disagree()
def test_overridden(world): assert not is_hooked(); disagree()
def test_timing_is_not_hooked(world, stopwatch):
    seen = []
    stopwatch("a", lambda: seen.append(is_hooked()))
    assert not any(seen) and is_hooked() == ("OFF" not in os.environ)
"""
    project.write("test_a.py", DISAGREE + tests)
    suite = "{tests: test_a.py, backend: gloo, reuse: true, overrides: {'*overridden': {ignore_collectives: true}}}"
    project.write("pipelines/ci.yml", f"version: 1\nsuites: {{a: {suite}}}")
    assert list(project.run("run", "a", "--here").outcomes.items()) == [
        ("test_checked", "failure"),
        ("test_overridden", "passed"),
        ("test_timing_is_not_hooked", "passed"),
    ]
    assert project.run("test", "test_a.py", "--ignore-collectives", env={"OFF": ""}).code == 0


@pytest.mark.slow
def test_commands_and_files_for_every_rank_are_checked_and_the_page_shows_it(project):
    project.write("test_a.py", DISAGREE + "dist.init_process_group('gloo')\ndef test_a(): disagree()\n")
    project.write("program.py", "import test_a; test_a.disagree()")
    suites = (
        "a: {tests: test_a.py, launch: torchrun, ranks: 2}, b: {command: python program.py; true, ranks: 2}"
    )
    project.write("pipelines/ci.yml", f"version: 1\nsuites: {{{suites}}}")
    for suite in "ab":
        (case,) = project.run("run", suite, "--here").cases.values()
        assert case.message.startswith("the ranks differ in the reduce op of all_reduce (test_a.py:4)")
        assert "all_reduce float32[1] sum  test_a.py:4 | all_reduce float32[1] max  test_a.py:4" in case.text
    project.run("report")
    assert "float32[1] max  test_a.py:4" in next(project.folder.rglob("*.html")).read_text()


@pytest.mark.slow
def test_an_old_torch_says_once_that_it_is_not_checked(project):
    python = os.environ.get("CI_LIB_OLD_PYTHON") or missing(
        "CI_LIB_OLD_PYTHON names no Python with torch 2.3.1"
    )
    tests = "@pytest.mark.ranks(2)\n@pytest.mark.parametrize('n', 'ab')\ndef test_a(world, n): disagree()"
    project.write("test_a.py", DISAGREE + tests)
    ran = project.run("test", "test_a.py", "--python", python)
    assert (ran.code, ran.output.count("collectives are not checked, since that needs torch 2.4")) == (0, 1)


@pytest.mark.slow
def test_every_fault_is_named_over_hccl(project, standin):
    project.env.update(standin.environment(chips=4), CI_LIB_LOCKS=str(project.scratch / "locks"))
    shutil.copy(SAMPLES / "disagreeing.py", project.folder)
    ran = project.run("test", "disagreeing.py", "--backend", "hccl", "--timeout", "120")
    assert ran.code == 1
    for name, expected in docstrings("disagreeing.py").items():
        outcome, *phrases = expected.split(" | ")
        assert ran.cases[name].outcome == outcome
        assert ran.cases[name].message.startswith(tuple(phrases[:1]) or "")
