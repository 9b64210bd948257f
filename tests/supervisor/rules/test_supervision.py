"""The rules for waiting on a gang, on a clock that the test sets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.model.results.records import Fate, RankResult
from ci_lib.supervisor.rules import supervision as rules
from ci_lib.supervisor.rules.supervision import (
    Limits,
    NewLimit,
    ProcessEnded,
    Raised,
    Release,
    Reported,
    Sample,
    Silence,
    Stop,
)

TIMED_OUT = Stop(Fate.TIMED_OUT, "timed out after 60 s")
STOPPED = Stop(Fate.STOPPED, "stopped by ci-lib")
STRANDED = Stop(Fate.TIMED_OUT, "waited for a rank that had finished")


def play(script, size=2, **limits):
    """`script` has pairs of a time and an observation. Returns the last state, and each action with its time."""
    state, actions = rules.begin(Limits(size, timeout=60, grace=10, **limits), 0), []
    for now, seen in script:
        state, taken = rules.decide(state, seen, now)
        actions += [(now, action) for action in taken]
    return state, actions


def says(rank, fate, is_done=True, at=0.0):
    return Reported(RankResult(rank, fate, fate.value, at=at), is_done)


def silence(*times):
    return [(now, Silence()) for now in times]


def samples(first, last, ticks_a_second=0, in_collective=True):
    return [(now, Sample(now * ticks_a_second, in_collective)) for now in range(first, last + 1)]


PASSES, SKIPS, FAILS = ((0, says(0, fate)) for fate in (Fate.PASSED, Fate.SKIPPED, Fate.FAILED))
TEARING_DOWN = [(0, says(rank, Fate.FAILED, is_done=False)) for rank in (0, 1)]
RAISES = (0, Raised(0, RankResult(0, Fate.FAILED)))
CASES = {
    "the deadline": (silence(59.9, 60), {}, [(60, TIMED_OUT)]),
    "a new limit counts from its own time": (
        [(50, NewLimit(20)), *silence(69, 70)],
        {},
        [(70, Stop(Fate.TIMED_OUT, "timed out after 20 s"))],
    ),
    "peers of a failed rank get a second": ([FAILS, *silence(0.9, 1)], {}, [(1, STOPPED)]),
    "a second failure adds no time": (
        [FAILS, (0.8, says(1, Fate.FAILED)), *silence(1)],
        {"size": 3},
        [(1, STOPPED)],
    ),
    "ranks that all tear down get the grace": ([*TEARING_DOWN, *silence(9, 10)], {}, [(10, STOPPED)]),
    "a single process keeps its whole limit": (
        [TEARING_DOWN[0], *silence(59, 60)],
        {"size": 1},
        [(60, TIMED_OUT)],
    ),
    "a traceback gets the grace to be formatted": ([RAISES, *silence(9, 10)], {}, [(10, STOPPED)]),
    "but not one that a plugin has excused": ([RAISES, (1, Raised(0, None)), *silence(59)], {}, []),
    "a skip hurries nobody": ([SKIPS, *silence(59)], {}, []),
    "nothing stops the debugged rank": ([FAILS, *silence(1e6)], {"debugged_rank": 1}, []),
    "its peers are stopped once it has failed": (
        [FAILS, *silence(99)],
        {"debugged_rank": 0},
        [(99, STOPPED)],
    ),
    "a fresh gang's finished rank leaves early": (
        [PASSES, *samples(1, 3)],
        {"is_last": True},
        [(2, Release(0))],
    ),
    "a reused rank that passed stays": ([PASSES, *samples(1, 13)], {}, [(13, STRANDED)]),
    "a reused rank that skipped leaves": ([SKIPS, *samples(1, 4)], {}, [(3, Release(0))]),
    "a peer that sleeps is not stranded": ([PASSES, *samples(1, 50, in_collective=False)], {}, []),
    "nor is one that awaits a timeout": (
        [PASSES, *((now, Sample(0, True, awaits_timeout=True)) for now in range(50))],
        {"is_last": True},
        [],
    ),
    "a peer that computes is not stranded": ([PASSES, *samples(1, 50, 100)], {"is_last": True}, []),
}


@pytest.mark.parametrize(("script", "limits", "actions"), CASES.values(), ids=CASES)
def test_actions(script, limits, actions):
    assert play(script, **limits)[1] == actions


def test_the_exit_of_a_released_rank_is_no_death():
    exits = (4, ProcessEnded(rules.exit_result(0, 0, 4, "", by_exit_code=False)))
    state, _ = play([PASSES, *samples(1, 3), exits], is_last=True)
    assert state.results[0].fate is Fate.PASSED
    state, _ = play([PASSES, exits], is_last=True)
    assert state.results[0].message == "exited with code 0 before it finished"


def test_a_crash_after_an_exception_keeps_the_exceptions_words_and_time():
    crash = ProcessEnded(rules.exit_result(0, -11, 5.0, "", by_exit_code=False))
    result = play([(1, says(0, Fate.FAILED, False, at=1.0)), (5, crash)])[0].results[0]
    assert (result.fate, result.message) == (Fate.DIED, "failed; then killed by SIGSEGV")
    assert (result.at, result.signal, result.had_failed) == (1.0, 11, True)


@pytest.mark.parametrize(("code", "fate"), [(0, Fate.PASSED), (3, Fate.FAILED), (-9, Fate.DIED)])
def test_a_commands_exit_code_is_its_result(code, fate):
    assert rules.exit_result(0, code, 0, "", by_exit_code=True).fate is fate


def test_a_hang_after_an_exception_is_a_timeout_and_a_stop_is_not():
    earlier = RankResult(0, Fate.FAILED, "own", at=1.0)
    assert rules.stopped_result(0, earlier, STOPPED, "", 9) == earlier
    assert rules.stopped_result(0, earlier, TIMED_OUT, "", 9).message == "own; then timed out after 60 s"


observations = st.one_of(
    st.builds(
        says, st.integers(0, 2), st.sampled_from([Fate.PASSED, Fate.SKIPPED, Fate.FAILED]), st.booleans()
    ),
    st.builds(Sample, st.integers(0, 5), st.booleans()),
    st.just(Silence()),
)
scripts = st.lists(st.tuples(st.floats(0, 59), observations)).map(
    lambda s: sorted(s, key=lambda pair: pair[0])
)


@given(scripts, st.booleans())
def test_every_wait_ends_by_the_deadline(script, is_last):
    state, _ = play(script, size=3, is_last=is_last)
    assert rules.stop_at(state) <= 60
    assert rules.decide(state, Silence(), 60)[1] == [TIMED_OUT]


@given(scripts, st.booleans())
def test_only_a_finished_rank_is_released_and_only_once(script, is_last):
    state, actions = play(script, size=3, is_last=is_last)
    released = [action.rank for _, action in actions if isinstance(action, Release)]
    assert len(released) == len(set(released))
    assert set(released) <= state.left <= state.done


@given(scripts)
def test_silence_stops_nobody_early_unless_a_rank_has_failed(script):
    script = [
        pair for pair in script if not (isinstance(pair[1], Reported) and pair[1].result.fate is Fate.FAILED)
    ]
    assert STOPPED not in [action for _, action in play(script, size=3)[1]]
