"""Delaying a rank never turns red to green. Whole gangs are played through the rules, on a clock that the test sets."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.results.records import Fate, Outcome, RankResult
from ci_lib.supervisor.rules import supervision as rules
from ci_lib.supervisor.rules.supervision import Limits, ProcessEnded, Release, Reported, Sample, Silence

ENDS = {
    "passes": (Fate.PASSED, None),
    "skips": (Fate.SKIPPED, None),
    "fails": (Fate.FAILED, None),
    "xfails": (Fate.FAILED, "known"),
}
RED = ("fails", "crashes", "hangs")
KINDS = (*ENDS, "crashes", "hangs", "waits")  # the last: for a call that no other rank makes


def play(ranks, is_last, breaks_on_close):
    """`ranks` has what each does, and when. On some backends a closed connection goes unnoticed."""
    state, stop, now = rules.begin(Limits(len(ranks), timeout=20, grace=3, is_last=is_last), 0), None, 0.0

    def is_waiting(rank):
        return ranks[rank][0] == "waits" and now >= ranks[rank][1]

    def observations():
        for rank, (kind, at) in ((rank, ranks[rank]) for rank in state.unfinished):
            if kind in ENDS and now >= at:
                yield Reported(RankResult(rank, ENDS[kind][0], kind, at=now, xfail=ENDS[kind][1]))
            elif kind == "crashes" and now >= at:
                yield ProcessEnded(rules.exit_result(rank, -11, now, "", by_exit_code=False))
            elif is_waiting(rank) and state.left and breaks_on_close:
                yield Reported(RankResult(rank, Fate.FAILED, "Connection closed by peer", at=now))
        if state.unfinished:
            yield Silence()
        if state.unfinished and rules.wants_sample(state):
            yield Sample(0, all(map(is_waiting, state.unfinished)))

    while state.unfinished and not stop:
        for seen in observations():
            state, actions = rules.decide(state, seen, now)
            stop = stop or next((action for action in actions if not isinstance(action, Release)), None)
        now += 0.5
    stopped = [rules.stopped_result(rank, None, stop, "", now, is_waiting(rank)) for rank in state.unfinished]
    return joint_verdict("t", [*state.results.values(), *stopped], state.left).outcome


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 8)), min_size=2, max_size=4), st.data())
def test_a_delay_never_turns_red_to_green(ranks, data):
    limits = data.draw(st.tuples(st.booleans(), st.booleans()))
    delayed = [(kind, at + data.draw(st.sampled_from([0, 2, 9, 30]))) for kind, at in ranks]
    before, after = play(ranks, *limits), play(delayed, *limits)
    assert after.is_bad or not before.is_bad
    assert before.is_bad or not any(kind in RED for kind, _ in ranks)


@given(st.booleans(), st.booleans(), st.integers(0, 8))
def test_an_expected_failure_excuses_the_peers_that_wait_for_it(is_last, breaks_on_close, at):
    assert play([("xfails", 0), ("waits", at), ("passes", 8)], is_last, breaks_on_close) is Outcome.XFAILED
