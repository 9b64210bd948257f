"""The check of collectives from the outside. tests/samples has the faults and the legal programs."""

import os
import shutil

import pytest

from ci_lib.collectives import records
from ci_lib.collectives.reader import LogReader
from ci_lib.collectives.writer import FILE_BYTES, LogWriter
from tests.supervisor.test_samples import SAMPLES, docstrings
from tests.support import missing

DISAGREE = """
import os, pytest, torch, torch.distributed as dist

def disagree():
    dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][dist.get_rank()])

def is_hooked():
    return "BackendSelect" in torch._C._dispatch_dump("c10d::allreduce_")
"""


def test_a_slow_reader_loses_nothing_and_leaves_nothing(tmp_path):
    log, text = LogWriter(f"{tmp_path}/log", pytest.fail), "x" * (FILE_BYTES // 10)
    reader = LogReader(str(tmp_path), records.Joined("log", os.getpid(), 0, "", 1, 2))
    for count in (1, 9, 0, 100, 3):
        for number in range(count):
            log.write((records.RAISED, float(number), 0, text))
        assert reader.new_events() == [(number, 0, text) for number in range(count)]
        assert len(list(tmp_path.iterdir())) == 1
    log.write((records.LEFT, 0.0, ""))
    assert (reader.new_events(), reader.has_ended, list(tmp_path.iterdir())) == ([(0.0, "")], True, [])


def test_a_log_that_cannot_grow_reports_the_loss(tmp_path):
    (tmp_path / "gang").mkdir()
    losses = []
    log = LogWriter(f"{tmp_path}/gang/log", lambda: losses.append(True))
    shutil.rmtree(tmp_path / "gang")
    for _ in range(2):
        log.write((records.RAISED, 0.0, 0, "x" * (FILE_BYTES // 2)))
    assert losses == [True]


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
        assert case.message.startswith("the ranks differ in the reduce op of all_reduce (test_a.py:4, from ")
        caller = "test_a.py:9" if suite == "a" else "program.py:1"
        assert f"sum  test_a.py:4, from {caller} | all_reduce float32[1] max  test_a.py:4" in case.text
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
@pytest.mark.parametrize(
    ("file", "cann", "chosen"),
    [
        ("disagreeing.py", "9.0.0", "test_"),
        ("on_device.py", "9.0.0", "test_"),
        ("on_device.py", "8.5.0", "batch"),  # there, torch_npu's batches bypass the dispatcher
    ],
)
def test_verdicts_over_hccl(project, npus, file, cann, chosen):
    npus(chips=4, cann=cann)
    shutil.copy(SAMPLES / file, project.folder)
    ran = project.run("test", file, "--backend", "hccl", "--timeout", "120", "--", "-k", chosen)
    expected = {name: text for name, text in docstrings(file).items() if chosen in name}
    assert (ran.code, {name.partition("[")[0] for name in ran.cases}) == (1, expected.keys())
    for name, case in ran.cases.items():
        outcome, *phrases = expected[name.partition("[")[0]].split(" | ")
        assert case.outcome == outcome, case.text
        assert case.message.startswith(tuple(phrases[:1]) or "")
        assert ": timed out" not in (case.text or "")
        assert file == "disagreeing.py" or all(phrase in case.message + case.text for phrase in phrases)
