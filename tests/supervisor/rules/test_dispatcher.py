"""What counts and what runs again, on a fake launcher."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.model.options import AUTO
from ci_lib.model.suite import Override
from tests.supervisor.rules.fake_launcher import SECONDS, dispatch


def one_file(*plays):
    return {f"f.py::{name}": play for name, play in zip("abcdef", plays)}


@pytest.mark.parametrize(
    ("plays", "gangs", "options", "ran", "outcomes"),
    [
        (["pass", "fail", "skip"], [], {}, "a b c", "passed failed skipped"),
        (["pass", "crash", "pass"], [], {}, "a b | c", "passed error passed"),
        # Retries
        (["fail pass", "pass"], [], {"retries": 2}, "a | a b", "passed passed"),
        (["fail", "pass"], [], {"retries": 2}, "a | a | a b", "failed passed"),
        (["crash pass", "fail pass"], [], {"retries": 1}, "a | a b | b", "passed passed"),
        (["fail skip", "pass"], [], {"retries": 1}, "a | a b", "failed passed"),
        (["fail skip pass"], [], {"retries": 2}, "a | a | a", "passed"),
        (["stop pass", "pass"], [], {"retries": 1}, "a", "failed skipped"),
        # A void attempt uses no retry, and counts for nothing.
        (["busy busy fail pass"], [], {"retries": 1}, "a | a | a | a", "passed"),
        (["busy pass", "pass"], [], {"maxfail": 1}, "a | a b", "passed passed"),
        (["busy skip"], [], {}, "a | a", "skipped"),
        (["busy"], [], {}, " | ".join("a" * 9), "failed"),
        # --maxfail
        (["fail", "pass"], [], {"maxfail": 1}, "a", "failed skipped"),
        (["fail", "pass", "crash", "pass"], [], {"maxfail": 2}, "a b c", "failed passed error skipped"),
        (["fail pass", "pass"], [], {"maxfail": 1, "retries": 1}, "a | a b", "passed passed"),
        # Before the first test
        (["pass", "pass"], ["differs"], {}, " | a b", "passed passed"),
        (["pass", "pass"], ["import"], {}, "", "error error"),
        (["pass", "pass"], ["import"], {"retries": 1}, " | a b", "passed passed"),
        (["pass", "pass"], ["import", "import"], {"retries": 1}, " |  | b", "error passed"),
        (["pass"], ["import"], {"overrides": (Override("*", xfail="known"),)}, "", "error"),
        # After the last one
        (["pass", "pass"], ["exit"], {}, "a b", "passed passed error"),
        (["pass", "pass"], ["exit"], {"retries": 1}, "a b | a b", "passed passed"),
        (["pass", "pass"], ["exit", "exit"], {"retries": 1}, "a b | a b", "passed passed error"),
        (["pass skip", "pass"], ["exit"], {"retries": 1}, "a b | a | a b", "error passed"),
        (["pass", "stop"], ["exit"], {"retries": 1}, "a b", "passed failed error"),
        (["skip"], ["exit"], {"retries": 1}, "a", "skipped error"),
        # A warm start that did not hold: the tests that had not failed are replayed.
        (["pass", "fail", "stale pass", "pass"], [], {}, "a b c | a c d", "passed failed passed passed"),
        (["pass", "stale fail"], [], {}, "a b | a b", "passed failed"),
        (["pass fail pass", "stale pass"], [], {"retries": 1}, "a b | a b", "failed passed"),
        (["pass skip", "stale pass"], [], {}, "a b | a b", "passed passed"),
        # The limit for a file
        (["pass", "pass", "pass"], [], {"file_timeout": 2 * SECONDS}, "a b", "passed passed error"),
        (["fail pass", "pass"], [], {"file_timeout": SECONDS, "retries": 1}, "a", "failed error"),
        # Rounds
        (["pass fail pass", "pass"], [], {"repeat": 3}, "a b | a b | a b", "failed passed"),
        (["pass fail pass"], [], {"repeat": 5, "until_failure": True}, "a | a", "failed"),
        (["fail pass"], [], {"repeat": 2, "retries": 1}, "a | a | a", "failed"),
        (["fail", "pass"], [], {"repeat": 5, "maxfail": 2}, "a b | a", "failed passed"),
        (["pass"], [], {"repeat": 2, "file_timeout": SECONDS}, "a | a", "passed"),
    ],
)
def test_what_runs_and_what_counts(plays, gangs, options, ran, outcomes):
    job = dispatch(one_file(*plays), gangs, **options)
    assert (job.gangs, job.outcomes) == (ran, outcomes)


@pytest.mark.parametrize(
    ("script", "tests", "options", "ran", "outcomes"),
    [
        ("pass", ["pass", "fail"], {}, "a b", "passed failed"),
        ("pass", ["crash", "pass"], {}, "a | b", "error passed"),
        ("pass", ["pass", "crash"], {}, "a b | ", "passed error"),
        ("fail", ["pass"], {}, "a", "passed failed"),
        ("fail pass", ["pass", "fail"], {"retries": 1}, "a b | b | ", "passed failed passed"),
        ("fail pass", ["pass"], {"retries": 1}, "a | a", "passed passed"),
        ("pass", ["crash", "pass"], {"maxfail": 1}, "a", "error skipped"),
        ("stale pass", ["pass"], {}, "a | a", "passed"),
        ("stale pass", ["pass"], {"file_timeout": SECONDS}, "a", "passed error"),
    ],
)
def test_a_script_runs_until_its_own_code_has_ended(script, tests, options, ran, outcomes):
    job = dispatch({"f.py": script, **one_file(*tests)}, launch="script", **options)
    assert (job.gangs, job.outcomes) == (ran, outcomes)


def test_every_attempt_is_journalled_with_its_reason():
    job = dispatch(one_file("pass", "stale busy fail rerun"), retries=2)
    assert job.attempts("f.py::b") == [
        ("failed", "its device was busy"),
        ("failed", "retry 1 of 2"),
        ("passed", "a plugin ran it again"),
    ]
    assert job.set_aside("f.py::b") == [
        ("passed", "a warm start did not hold: a file has changed"),
        ("failed", "its device was busy"),
    ]
    assert job.set_aside("f.py::a") == [
        ("passed", "it ran again for what it leaves to the later tests of its file")
    ]
    assert job.record.summary() == "2 passed, 1 flaky"


def test_an_interrupted_test_keeps_what_its_ranks_were_doing():
    job = dispatch(one_file("pass", "interrupt", "pass"), retries=1)
    _, stuck, after = job.record.verdicts()
    assert [result.message for result in stuck.ranks] == ["it broke"]
    assert after.message == "did not run: stopped by SIGINT"


def test_a_changed_way_of_running_holds_for_the_rest_of_the_batch():
    job = dispatch(one_file("stale crash", "pass") | {"g.py::c": "pass"}, ["differs"])
    ways = [(unit.collects_all_files, bool(unit.cases[0].why_cold)) for unit in job.launcher.units]
    assert ways == [(False, False), (True, False), (True, True), (True, True), (False, False)]


def test_an_ending_is_kept_if_the_clean_up_fails():
    verdict, fault = dispatch(one_file("pass"), ["stuck"]).record.verdicts()
    assert (verdict.message, fault.message) == ("on import: it broke", "SIGKILL did not end it")


def test_a_skip_says_that_it_replaces_no_failure():
    [verdict] = dispatch(one_file("fail skip"), retries=1).record.verdicts()
    assert verdict.hints == ("It ran again and gave a skip (not today). Only a pass replaces a failure.",)


def test_rounds_are_counted_and_each_is_journalled():
    job = dispatch(one_file("pass pass fail pass", "skip pass"), repeat=5)
    failed, passed = job.record.verdicts()
    assert failed.hints == ("It failed in 1 of 5 runs.",)
    assert passed.properties == {"runs": "4", "failures": "0"}
    assert job.set_aside("f.py::a")[2] == ("failed", "it is the result of round 3 alone")
    assert len(job.set_aside("f.py::b")) == 5


@pytest.mark.parametrize(
    ("until", "outcomes", "summary"),
    [
        ("2027-01-15", "xfailed passed", "1 passed, 1 failed in quarantine"),
        ("2027-01-14", "error skipped", "1 skipped, 1 error"),
    ],
)
def test_a_quarantine_holds_until_its_last_day_and_stops_no_other_test(until, outcomes, summary):
    overrides = (Override("*::a", quarantine="it crashes", until=until),)
    job = dispatch(one_file("crash", "pass"), maxfail=1, overrides=overrides)
    assert (job.outcomes, job.record.summary()) == (outcomes, summary)
    assert any(f"ended on {until}" in note.text for note in job.record.notes) == outcomes.startswith("error")


def test_an_xfail_override_covers_only_what_is_raised():
    job = dispatch(one_file("fail", "crash", "pass"), overrides=(Override("*", xfail="known"),), maxfail=2)
    assert job.outcomes == "xfailed error passed"
    assert [note.text for note in job.record.notes] == [
        "f.py::c passed, although an override expects it to fail: known"
    ]


@pytest.mark.parametrize(("jobs", "is_named"), [(None, False), (1, False), (AUTO, True)])
def test_a_failure_names_the_files_that_ran_beside_it(jobs, is_named):
    failed, _ = dispatch({"f.py::a": "fail", "g.py::b": "pass"}, jobs=jobs).record.verdicts()
    assert any("beside tests of g.py" in hint for hint in failed.hints) == is_named


@pytest.mark.parametrize(("alone", "is_beside"), [(False, True), (True, False)])
def test_alone_runs_beside_nothing(alone, is_beside):
    plays = dict.fromkeys(["f.py::a", "g.py::b", "h.py::c"], "pass")
    together = dispatch(plays, jobs=3, overrides=(Override("*::b", alone=alone),)).launcher.together
    assert any("g.py::b" in labels and labels != "g.py::b" for labels in together) == is_beside
    assert any("f.py::a" in labels and "h.py::c" in labels for labels in together)


WORDS = st.sampled_from(["pass", "pass", "skip", "fail", "crash", "stop", "rerun", "busy", "stale"])
LAST_WORDS = st.sampled_from(["pass", "skip", "fail", "crash"])
PLAYS = st.builds(lambda words, last: " ".join([*words, last]), st.lists(WORDS, max_size=3), LAST_WORDS)


@given(
    st.dictionaries(st.sampled_from(["f.py::a", "f.py::b", "f.py::c", "g.py::d"]), PLAYS, min_size=1),
    st.lists(st.sampled_from(["-", "differs", "import", "exit"]), max_size=4),
    st.fixed_dictionaries(
        {
            "retries": st.integers(0, 2),
            "maxfail": st.integers(0, 2),
            "repeat": st.integers(1, 2),
            "jobs": st.sampled_from([None, 2]),
            "file_timeout": st.sampled_from([None, 3 * SECONDS]),
        }
    ),
)
def test_every_test_gets_a_verdict_and_only_a_pass_replaces_a_failure(plays, gangs, options):
    job = dispatch(plays, gangs, **options)
    for test in plays:
        *earlier, last = job.record.attempts[test]
        if any(attempt.outcome.is_bad for attempt in earlier):
            assert last.outcome.is_bad or last.outcome.value == "passed"
    if not options["retries"] and "rerun" not in " ".join(plays.values()):
        assert (job.record.exit_code() == 1) == (job.launcher.has_failed or job.has_run_out_of_time)
