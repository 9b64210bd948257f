import json
import shutil
from pathlib import Path

import pytest

from ci_lib.cli import main
from ci_lib.model.results import verdicts
from tests.reports.nights import failed, passed, write_job

TEST = "t.py::test_a"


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
