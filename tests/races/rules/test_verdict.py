"""What a recorded race does to a verdict."""

from dataclasses import replace

import pytest

from ci_lib.children.entries import Raced
from ci_lib.children.rules.deaths import Children
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.results.records import Fate, Outcome, RankResult
from ci_lib.races.rules.verdict import revised

PASSED = RankResult(0, Fate.PASSED)
RACE = Raced(101, 5.0, "race: one", "both lines")


def verdict_of(result, *races):
    children, results = Children(), {100: replace(result, rank=0), 101: replace(result, rank=1)}
    for race in races:
        children.record(race, "t")
    return revised(joint_verdict("t", list(results.values())), children, results)


@pytest.mark.parametrize(
    ("result", "outcome", "message"),
    [
        (PASSED, Outcome.FAILED, "rank 1: race: one"),
        (RankResult(0, Fate.SKIPPED, "why"), Outcome.FAILED, "rank 1: race: one"),
        (RankResult(0, Fate.FAILED, "late", at=6.0), Outcome.FAILED, "rank 1: race: one; then rank 0: late"),
        (
            RankResult(0, Fate.TIMED_OUT, "slow", at=9.0),
            Outcome.FAILED,
            "rank 1: race: one; then rank 0: slow",
        ),
        (RankResult(0, Fate.FAILED, "early", at=4.0), Outcome.FAILED, "rank 0: early"),
        (replace(PASSED, xfail="known"), Outcome.XFAILED, "expected failure: known"),
        (replace(PASSED, xfail="known", strict=True), Outcome.XFAILED, "expected failure: known"),
    ],
)
def test_a_race_and_the_tests_own_outcome(result, outcome, message):
    verdict = verdict_of(result, RACE)
    assert (verdict.outcome, verdict.message) == (outcome, message)


def test_the_first_race_leads_and_others_are_named_once():
    other = replace(RACE, at=6.0, message="race: two")
    verdict = verdict_of(PASSED, other, replace(RACE, pid=777, at=1.0), RACE, other)
    assert verdict.message == "program (pid 777): race: one"
    assert verdict.hints == ("There was another race: two.",)
    assert [(result.rank, result.fate) for result in verdict.ranks] == [
        (None, Fate.FAILED),
        (1, Fate.FAILED),
        (0, Fate.PASSED),
    ]
