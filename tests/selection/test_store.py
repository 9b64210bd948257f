import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ci_lib.model.job_spec import JobSpec
from ci_lib.model.passes import AUDIT_CASE, PASSES, Blob, Pass, Passes
from ci_lib.model.results import verdicts
from ci_lib.model.suite import Suite
from ci_lib.selection import store
from ci_lib.selection.blobs import Blobs
from ci_lib.selection.current import CurrentInputs
from ci_lib.selection.recording import with_passes
from ci_lib.selection.rules import Checker
from tests.support import REPOSITORY

JOB = ("unit", "A2")


def passed(batch, at):
    new = Pass(batch, f"run{at}", at, (verdicts.passed(batch),), 1.0, f"blob{at}", (), ())
    return Passes((new,), {f"blob{at}": Blob("content", (f"part{at}",)), f"part{at}": Blob("part")})


def runs_in(path):
    return [earlier.run for earlier in store.read(path, JOB).passes]


def test_writers_that_meet_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: store.add(tmp_path / "p", JOB, passed(str(at), at)), range(40)))
    assert len(runs_in(tmp_path / "p")) == 40


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_failure_ends_just_the_earlier_passes_in_any_order_of_merging(tmp_path, order):
    for index, news in enumerate([passed("a", 1), Passes(failures={"a": 2}), passed("a", 3)]):
        store.add(tmp_path / str(index), JOB, news)
    assert store.merge([tmp_path / str(index) for index in order], tmp_path / "all") == []
    assert runs_in(tmp_path / "all") == ["run3"]


def test_the_record_is_bounded(tmp_path):
    store.add(tmp_path / "p", JOB, passed("old", 1))
    for at in range(10**7, 10**7 + 5):
        store.add(tmp_path / "p", JOB, passed("a", at))
    store.prune(tmp_path / "p")
    assert runs_in(tmp_path / "p") == ["run10000004", "run10000003", "run10000002"]
    assert len(store.read(tmp_path / "p", JOB).blobs) == 6


@pytest.mark.parametrize(
    ("failed", "left"),
    [
        ("a/b.py::test_1", 2),
        ("a/b.py::test_1[x]", 3),
        ("a/b.py (exit)", 1),
        ("a", 0),
        ("(session)", 0),
        (AUDIT_CASE, 3),
    ],
)
def test_a_failure_ends_the_passes_of_the_tests_that_it_names(tmp_path, failed, left):
    for test in ("a/b.py::test_1", "a/b.py::test_2", "a/c.py::test_1"):
        store.add(tmp_path / PASSES, JOB, passed(test, 1))
    spec, events = JobSpec(Suite("unit"), "", "", 1), [verdicts.without_result(failed, "")]
    assert list(with_passes(lambda _: iter(events), spec, tmp_path, None, "A2", False)) == events
    assert len(runs_in(tmp_path / PASSES)) == left


@pytest.mark.parametrize("only_sources", [False, True])
def test_a_pass_of_the_first_release_does_not_hold(tmp_path, only_sources):
    path = shutil.copy(REPOSITORY / "tests/formats/1/passes.sqlite", tmp_path)
    record = store.read(Path(path), ("test", ""))
    [earlier] = record.passes
    checker = Checker(Blobs(record.blobs), CurrentInputs(str(tmp_path), {}, 0), only_sources)
    assert checker.why_stale(earlier, earlier.settings) == "another version of ci-lib recorded its pass"
