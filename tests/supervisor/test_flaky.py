"""Repeats and quarantines."""

import re

import pytest

THIRD_TIME = """
    import os

    def test_third():
        with open(os.environ["SCRATCH"] + "/calls", "a") as calls:
            calls.write(".")
            assert calls.tell() != 3

    def test_steady():
        pass
"""


@pytest.mark.parametrize(("flags", "runs"), [(["--repeat", "5"], 5), (["--until-failure"], 3)])
def test_one_failure_among_the_repeats_fails_the_test(project, flags, runs):
    project.write("test_a.py", THIRD_TIME)
    ran = project.run("test", "test_a.py", *flags)
    assert (ran.code, ran.outcomes) == (1, {"test_third": "failure", "test_steady": "passed"})
    assert f"It failed in 1 of {runs} runs." in ran.cases["test_third"].text
    assert (project.scratch / "calls").read_text() == "." * runs
    assert ran.cases["test_steady"].text.count("result of round") == runs
    assert "result of round 3 alone: failed" in ran.cases["test_third"].text


def test_a_retry_has_its_reason(project):
    project.write("test_a.py", THIRD_TIME.replace("!= 3", "!= 1"))
    text = project.run("test", "test_a.py", "--retries", "2").cases["test_third"].text
    assert re.search(r"attempt 1: failed in .*\nattempt 2: passed in .* \(retry 1 of 2\)", text)


@pytest.mark.parametrize(
    ("until", "code", "outcome"), [("2999-01-01", 0, "skipped"), ("2020-01-01", 1, "error")]
)
def test_a_quarantine_covers_a_crash_until_its_last_day(project, until, code, outcome):
    project.write("test_a.py", "import os\ndef test_crash(): os.abort()\ndef test_next(): pass")
    override = f"{{'*::test_crash': {{quarantine: crashes, until: {until}}}}}"
    project.write(
        "pipelines/ci.yml", f"version: 1\nsuites: {{unit: {{tests: test_a.py, overrides: {override}}}}}"
    )
    ran = project.run("run", "unit")
    assert (ran.code, ran.outcomes) == (code, {"test_crash": outcome, "test_next": "passed"})
    assert "SIGABRT" in ran.cases["test_crash"].message
    assert ("ended on 2020-01-01" if code else "1 failed in quarantine") in ran.output
    assert project.run("report").code == code
    if not code:  # or the rest would be skipped, and the job green
        assert project.run("run", "unit", "--", "-x").outcomes["test_next"] == "passed"


@pytest.mark.parametrize("keys", ["quarantine: crashes", "quarantine: crashes, until: soon"])
def test_a_quarantine_needs_its_last_day(project, keys):
    project.write(
        "pipelines/ci.yml", f"version: 1\nsuites: {{a: {{command: ls, overrides: {{a: {{{keys}}}}}}}}}"
    )
    ran = project.run("plan")
    assert (ran.code, "ci.yml:2" in ran.output, "2027-01-31" in ran.output) == (2, True, True)
