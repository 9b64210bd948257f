import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from ci_lib.host import passes
from ci_lib.model.passes import Blob, Pass, Passes
from ci_lib.model.results import verdicts

JOB = ("unit", "A2")


def passed(batch, at):
    one = Pass(batch, f"run{at}", at, (verdicts.passed(batch),), 1.0, f"blob{at}", (), ())
    return Passes((one,), {f"blob{at}": Blob("content", (f"part{at}",)), f"part{at}": Blob("part")})


def runs_in(path):
    return [one.run for one in passes.read(path, JOB).passes]


def test_writers_that_meet_lose_nothing(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: passes.add(tmp_path / "p", JOB, passed(str(at), at)), range(40)))
    assert len(runs_in(tmp_path / "p")) == 40


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_a_failure_ends_just_the_earlier_passes_in_any_order_of_merging(tmp_path, order):
    for index, news in enumerate([passed("a", 1), Passes(failures={"a": 2}), passed("a", 3)]):
        passes.add(tmp_path / str(index), JOB, news)
    assert passes.merge([tmp_path / str(index) for index in order], tmp_path / "all") == []
    assert runs_in(tmp_path / "all") == ["run3"]


def test_the_record_is_bounded(tmp_path):
    passes.add(tmp_path / "p", JOB, passed("old", 1))
    for at in range(10**7, 10**7 + 5):
        passes.add(tmp_path / "p", JOB, passed("a", at))
    passes.prune(tmp_path / "p")
    assert runs_in(tmp_path / "p") == ["run10000004", "run10000003", "run10000002"]
    assert len(passes.read(tmp_path / "p", JOB).blobs) == 6
