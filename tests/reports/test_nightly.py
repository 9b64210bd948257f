"""`ci-lib report` over the journals of whole nights."""

import json
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from ci_lib.cli import main
from ci_lib.host.results import read_durations
from tests.reports.nights import failed, passed, skipped, timed, write_job
from tests.support import read_junit

PIPELINE = """
version: 1
runners: {A2: {only_if: HAS_A2}, A3: {only_if: HAS_A3}}
matrices: {chips: {axes: {device: [A2, A3]}}}
suites: {unit: {command: "true"}}
workflows: {nightly: {stages: {test: {suite: unit, matrix: chips}}}}
"""
A2, A3, BASE = {"device": "A2"}, {"device": "A3"}, Path("results")


@pytest.fixture(autouse=True)
def _repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("GITLAB_CI", "CI_PIPELINE_ID"):
        monkeypatch.delenv(name, raising=False)
    BASE.mkdir()
    Path("ci.yml").write_text(PIPELINE)


def report(*flags, folders=("results",)):
    code = main(["report", *folders, "-f", "ci.yml", "--out", "out", *flags])
    document = json.loads(Path("out/report.json").read_text())
    assert document["exit_code"] == code
    return document


def jobs(document, key="state"):
    return {job["cell"]: job[key] for job in document["suites"][0]["jobs"]}


def named(findings):
    return {finding["test"]: finding["cells"] for finding in findings}


def test_failures_are_grouped_by_cause_across_tests_and_suites():
    for suite in ("unit", "other"):
        write_job(BASE, [passed("t.py::a"), passed("t.py::b")], A2, suite=suite)
        write_job(
            BASE,
            [failed("t.py::a", "OSError: port 1"), failed("t.py::b", "OSError: port 2")],
            A3,
            suite=suite,
        )
    document = report()
    [cause] = document["causes"]
    assert (document["exit_code"], len(cause["tests"]), cause["axes"]) == (1, 4, {"device": ["A3"]})


def test_a_file_that_will_not_import_is_blamed_on_its_axis_and_can_be_fixed():
    write_job(BASE, [passed("t.py::a")], A2)
    write_job(BASE, [failed("t.py", "ImportError: no")], A3)
    assert report()["causes"][0]["axes"] == {"device": ["A3"]}
    write_job(BASE, [failed("t.py::a")], A3, run="2")
    document = report("--previous", "out/report.json")
    assert (named(document["fixed"]), document["new"]) == ({"t.py": ["A3"]}, [])


def test_new_fixed_and_flaky_since_the_previous_run():
    write_job(BASE, [passed("new"), *map(failed, ("fixed", "still", "hidden", "gone", "flaky"))], A2)
    assert report()["new"] is None
    tonight = [failed("new"), failed("added"), passed("fixed"), failed("still"), skipped("hidden")]
    write_job(BASE, [*tonight, failed("flaky"), passed("flaky", attempt=2)], A2, run="2")
    write_job(BASE, [failed("new")], A3, run="2")  # nobody knows how this cell fared before
    document = report("--previous", "out/report.json")
    assert named(document["new"]) == {"new": ["A2"], "added": ["A2"]}
    assert (named(document["fixed"]), named(document["flaky"])) == ({"fixed": ["A2"]}, {"flaky": ["A2"]})


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b'{"format": 2}', b'{"format": 1, "suites": [1]}', None]
)
def test_a_bad_previous_report_costs_only_the_comparison(content):
    write_job(BASE, [passed("a")])
    if content is not None:
        Path("old.json").write_bytes(content)
    document = report("--previous", "old.json")
    assert (document["exit_code"], document["new"]) == (0, None)
    assert "Nothing is compared with old.json" in document["notices"][0]


def test_tests_that_ran_in_no_cell():
    write_job(BASE, [skipped("t.py::never"), skipped("t.py::once"), skipped("u.py")], A2)
    write_job(BASE, [skipped("t.py::never"), passed("t.py::once"), passed("u.py::a")], A3)
    [finding] = report()["ran_in_no_cell"]
    assert (finding["test"], finding["note"]) == ("t.py::never", "needs 16 devices, found 8")


def test_an_old_result_never_stands_in_for_a_missing_job(monkeypatch):
    write_job(BASE, [passed("a")], A3)
    write_job(BASE, [passed("a")], A2, run="2")
    write_job(BASE, [passed("a")], run="3", suite="unrelated")
    document = report("--expect", "nightly")
    assert (document["exit_code"], jobs(document)) == (3, {"A2": "passed", "A3": "missing"})
    assert report("--expect", "nightly", folders=["results/1", "results/2"])["exit_code"] == 0
    assert "come from 3 runs" in report()["notices"][0]
    monkeypatch.setenv("CI_PIPELINE_ID", "4")
    assert jobs(report("--expect", "nightly")) == {"A2": "missing", "A3": "missing"}


