"""pytest's options for showing things, on ci-lib's console."""

from dataclasses import replace

import pytest

from ci_lib.model.events import Collected, JobFinished, JobStarted
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, RankResult
from ci_lib.model.showing import Showing
from ci_lib.reports.console import Console
from ci_lib.reports.failure_text import headline
from ci_lib.reports.nightly.signatures import signature
from ci_lib.supervisor.gangs.logs import Log

RAISED = RankResult(1, Fate.FAILED, "ValueError: no", "the traceback", "the output", place="lib/a.py:3")
FAILED = verdicts.failure("test_bad", Outcome.FAILED, [RAISED])
VERDICTS = [
    verdicts.passed("test_good"),
    *(verdicts.skipped(f"test_skip{number}", "no chip") for number in range(3)),
    FAILED,
]
PARTS = {
    "pass": "0.00s  test_good",
    "each skip": "0.00s  test_skip2",
    "skips": "SKIP  3 tests (test_skip0, test_skip1 and 1 more): no chip",
    "headline": "    rank 1: ValueError: no (lib/a.py:3)",
    "traceback": "the traceback",
    "output": "the output",
    "failures": "FAIL  test_bad: rank 1: ValueError: no (lib/a.py:3)",
    "passes": "PASS  test_good",
}
USUAL = {"pass", "skips", "headline", "traceback", "output", "failures"}


@pytest.mark.parametrize(
    ("showing", "parts"),
    [
        (Showing(), USUAL),
        (Showing(verbosity=-1), USUAL - {"pass"}),
        (Showing(verbosity=1), USUAL | {"each skip"}),
        (Showing(tracebacks="line"), USUAL - {"traceback", "output"}),
        (Showing(tracebacks="no"), USUAL - {"headline", "traceback", "output"}),
        (Showing(capture="no"), USUAL - {"output"}),
        (Showing(is_live=True), USUAL - {"output"}),
        (Showing(recap="p"), USUAL - {"skips", "failures"} | {"passes"}),
    ],
)
def test_what_is_shown(capsys, showing, parts):
    job = JobRecord(JobStarted(1, "run", "suite", 0.0))
    console = Console(job, "results")
    for event in (
        Collected(tuple(verdict.test for verdict in VERDICTS), showing=showing),
        *VERDICTS,
        JobFinished(1),
    ):
        job.record(event)
        console.show(event)
    output = capsys.readouterr().out
    assert {name for name, text in PARTS.items() if text in output} == parts
    assert "1 passed, 3 skipped, 1 failed" in output


CHILD = replace(RAISED, rank=None, child="rank 1 (pid 9)")
PARENT = replace(RAISED, rank=None, place="test_a.py:8")
HUNG = RankResult(0, Fate.TIMED_OUT, "timed out")


@pytest.mark.parametrize(
    ("verdict", "said"),
    [
        (verdicts.failure("t", Outcome.FAILED, [PARENT]), "ValueError: no (test_a.py:8)"),
        (
            verdicts.due_to(CHILD, verdicts.failure("t", Outcome.FAILED, [PARENT, CHILD])),
            "rank 1 (pid 9): ValueError: no (lib/a.py:3)",
        ),
        (
            verdicts.led_by(RAISED, verdicts.failure("t", Outcome.ERROR, [HUNG])),
            "rank 1: ValueError: no (lib/a.py:3); then rank 0: timed out",
        ),
        (verdicts.failure("t", Outcome.FAILED, [RAISED], message="the ranks differ"), "the ranks differ"),
    ],
)
def test_a_place_follows_its_own_exception(verdict, said):
    assert headline(verdict) == said


def test_a_signature_outlasts_a_moved_line():
    moved = verdicts.failure("test_bad", Outcome.FAILED, [replace(RAISED, place="lib/a.py:40")])
    assert signature("t", moved.cause) == signature("t", FAILED.cause) == "ValueError: no"


def test_live_output_keeps_a_line_whole_while_it_grows(tmp_path):
    log, seen = Log(str(tmp_path / "log")), []
    with open(log.path, "wb", buffering=0) as file:
        for data in (b"one\ntw\xc3", b"\xb6\nthree", b""):
            file.write(data)
            seen.append(log.new_lines(is_last=False))
    assert seen == ["one\n", "twö\n", "three"]


@pytest.mark.slow
def test_pytests_options_reach_the_console(project):
    body = """
        import logging
        def test_good(): print("said by a pass")
        def test_bad():
            logging.warning("a log %s", "record")
            local = "a local" + " value"
            assert not local.isdigit() and False
        def test_after(): pass
    """
    project.write("test_a.py", body)
    output = project.call("test", "-x", "--", "-rPs", "-l", "--show-capture=stdout").output
    assert all(
        text in output for text in ("said by a pass", "'a local value'", "SKIP  test_a.py::test_after")
    )
    assert "a log record" not in output
    assert "FAIL  test_a.py::test_bad" not in output
    assert "a log record" in project.call("test", "--", "--log-cli-level=INFO", "--tb=no").output
