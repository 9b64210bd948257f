from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.errors import Exit
from ci_lib.model.events import EVENTS, FORMAT, Collected, Fault, JobFinished, JobStarted, Started
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results.records import FailureKind, Fate, Outcome, RankResult, Verdict

PEER_GONE = "RuntimeError: Connection closed by peer"
REPORTED = [fate for fate in Fate if fate is not Fate.LOST_PEER]


@st.composite
def gangs(draw):
    return [
        RankResult(rank, draw(st.sampled_from(REPORTED)), draw(st.sampled_from(["own", PEER_GONE])), at=at)
        for rank, at in enumerate(draw(st.permutations(range(draw(st.integers(1, 5))))))
    ]


@given(gangs())
def test_green_means_every_rank_passed(results):
    is_green = joint_verdict("t", results).outcome is Outcome.PASSED
    assert is_green == all(result.fate is Fate.PASSED for result in results)


@given(gangs())
def test_a_victim_is_never_the_cause(results):
    causes = [
        result
        for result in results
        if result.fate not in (Fate.PASSED, Fate.SKIPPED, Fate.STOPPED) and result.message == "own"
    ]
    verdict = joint_verdict("t", results)
    if causes:
        assert verdict.ranks[0] == min(causes, key=lambda result: result.at)
        assert sorted(result.rank for result in verdict.ranks) == list(range(len(results)))
        only_failures = all(result.fate is Fate.FAILED for result in causes)
        assert verdict.outcome is (Outcome.FAILED if only_failures else Outcome.ERROR)


@given(gangs())
def test_the_order_of_arrival_does_not_matter(results):
    assert joint_verdict("t", results).outcome is joint_verdict("t", results[::-1]).outcome


@given(gangs())
def test_xfail_covers_no_crash_and_no_timeout(results):
    marked = [
        replace(result, xfail="why", message="own") if result.fate is Fate.FAILED else result
        for result in results
    ]
    if any(result.fate in (Fate.DIED, Fate.TIMED_OUT) and result.message == "own" for result in marked):
        assert joint_verdict("t", marked).outcome is Outcome.ERROR


@given(gangs())
def test_a_failures_fields_describe_its_cause(results):
    results = [replace(result, signal=9) if result.fate is Fate.DIED else result for result in results]
    verdict = joint_verdict("t", results)
    assert (verdict.kind is not None) == verdict.outcome.is_bad
    if verdict.outcome.is_bad:
        assert (verdict.rank, verdict.signal) == (verdict.ranks[0].rank, verdict.ranks[0].signal)


def test_a_rank_that_leaves_is_blamed_for_the_peer_that_it_cuts_off():
    results = [RankResult(0, Fate.FAILED, PEER_GONE), RankResult(1, Fate.PASSED)]
    verdict = joint_verdict("t", results, left=[1])
    assert (verdict.kind, verdict.rank) == (FailureKind.LEFT_PEERS, 1)
    assert joint_verdict("t", results).kind is FailureKind.LOST_PEER


def test_no_result_is_no_pass():
    assert joint_verdict("t", []).outcome is Outcome.ERROR


def fold(events):
    job = JobRecord(JobStarted(FORMAT, "run", "suite", 0.0))
    for event in events:
        job.record(EVENTS.decode(EVENTS.encode(event)))
    return job


@given(st.lists(st.sampled_from(Outcome), min_size=1, max_size=5), st.data())
def test_only_a_whole_journal_can_be_green(outcomes, data):
    events = [Collected(tuple(f"t{n}" for n in range(len(outcomes))))]
    for n, outcome in enumerate(outcomes):
        events += [Started(f"t{n}"), Verdict(f"t{n}", outcome)]
    events.append(JobFinished(1.0))
    expected = 1 if any(o.is_bad for o in outcomes) else 5 if set(outcomes) == {Outcome.SKIPPED} else 0
    assert fold(events).exit_code() == expected

    cut = fold(events[: data.draw(st.integers(0, len(events) - 1))])
    assert cut.exit_code() in (Exit.FAILED, Exit.INFRASTRUCTURE)
    assert any(verdict.outcome.is_bad for verdict in cut.verdicts())


def test_a_failed_test_is_not_retried_for_a_later_fault():
    events = [Collected(("a", "b")), Verdict("a", Outcome.FAILED), Fault("gone", 3), JobFinished(1.0)]
    assert fold(events).exit_code() == Exit.FAILED


def test_format_1_stays_readable():
    lines = [
        b'{"type":"Collected","tests":["a.py::t"],"a_later_field":1}',
        b'{"type":"Verdict","test":"a.py::t","outcome":"failed","message":"m","seconds":1.5,'
        b'"ranks":[{"rank":1,"fate":"timed out","detail":"d","log":"logs/1.log"}]}',
        b'{"type":"Verdict","test":"a.py::t","outcome":"passed","attempt":2}',
        b'{"type":"JobFinished","seconds":2.0}',
    ]
    job = fold(map(EVENTS.decode, lines))
    rank = RankResult(1, Fate.TIMED_OUT, detail="d", log="logs/1.log")
    assert job.attempts["a.py::t"][0] == Verdict("a.py::t", Outcome.FAILED, "m", 1.5, (rank,))
    assert (job.exit_code(), job.summary()) == (0, "1 passed, 1 flaky")


def test_a_rank_that_skipped_is_the_cause_even_before_it_has_closed_its_connections():
    waiting = RankResult(0, Fate.ERROR, "RuntimeError: Socket Timeout", "RuntimeError: Socket Timeout")
    verdict = joint_verdict("t", [waiting, RankResult(1, Fate.SKIPPED, "not me")])
    assert verdict.message == "rank 1 skipped (not me) and left rank 0 waiting in a collective"