def test_an_old_failure_does_not_mask_a_new_pass():
    write_job(BASE, [failed("a")], A2, shard=(1, 2))
    write_job(BASE, [passed("a")], A2, run="2")
    document = report()
    assert (document["exit_code"], document["flaky"], document["notices"]) == (
        0,
        [],
        ["Left out: 1 other run."],
    )


def test_on_gitlab_a_job_without_runners_is_not_run(monkeypatch):
    monkeypatch.setenv("GITLAB_CI", "true")
    assert report("--expect", "nightly")["exit_code"] == 5
    monkeypatch.setenv("HAS_A2", "1")
    assert report("--expect", "nightly")["exit_code"] == 3
    write_job(BASE, [passed("a")], A2)
    document = report("--expect", "nightly")
    assert (document["exit_code"], jobs(document, "reason")) == (0, {"A2": "", "A3": "HAS_A3 is not set"})


def test_the_last_attempt_at_a_job_counts():
    first = write_job(BASE, [failed("a"), passed("b")])
    write_job(BASE, [passed("a"), passed("b")])
    document = report("--junit", "all.xml")
    assert (document["exit_code"], document["suites"][0]["tests"]) == (0, {"a": "~", "b": "."})
    assert read_junit("all.xml")["a"].outcome == "passed"
    assert read_junit(first / "junit.xml")["a"].outcome == "failure"
    write_job(BASE, [], is_finished=False)
    assert report()["exit_code"] == 3


@pytest.mark.parametrize(
    ("second", "problems"),
    [
        ("b", []),
        ("", ["1 test ran in no shard: b"]),
        ("ab", ["1 test ran in more than one shard: a"]),
        (None, ["shard 2/2 sent no result", "1 test ran in no shard: b"]),
    ],
)
def test_shards_must_run_every_test_exactly_once(second, problems):
    write_job(BASE, [passed("a")], A2, shard=(1, 2), elsewhere="b")
    if second is not None:
        write_job(BASE, list(map(passed, second)), A2, shard=(2, 2), elsewhere={*"ab"} - {*second})
    document = report()
    assert (jobs(document, "problems"), document["exit_code"]) == ({"A2": problems}, 3 if problems else 0)


def test_timings_and_durations():
    odd = passed("odd", 5, properties={"timing:a": "fast", "timing:b": '{"seconds": NaN}', "timing:c": "[]"})
    write_job(BASE, [timed("t", 0.0012, 0.001), odd], A2)
    write_job(BASE, [timed("unrecorded", 2e-5, None)], A3)
    assert [len(timings) for timings in jobs(report(), "timings").values()] == [1, 1]
    summary = Path("out/report.md").read_text()
    assert "1.2 ms, +20% against its baseline" in summary
    assert "1 timing with no baseline" in summary
    assert read_durations(Path("out/durations.json")) == {"unit": {"t": 1, "odd": 5, "unrecorded": 1}}


@pytest.mark.parametrize(
    ("commits", "test", "reason"),
    [
        (("c1", "c2"), "t.py::a", ""),
        (("c1", "c1"), "t.py::a", "it passed and then failed on the same commit, c1"),
        (("", ""), "t.py::a", "the runs did not record their commits"),
        (("c1", "c2"), "(setup)", "it spans nodes or is no single test, so a search cannot run it"),
    ],
)
def test_a_cause_in_two_cells_has_one_bisect_command_or_a_reason(commits, test, reason):
    for run, (verdict, commit) in enumerate(zip((passed, failed), commits)):
        for axes in (A2, A3):
            write_job(BASE, [verdict(test)], axes, run=str(run), commit=commit)
        document = report()
    [cause] = document["causes"]
    assert (cause["why_no_bisect"], len(document["bisect"])) == (reason, 0 if reason else 1)


def test_a_job_that_lacks_a_shard_is_incomplete_even_with_a_failure():
    write_job(BASE, [failed("a")], A2, shard=(1, 2))
    write_job(BASE, [failed("a")], A3)
    assert jobs(report(), "incomplete") == {"A2": True, "A3": False}


def test_users_text_is_text_in_markdown():
    markup = "`` <img src=x> [a](b) *c* _d_\n# e \ud800"
    write_job(BASE, [failed(markup, markup), skipped("s", markup)], {"M": "<i>*x*"}, suite="`s")
    write_job(BASE, [passed(markup)], {"M": "y"}, suite="`s")
    report()
    html = MarkdownIt().render(Path("out/report.md").read_text())
    assert set(re.findall(r"<(\w+)", html)) == {"h1", "h2", "p", "strong", "ul", "li", "code"}
    assert "with M &lt;i&gt;*x*" in html


def test_a_folder_without_journals_or_an_unusable_one_gets_a_message(capsys):
    assert main(["report", "results"]) == 2
    write_job(BASE, [passed("a")])
    assert main(["report", "results", "--out", "ci.yml"]) == 3
    assert "must be writable" in capsys.readouterr().err
