import contextlib
import itertools
import json
import random
import resource
import shutil
import sqlite3
from pathlib import Path

import pytest

from ci_lib.cli import main
from ci_lib.host import history
from ci_lib.model.results import verdicts
from ci_lib.model.results.memory import PeakMemory
from ci_lib.model.suite import Cell
from ci_lib.reports.nightly.results import Result
from tests.reports.nights import failed, passed, write_job

TEST = "t.py::test_a"
RELEASED = Path(__file__).parent.parent / "formats/1/history.sqlite"


@pytest.fixture
def night(tmp_path):
    """Reports one night, from results of its own, as a pipeline does."""
    count = iter(range(1000))

    def night(*given, **header):
        number = next(count)
        write_job(tmp_path / str(number), given, run=str(number), **{"commit": f"c{number}", **header})
        main(["report", str(tmp_path / str(number)), "--out", str(tmp_path / "out")])
        return json.loads((tmp_path / "out/report.json").read_text())

    return night


def past(report):
    return report["suites"][0]["jobs"][0]["history"][TEST]


def test_since_when_and_which_commit(night, capsys):
    for verdict in (passed, passed, failed):
        night(verdict(TEST))
    report = night(failed(TEST))
    assert (past(report)["last_good"], past(report)["first_bad"]) == ("c1", "c2")
    assert report["bisect"][0]["command"] == f"ci-lib bisect --good c1 --bad c2 {TEST} --suite unit"
    assert "commit c2 (2 runs)" in capsys.readouterr().out


def test_a_test_that_never_passed_has_no_known_start(night, capsys):
    assert night(failed(TEST))["bisect"] == []
    assert "commit c0 or earlier (1 run)" in capsys.readouterr().out


def test_a_quarantine_and_its_end_are_only_proposed(night):
    for _ in range(3):
        report = night(failed(TEST), passed(TEST, attempt=2))
    assert [one["note"] for one in report["to_quarantine"]] == ["flaky in 3 of its last 3 runs"]
    reports = [night(verdicts.quarantined(passed(TEST), "until then")) for _ in range(20)]
    assert [len(one["to_release"]) for one in reports] == [0] * 19 + [1]
    assert not any(one["to_quarantine"] for one in reports)


@pytest.mark.parametrize(
    ("passing_host", "place"),
    [("b", "all 3 failures were on chip 5 of a, and 3 of 3 passes on other hosts"), ("a", "")],
)
def test_failures_that_keep_to_one_place(night, passing_host, place):
    for _ in range(3):
        night(passed(TEST), host=passing_host)
        report = night(failed(TEST, chips=(5,)), host="a")
    assert past(report)["place"] == place


def test_a_test_that_has_slowed(night):
    for seconds in (2, 3, 2):
        night(passed(TEST, seconds))
    assert past(night(passed(TEST, 5)))["slower"] == "took 5 s, against a median of 2 s"


def peaks(*on_devices):
    return tuple(PeakMemory(rank, 100 << 20, size << 20) for rank, size in enumerate(on_devices))


def test_memory_that_has_grown_on_one_rank(night, tmp_path, capsys):
    """A failed run has not shown its peak, and the largest rank does not hide the others."""
    for size in (200, 204, 200):
        assert night(passed(TEST, memory=peaks(900, size)))["more_memory"] == []
    assert night(failed(TEST, memory=peaks(900, 5000)))["more_memory"] == []
    for _ in range(2):
        report = night(passed(TEST, memory=peaks(900, 400)))
    [finding] = report["more_memory"]
    assert finding["note"] == "the peak of rank 1 on the device is 400 MiB, against 200 MiB before"
    assert finding["since"].endswith("commit c4 (2 runs)")
    assert report["suites"][0]["jobs"][0]["memory"][TEST][1] == {
        "rank": 1,
        "host": 100 << 20,
        "device": 400 << 20,
    }
    for text in (
        capsys.readouterr().out,
        *(path.read_text() for path in (tmp_path / "out").glob("report.*")),
    ):
        assert finding["note"] in text


def test_the_memory_of_emulated_chips_is_not_kept(night):
    for size in (200, 200, 200, 900):
        report = night(passed(TEST, memory=peaks(size)), emulated="A2")
    assert (report["more_memory"], report["suites"][0]["jobs"][0]["memory"]) == ([], {})


def test_a_released_history_takes_memory_and_still_merges(tmp_path):
    """One of the new runs is another attempt at a released run, which has no key for memory."""

    def runs_of(path):
        with contextlib.closing(sqlite3.connect(path)) as database:
            return database.execute("SELECT job, run, started FROM runs").fetchall()

    released, other = shutil.copy(RELEASED, tmp_path / "released.sqlite"), tmp_path / "other.sqlite"
    old = runs_of(released)
    (suite, cell), last = json.loads(old[-1][0]), max(started for *_, started in old)

    def add(path, run, day, size):
        marks, memory = {TEST: "."}, {TEST: peaks(size)}
        job = Result(suite, Cell(cell), run=run, started=last + 86400 * day, marks=marks, memory=memory)
        return history.update(None, path, [job], notices)[suite, cell]

    notices = []
    for day, run in enumerate((json.loads(old[-1][1]), "second", "third")):
        add(other, run, day, 200)
    history.merge(other, released)
    [growth] = add(released, "fourth", 3, 400).growth[TEST]
    assert (growth.before, growth.now, notices) == (200, 400, [])
    assert set(old) < set(runs_of(released))


def test_a_damaged_file_is_reported_and_kept(night, tmp_path):
    night(passed(TEST))
    (tmp_path / "out/history.sqlite").write_bytes(b"torn" * 100)
    assert "The history is damaged" in night(passed(TEST))["notices"][0]
    assert next(tmp_path.glob("out/history.sqlite.damaged-*")).read_bytes() == b"torn" * 100
    assert past(night(failed(TEST)))["marks"] == ".F"


