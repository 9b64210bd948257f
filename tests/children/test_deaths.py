"""Which deaths count against a test, and when a parent is waiting for a dead child."""

import signal

import pytest

from ci_lib.children.entries import (
    Born,
    Ended,
    Noticed,
    OutputRead,
    Ranked,
    ShellEnded,
    Signalled,
    Waiting,
)
from ci_lib.children.rules import waits
from ci_lib.children.rules.deaths import Children

TEST = 1


def born(pid, parent=TEST, managed=False):
    return Born(pid, parent, f"child {pid}", managed, by_fixture=False)


def ended(pid, code, message=""):
    return Ended(pid, code, 0.0, message)


def ledger(*entries):
    children = Children()
    for entry in entries:
        children.record(entry, "test")
    return children


KILL, LOST = signal.SIGKILL, "RuntimeError: Connection closed by peer"
CASES = {
    "a clean exit": ([born(2), ended(2, 0)], []),
    "an exit code that nobody reads": ([born(2), ended(2, 1)], [2]),
    "an exit code that the test reads": ([born(2), ended(2, 1), Noticed(2)], []),
    "a kill by the test": ([born(2), Signalled(2, KILL), ended(2, -KILL)], []),
    "a kill that comes after a crash": ([born(2), ended(2, -11), Signalled(2, 11)], [2]),
    "a crash despite a kill": ([born(2), Signalled(2, KILL), ended(2, -11)], [2]),
    "a skip code that nobody reads": ([born(2), ended(2, 75)], [2]),
    "a death inside a child whose failure is known": ([born(2), born(3, 2), ended(3, 1), Noticed(2)], []),
    "a peer of a killed child": (
        [born(2), born(3), Signalled(2, KILL), ended(2, -KILL), ended(3, 1, LOST)],
        [],
    ),
    "a peer with a fault of its own": (
        [born(2), born(3), ended(2, 1), Noticed(2), ended(3, 1, "KeyError")],
        [3],
    ),
    "a later child with the code that was read": (
        [born(2), ended(2, 1), Noticed(2), born(3), ended(3, 1)],
        [3],
    ),
    "a pid that has come round again": ([born(2), ended(2, 1), Noticed(2), born(2), ended(2, 1)], [2]),
}


@pytest.mark.parametrize(("entries", "blamed"), CASES.values(), ids=CASES)
def test_unnoticed_deaths(entries, blamed):
    assert [child.pid for child in ledger(*entries).unnoticed()] == blamed


def first_stuck(calls, module="multiprocessing.queues", managed=False, code=1, ticks=(0,) * 9):
    """The parent answers once a second. Returns the second at which it is found stuck, and how surely."""
    dead, state = ledger(born(2, managed=managed), ended(2, code)).deaths(), {}
    for now, call in enumerate(calls):
        state, stuck = waits.follow(state, [Waiting(TEST, call, module)], dead, {3: ticks[now]}, 3, now)
        if stuck:
            return now, stuck[0].is_certain
    return None


@pytest.mark.parametrize(
    ("calls", "options", "found"),
    [
        pytest.param([7] * 9, {}, (3, True), id="one long wait"),
        pytest.param(range(1, 10), {}, None, id="many short waits"),
        pytest.param([0] * 9, {}, None, id="at work"),
        pytest.param([7, 7, 0, 7, 7, 7, 7], {}, (6, True), id="work starts the grace again"),
        pytest.param([7] * 9, {"ticks": range(0, 900, 10)}, None, id="another child is at work"),
        pytest.param([7] * 9, {"ticks": [0, 90, *[180] * 7]}, (5, True), id="until that work ends"),
        pytest.param([7] * 9, {"ticks": range(500, 600, 2)}, (3, True), id="another child only wakes"),
        pytest.param([waits.NO_ANSWER] * 9, {}, (3, False), id="in native code"),
        pytest.param([7] * 9, {"managed": True}, None, id="an executor reports it itself"),
        pytest.param(
            [7] * 9, {"managed": True, "module": "multiprocessing.pool"}, (3, True), id="a pool does not"
        ),
        pytest.param(
            [7] * 9, {"code": 75, "module": "multiprocessing.process"}, None, id="a join after a skip"
        ),
    ],
)
def test_a_parent_that_waits(calls, options, found):
    assert first_stuck(calls, **options) == found


@pytest.mark.parametrize(
    ("sample", "is_stuck"),
    [
        (waits.PoolSample(waiting=1, in_other_code=0, between_tasks=1, is_awaited=True), True),
        (waits.PoolSample(waiting=2, in_other_code=0, between_tasks=0, is_awaited=True), False),
        (waits.PoolSample(waiting=1, in_other_code=1, between_tasks=1, is_awaited=True), False),
        (waits.PoolSample(waiting=1, in_other_code=0, between_tasks=1, is_awaited=False), False),
    ],
)
def test_a_pool_after_a_failed_task(sample, is_stuck):
    assert (waits.pool_stuck_since(None, sample, now=5) == 5) == is_stuck


def program(pid, parent=TEST):
    return Born(pid, parent, "program", False, False, is_program=True)


FAILS = (Ranked(3, 1, (2, TEST), has_joined=True), ended(3, 1, "ValueError"))
LAUNCHED = (program(2), program(3, parent=2), *FAILS, Noticed(3))
PROGRAMS = {
    "its launcher fails, and nobody looks": ((*LAUNCHED, ended(2, 1)), True),
    "the launcher's status is read": ((*LAUNCHED, ended(2, 1), Noticed(2)), False),
    "the launcher's output is read": ((*LAUNCHED, ended(2, 1), OutputRead(2)), False),
    "the launcher starts it again, and succeeds": ((*LAUNCHED, ended(2, 0)), False),
    "the launcher does not look": ((program(2), program(3, parent=2), *FAILS, ended(2, 0)), True),
    "a shell may have looked": ((program(2), *FAILS, ended(2, 0)), False),
    "a shell fails with it, and nobody looks": ((program(2), *FAILS, ended(2, 1)), True),
    "os.system fails with it, and nobody looks": ((*FAILS, ShellEnded(TEST, 1, 0.0, False)), True),
    "the status of os.system is read": ((*FAILS, ShellEnded(TEST, 1, 0.0, True)), False),
    "a later os.system fails": (
        (*FAILS, ShellEnded(TEST, 0, 0.0, False), ShellEnded(TEST, 1, 0.0, False)),
        False,
    ),
    "it has joined no group": ((program(3), Ranked(3, 1, (TEST,), has_joined=False), FAILS[1]), False),
}


@pytest.mark.parametrize(("entries", "counts"), PROGRAMS.values(), ids=PROGRAMS)
def test_a_rank_that_is_a_program(entries, counts):
    assert [child.name for child in ledger(*entries).unnoticed()] == ["rank 1"] * counts
