"""What the emulator lacks is a skip, whatever the test makes of it. Each sample has its verdict as its docstring."""

import ast
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from ci_lib.emulator import gaps
from ci_lib.emulator.gaps.reader import GapLog
from ci_lib.emulator.gaps.rules import Gap, Gaps
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, RankResult

SAMPLES = Path(__file__).parent / "samples/gaps"
GAPS = Gaps([Gap(6.0, "b"), Gap(5.0, "a"), Gap(7.0, "a")])


def rank(number, fate, at, **more):
    return RankResult(number, fate, "boom", at=at, **more)


def passing_on(child_at, message="it raised"):
    child = rank(None, Fate.FAILED, child_at, child="rank 0")
    verdict = joint_verdict("t", [RankResult(None, Fate.FAILED, message, at=9.0)])
    return verdicts.due_to(child, replace(verdict, ranks=(*verdict.ranks, child)))


@pytest.mark.parametrize(
    "verdict",
    [
        joint_verdict("t", [rank(0, Fate.PASSED, 9)]),
        joint_verdict("t", [rank(0, Fate.SKIPPED, 9)]),
        joint_verdict("t", [rank(0, Fate.FAILED, 9, xfail="known")]),
        joint_verdict("t", [rank(0, Fate.PASSED, 1, xfail="known", strict=True)]),
        joint_verdict("t", [rank(0, Fate.FAILED, 5.5), rank(1, Fate.TIMED_OUT, 9)]),
        joint_verdict("t", [rank(0, Fate.PASSED, 1), rank(1, Fate.DIED, 9)]),
        joint_verdict("t", [rank(0, Fate.FAILED, 1, xfail="known"), rank(1, Fate.FAILED, 9)]),
        joint_verdict("t", [rank(0, Fate.STOPPED, 9)]),
        joint_verdict("t", [rank(0, Fate.ERROR, 0)]),
        passing_on(8.0),
        passing_on(1.0, "NotEmulated: not emulated: a"),
    ],
)
def test_a_gap_makes_a_skip(verdict):
    assert Gaps().revised(verdict) is verdict
    skip = GAPS.revised(verdict)
    assert (skip.outcome, skip.message, skip.gaps) == (Outcome.SKIPPED, "not emulated: a, b", ("a", "b"))


@pytest.mark.parametrize(
    "verdict",
    [
        joint_verdict("t", [rank(0, Fate.FAILED, 9), rank(1, Fate.FAILED, 4)]),
        joint_verdict("t", [rank(0, Fate.STOPPED, 9), rank(1, Fate.DIED, 4)]),
        passing_on(4.0),
        verdicts.without_result("t", "the evidence is lost", infrastructure=True),
    ],
)
def test_an_earlier_failure_stands(verdict):
    assert GAPS.revised(verdict) is verdict


def test_half_a_line_waits_for_its_end(tmp_path):
    log, file = GapLog(str(tmp_path)), Path(gaps.file_of(str(tmp_path)))
    assert list(log.take()) == []
    file.write_text("1.5 aten::a b\n2.5 acl")
    assert list(log.take()) == [Gap(1.5, "aten::a b")]
    file.write_text("1.5 aten::a b\n2.5 aclnnB\n")
    assert (*log.take(), *log.take()) == log.since(2) == log.during([(0, 1), (2, 3)]) == (Gap(2.5, "aclnnB"),)


def expected_in(folder):
    """A file's own docstring counts if it is a verdict, and then the file is the case."""
    for file in folder.rglob("test_*.py"):
        tree = ast.parse(file.read_text())
        if docstring := ast.get_docstring(tree):
            yield file.stem, docstring
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef) and node.name.startswith("test") and ast.get_docstring(node):
                yield node.name, ast.get_docstring(node)


def check(ran, folder):
    found = {name.rpartition(".")[2]: f"{case.outcome}: {case.message}" for name, case in ran.cases.items()}
    expected = dict(expected_in(folder))
    assert {name: text[: len(expected.get(name, ""))] for name, text in found.items()} == expected


@pytest.mark.slow
def test_samples(project, emulated):
    folder = shutil.copytree(SAMPLES / "sessions", project.folder, dirs_exist_ok=True)
    ran = project.run("test", ".", "--emulate", "A2", "--timeout", "1000")
    check(ran, Path(folder))
    assert ran.code == 1
    assert "not emulated: in_fixture (3 tests)" in ran.output
    assert "--emulate A2" in ran.cases["test_fails_first"].text


@pytest.mark.slow
def test_scripts_with_nothing_but_gaps_are_not_green(project, emulated):
    folder = shutil.copytree(SAMPLES / "scripts", project.folder, dirs_exist_ok=True)
    ran = project.run("test", ".", "--emulate", "A3", "--launch", "script")
    check(ran, Path(folder))
    assert ran.code == 5