def test_the_released_format(night, tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(Path(__file__).parent.parent / "formats/1/history.sqlite", tmp_path / "out")
    found = past(night(failed(TEST, chips=(5,)), host="a"))
    assert (found["marks"], found["last_good"], found["first_bad"]) == (".FFF", "old0", "old1")
    assert "chip 5 of a" in found["place"]


def test_two_hosts_give_one_notice(tmp_path):
    for run, cann in (("0", "8.5.0"), ("1", "8.5.0"), ("2", "9.0.0")):
        write_job(tmp_path, [passed(TEST)], {"cann": cann}, run=run)
    main(["report", str(tmp_path)])
    assert json.loads((tmp_path / "report.json").read_text())["notices"] == [
        "These results come from 2 runs: the newest one of each job, and nothing from 1 other run."
    ]


DAY = 86400


def add(path, run, day=None, suite="unit", earlier=None):
    """Returns the notices."""
    started, notices = (run if day is None else day) * DAY, []
    job = Result(suite, Cell(""), run=str(run), started=started, marks={TEST: "F"})
    history.update(earlier, path, [job], notices)
    return notices


def runs(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return sorted(int(json.loads(run)) for (run,) in database.execute("SELECT run FROM runs"))


@pytest.fixture
def kept(tmp_path):
    """A history of three runs."""
    path = tmp_path / "out/history.sqlite"
    for run in range(3):
        add(path, run)
    return path


def test_a_disk_that_takes_no_more_costs_no_run(kept):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        [notice] = add(kept, 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "stays as it was" in notice
    assert (add(kept, 4), runs(kept), list(kept.parent.iterdir())) == ([], [0, 1, 2, 4], [kept])


@pytest.mark.parametrize("error", [TypeError, KeyError, ValueError, sqlite3.ProgrammingError])
def test_our_own_fault_is_no_damage(kept, monkeypatch, error):
    def broken(*_):
        raise error

    monkeypatch.setattr(history.history, "summarise", broken)
    with pytest.raises(error):
        add(kept, 3)
    assert (runs(kept), list(kept.parent.iterdir())) == ([0, 1, 2], [kept])


def test_an_earlier_file_only_adds_runs(kept, tmp_path):
    earlier = tmp_path / "earlier.sqlite"
    add(earlier, -1)
    before = earlier.read_bytes()
    assert (add(kept, 3, earlier=earlier), runs(kept), earlier.read_bytes()) == ([], [-1, 0, 1, 2, 3], before)
    assert "there is no file" in add(kept, 4, earlier=tmp_path / "mistyped")[0]


def test_no_damage_to_an_earlier_file_costs_a_run_or_spreads(kept, tmp_path):
    earlier, healthy, dice = tmp_path / "earlier.sqlite", kept.read_bytes(), random.Random(1)
    for run in range(10, 13):
        add(earlier, run)
    content, refusals = earlier.read_bytes(), 0
    for place in dice.sample([place for place, byte in enumerate(content) if byte], 100):
        earlier.write_bytes(content[:place] + dice.randbytes(1) + content[place + 1 :])
        kept.write_bytes(healthy)
        refusals += bool(add(kept, 20, earlier=earlier))
        assert add(kept, 21) == []
        assert {0, 1, 2, 20, 21} <= set(runs(kept))
    assert refusals


@pytest.mark.parametrize(
    ("statement", "words"),
    [("PRAGMA user_version = 9", "newer"), ("PRAGMA user_version = 0", "did not write")],
)
def test_a_database_that_is_not_for_us_stays_and_is_carried_on(kept, tmp_path, statement, words):
    with contextlib.closing(sqlite3.connect(kept)) as database:
        database.execute(statement)
    before, following = kept.read_bytes(), tmp_path / "next/history.sqlite"
    assert words in add(kept, 3)[0]
    add(following, 3, earlier=kept)
    assert kept.read_bytes() == following.read_bytes() == before


@pytest.mark.parametrize("day", [-10_000, 10_000])
def test_a_wrong_clock_costs_no_run(kept, day):
    add(kept, 3, day)
    add(kept, 4, day, suite="other")
    add(kept, 5)
    assert runs(kept) == list(range(6))


def test_old_runs_go_in_the_order_in_which_they_came(kept, monkeypatch):
    monkeypatch.setattr(history, "MOST_RUNS", 3)
    for run in (3, 4, 5):
        add(kept, run, 10_000 if run == 3 else run, "other")
    add(kept, 6, suite="other")
    assert runs(kept) == [0, 1, 2, 4, 5, 6]
    for run in (200, 201, 202):
        add(kept, run, suite="other")
    assert runs(kept) == [200, 201, 202]


@pytest.mark.parametrize(
    ("attempts", "mark"),
    [("F.", "~"), ("?.", "."), ("F?", "F"), ("Fs", "F"), ("s?", "s"), ("F~E", "~"), ("E?.", "~")],
)
def test_the_attempts_of_a_run_merge_to_one_mark_in_any_order(tmp_path, attempts, mark):
    for number, attempt in enumerate(attempts):
        job = Result("unit", Cell(""), run="1", started=number, marks={TEST: attempt})
        history.update(None, tmp_path / str(number), [job], [])
    later = Result("unit", Cell(""), run="2", started=9, marks={TEST: "."})
    for order in itertools.permutations(range(len(attempts))):
        merged = tmp_path / f"merged{order}"
        for number in (*order, order[0]):
            history.merge(tmp_path / str(number), merged)
        history.update(None, merged, [later], [])
        assert [job.marks for job in history.previous_results(merged, [later])] == [{TEST: mark}]
