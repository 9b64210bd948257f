"""An attempt is set aside only if one reason explains every failure in it."""

from dataclasses import replace

import pytest

from ci_lib.devices.nvidia.family import FAMILY
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.supervisor.rules import void_attempts
from ci_lib.supervisor.rules.void_attempts import Facts, Reason

BUSY = "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"
RESULTS = {
    "busy": RankResult(None, Fate.FAILED, BUSY),
    "busy-then-crash": RankResult(None, Fate.DIED, f"{BUSY}; then killed", signal=6, had_failed=True),
    "assert": RankResult(None, Fate.FAILED, "assert 1 == 2"),
    "assert-then-hang": RankResult(None, Fate.TIMED_OUT, "assert 1 == 2; then timed out", had_failed=True),
    "assert-then-kill": RankResult(None, Fate.DIED, "assert 1 == 2; then killed", signal=9, had_failed=True),
    "kill": RankResult(None, Fate.DIED, "killed by SIGKILL", signal=9),
    "lost": RankResult(None, Fate.FAILED, "RuntimeError: Connection closed by peer"),
    "pass": RankResult(None, Fate.PASSED),
    "stopped": RankResult(None, Fate.STOPPED, "stopped by ci-lib"),
}


def verdict_of(words):
    """Each word is a rank, or a child if it starts with +, or an unmarked test if with =. They end in this order."""
    results = []
    for number, word in enumerate(words.split()):
        who = {"+": {"child": f"child {number}"}, "=": {}}.get(word[0], {"rank": number})
        results.append(replace(RESULTS[word.lstrip("+=")], at=number + 1, **who))
    return joint_verdict("test", results)


@pytest.mark.parametrize(
    ("words", "is_void"),
    [
        ("=busy", True),
        ("=busy-then-crash", True),
        ("busy busy", True),
        ("busy lost", True),
        ("busy pass stopped", True),
        ("+busy +kill =assert", True),
        ("pass pass", False),
        ("=assert", False),
        ("assert busy", False),
        ("busy assert", False),
        ("busy assert-then-hang", False),
        ("busy kill", False),
        ("+busy +assert", False),
    ],
)
def test_a_device_that_is_still_taken(words, is_void):
    reason, why = void_attempts.find(verdict_of(words), Facts(FAMILY, follows_a_kill=True))
    assert (reason is void_attempts.DEVICE_TAKEN, "busy or unavailable" in why) == (is_void, is_void)


def test_a_busy_device_is_not_our_doing_unless_we_have_killed_a_process_on_it():
    assert void_attempts.find(verdict_of("busy"), Facts(FAMILY, follows_a_kill=False)) == (None, "")


def test_calls_that_do_not_fit_together_are_never_set_aside():
    verdict = replace(verdict_of("busy"), calls="rank 0: barrier")
    assert void_attempts.find(verdict, Facts(FAMILY, follows_a_kill=True)) == (None, "")


@pytest.mark.parametrize(("words", "why"), [("kill lost", "killed"), ("assert-then-kill lost", "")])
def test_a_reason_for_a_death_does_not_excuse_the_failure_before_it(monkeypatch, words, why):
    killed = Reason(lambda failure, facts: "killed" if failure.signal == 9 else "", most_attempts=1)
    monkeypatch.setattr(void_attempts, "REASONS", (killed,))
    assert void_attempts.find(verdict_of(words), Facts(FAMILY, follows_a_kill=False))[1] == why
