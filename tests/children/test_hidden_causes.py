"""When an exception that no process reported leads the verdict."""

import pytest

from ci_lib.children.entries import Survived
from ci_lib.children.rules.hidden_causes import Hidden, revised
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.results.records import Fate, Outcome, RankResult

LOST = "RuntimeError: Connection closed by peer"


def rank(number, fate=Fate.FAILED, message="", at=5.0, **fields):
    return RankResult(number, fate, message, at=at, **fields)


def survived(number, message, at=1.0, thread="", **fields):
    return Survived(number, at, message, "", thread, is_rank=True, **fields)


PASSED = [rank(0, Fate.PASSED), rank(1, Fate.PASSED)]
CUT_OFF = [rank(0, message=LOST), PASSED[1]]
THREAD, EXAMPLE = survived(1, "OSError", thread="t"), survived(1, "KeyError: 99")
LED_BY_THREAD = "rank 1's thread 't': OSError"
CASES = {
    "a thread that nobody misses": (PASSED, [THREAD], ""),
    "a thread whose peer is cut off": (CUT_OFF, [THREAD], LED_BY_THREAD),
    "a thread whose peer gives up": (
        [rank(0, message="RuntimeError: in any words", is_waiting=True), PASSED[1]],
        [THREAD],
        LED_BY_THREAD,
    ),
    "a failure that only reads like a wait": (
        [rank(0, message="RuntimeError: Timed out waiting 50ms for recv"), PASSED[1]],
        [THREAD],
        "rank 0: RuntimeError",
    ),
    "a thread that strands a thread": (
        PASSED,
        [THREAD, survived(0, "RuntimeError: in any words", 2, "t", is_failed_wait=True)],
        LED_BY_THREAD,
    ),
    "a wait that failed before the thread died": (
        PASSED,
        [THREAD, survived(0, LOST, 0.5, "t", is_failed_wait=True)],
        "",
    ),
    "a thread's own socket": (PASSED, [THREAD, survived(0, "OSError: Connection reset by peer", 2, "t")], ""),
    "a thread before a hang": ([rank(0, Fate.TIMED_OUT, "hung"), PASSED[1]], [THREAD], LED_BY_THREAD),
    "a thread after the failure that hung": (
        [rank(0, Fate.TIMED_OUT, "KeyError; then hung", at=0.5), PASSED[1]],
        [THREAD],
        "rank 0: KeyError",
    ),
    "a thread beside a failure": ([rank(0, message="KeyError"), PASSED[1]], [THREAD], "rank 0: KeyError"),
    "a thread that is a victim": (CUT_OFF, [survived(1, LOST, thread="t")], "rank 0"),
    "a rank that is stopped while it replays": (
        [rank(0, message="wrong sum"), rank(1, Fate.STOPPED)],
        [EXAMPLE],
        "rank 1: KeyError: 99; then rank 0: wrong sum",
    ),
    "a rank that has found a smaller example": (
        [rank(0, message="wrong sum"), rank(1, message="KeyError: 8", at=6)],
        [EXAMPLE],
        "rank 1: KeyError: 8; then",
    ),
    "an example that was meant to fail": ([rank(0, message="own"), PASSED[1]], [EXAMPLE], "rank 0: own"),
    "a second error after the first": (
        [PASSED[0], rank(1, message=LOST, first_error="KeyError")],
        [],
        "rank 1: KeyError; then",
    ),
    "a victim in an except block": (
        [rank(0, Fate.DIED, "crashed", at=6), rank(1, message=LOST, first_error="KeyError")],
        [],
        "rank 0: crashed",
    ),
}


@pytest.mark.parametrize(("results", "entries", "start"), CASES.values(), ids=CASES)
def test_what_leads(results, entries, start):
    verdict = revised(joint_verdict("t", results), [Hidden(entry, results[entry.pid]) for entry in entries])
    assert verdict.message.startswith(start)
    assert (verdict.outcome is Outcome.PASSED) == (not start)
