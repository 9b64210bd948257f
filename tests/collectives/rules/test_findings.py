"""When a finding stops a test or fails it, and how it is told."""

from dataclasses import replace

import pytest

from ci_lib.collectives.records import (
    BATCH_TAG,
    NOBODY,
    Call,
    FutureTaken,
    Gap,
    Group,
    Left,
    Raised,
    Returned,
    Sample,
    Wait,
)
from ci_lib.collectives.rules import findings, matching, wording
from ci_lib.collectives.rules.matching import World
from ci_lib.collectives.rules.stalls import Process, View
from ci_lib.collectives.rules.verdict import Evidence, revised
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.results.records import FailureKind, Fate, Outcome, RankResult

NOW, DEADLINE = 10.0, 300.0
GLOO, GLOO_2, HCCL, HCCL_2, NCCL = range(5)
BACKENDS = ("gloo", "gloo", "hccl", "hccl", "nccl")
SUM = Call(
    1.0,
    0,
    0,
    GLOO,
    "all_reduce",
    "float32",
    (4,),
    (4,),
    "sum",
    NOBODY,
    0,
    0,
    0,
    False,
    False,
    1800.0,
    "a.py",
    7,
    "",
)
MAX = SUM._replace(op="max")
BARRIER = SUM._replace(kind="barrier", dtype="", gives=(), takes=(), op="", line=3)
ERROR, RETURN, WAIT = Raised(2.0, 0, "no way"), Returned(1.0, 0), Wait(1.0, 0, ())
# The main thread, which is number 0, and one other.
AT_WORK, IN_NATIVE_CODE, PARKED = Sample(NOW, (0,), ()), Sample(NOW, (), (0,)), Sample(NOW, (), ())
WITH_A_THREAD = Sample(NOW, (0, 1), ())
RUNNING, FINISHED = Process(0), Process(0, finished_at=1.0, has_left=True)
MISMATCH, DEADLOCK, LEFT = FailureKind.MISMATCH, FailureKind.DEADLOCK, FailureKind.LEFT_PEERS
SUSPECTED = "suspected"


def send(peer, **changes):
    return SUM._replace(kind="send", op="", peer=peer, **changes)


def recv(peer, **changes):
    return SUM._replace(kind="recv", op="", peer=peer, **changes)


def issues(call, **changes):
    call = call._replace(**changes)
    return [call, Returned(call.at, call.thread)]


def waits_in(call, **changes):
    call = call._replace(**changes)
    return [*issues(call), Wait(call.at, call.thread, (), call.stream if call.group >= HCCL else NOBODY)]


def makes(call, **changes):
    return [*waits_in(call, **changes), Returned(changes.get("at", 1.0), changes.get("thread", 0))]


def view(events, processes=()):
    """Calls are numbered from 1, and a wait that names none is for the last. By default a rank ends at work."""
    world = World(len(events))
    for rank, own in enumerate(events):
        for serial, backend in enumerate(BACKENDS):
            world.record(
                rank, Group(0.5, serial, str(serial), backend, tuple(world.ranks), backend != "gloo")
            )
        number = 0
        for event in own if own and isinstance(own[-1], Sample) else (*own, AT_WORK):
            if isinstance(event, Call):
                event = event._replace(number=(number := number + 1))
            elif isinstance(event, (Wait, FutureTaken)) and not event.calls:
                event = event._replace(calls=(number,))
            world.record(rank, event)
    processes = processes or [RUNNING] * len(events)
    return View(world, {rank: replace(process, pid=100 + rank) for rank, process in enumerate(processes)})


def both(events_for):
    """`events_for` gets the other rank."""
    return [events_for(1), events_for(0)]


def cycle(*more, **changes):
    return both(lambda peer: [*waits_in(recv(peer), **changes), *more])


def on_devices(events_for):
    return both(lambda peer: [*events_for(peer), IN_NATIVE_CODE])


def crossed(peer, second_stream=0):
    return [*makes(SUM, group=HCCL + peer), *makes(SUM, group=HCCL_2 - peer, stream=second_stream)]


def send_first(peer, **changes):
    return [*issues(send(peer), **changes), *makes(recv(peer), **changes)]


def stalled(*stalls):
    """An emulated device says what waits for the call that it was handed at 1.5."""
    return IN_NATIVE_CODE._replace(stalls=tuple((0, at, 0, 1.5) for at in stalls))


def on_two_streams(peer):
    return [*makes(SUM, group=HCCL + peer), *makes(SUM, group=HCCL_2 - peer, stream=1, at=2.0)]


WHILE_RUNNING = {
    "two streams that the device says an event has ordered": (
        both(lambda peer: [*on_two_streams(peer), stalled(0, 2.5)]),
        DEADLOCK,
    ),
    "two streams of which the device names no order": (
        both(lambda peer: [*on_two_streams(peer), stalled(0)]),
        None,
    ),
    "a wait for the device, of which the device has said so": (
        [[*issues(send(1), group=HCCL), stalled(0)], waits_in(BARRIER)],
        DEADLOCK,
    ),
    "one whose peer is at work": ([[*issues(send(1), group=HCCL), stalled(0)], []], None),
    "one call that is several on the device": (
        both(lambda _: [*makes(SUM, group=HCCL), stalled(0, 1.6)]),
        None,
    ),
    "a silent mismatch": ([makes(SUM), makes(MAX)], MISMATCH),
    "one that hangs": ([waits_in(SUM), waits_in(BARRIER)], MISMATCH),
    "one that is too fresh": ([waits_in(SUM, at=9.0), waits_in(MAX)], None),
    "one whose error the test may yet wait for": ([issues(SUM), issues(MAX)], None),
    "one whose timeout is to come": ([waits_in(SUM, timeout=60.0), waits_in(BARRIER)], SUSPECTED),
    "one that has raised": ([[*waits_in(SUM), ERROR], waits_in(MAX)], None),
    "one after another call has raised": (
        [[*waits_in(SUM), ERROR, *makes(SUM)], makes(SUM) + makes(MAX)],
        MISMATCH,
    ),
    "one after a gap": ([[Gap(0.0, "lost"), *makes(SUM)], makes(MAX)], None),
    "one on a device": ([makes(SUM, group=HCCL), makes(MAX, group=HCCL)], MISMATCH),
    "a refused call": ([[BARRIER, ERROR, *makes(SUM), *makes(MAX)], makes(SUM) + makes(MAX)], None),
    "a call that is refused late": (
        [makes(SUM) + makes(MAX), [BARRIER, ERROR, *makes(SUM), *makes(MAX)]],
        None,
    ),
    "a rank that is ahead, on two threads": (
        both(
            lambda _: [
                *makes(SUM, group=HCCL),
                *makes(MAX, group=HCCL),
                *issues(BARRIER, group=HCCL, thread=1),
            ]
        ),
        None,
    ),
    "a late rank": ([waits_in(SUM), []], None),
    "a rank that hangs by itself": ([waits_in(SUM), [PARKED]], None),
    "a cycle": (cycle(), DEADLOCK),
    "a cycle that is too fresh": (cycle(at=9.0), None),
    "a cycle of calls that nobody waits for": (
        both(lambda peer: [*issues(recv(peer)), IN_NATIVE_CODE]),
        None,
    ),
    "a cycle that a thread may break": (cycle(WITH_A_THREAD), SUSPECTED),
    "a cycle whose thread has ended": (
        cycle(WITH_A_THREAD._replace(at=2.0), AT_WORK._replace(at=3.0), AT_WORK),
        DEADLOCK,
    ),
    "a cycle whose thread has only just ended": (cycle(WITH_A_THREAD._replace(at=2.0), AT_WORK), None),
    "a cycle that a callback may break": (
        [[*issues(recv(2)), FutureTaken(1.0, ()), *waits_in(recv(1))], waits_in(recv(0)), []],
        SUSPECTED,
    ),
    "a cycle beside an offer": ([issues(recv(2)) + waits_in(recv(1)), waits_in(recv(0)), []], DEADLOCK),
    "a cycle through a thread that is waited for": (
        [[*waits_in(recv(1), thread=1), PARKED], waits_in(BARRIER)],
        DEADLOCK,
    ),
    "a thread that only listens": ([waits_in(recv(1), thread=1), waits_in(BARRIER)], None),
    "a cycle in native code": (
        [[*issues(SUM, group=GLOO_2, is_native=True), Sample(NOW, (), (), (0,))], waits_in(BARRIER)],
        DEADLOCK,
    ),
    "tags that differ": ([waits_in(send(1, tag=1)), waits_in(recv(0))], DEADLOCK),
    "a timeout before the limit": (cycle(timeout=60.0), SUSPECTED),
    "a timeout beyond the limit": (cycle(timeout=DEADLINE), DEADLOCK),
    "a timeout of the wait": (cycle(WAIT._replace(timeout=60.0)), SUSPECTED),
    "a timeout that the backend ignores": (cycle(timeout=1.0), DEADLOCK),
    "groups in opposite order on one stream": (on_devices(crossed), DEADLOCK),
    "the same, while the hosts are at work": (both(crossed), None),
    "the same, while one host is at work": ([[*crossed(1), IN_NATIVE_CODE], crossed(0)], SUSPECTED),
    "the same, once a barrier has returned": (
        on_devices(lambda peer: [*crossed(peer), *makes(BARRIER, group=HCCL), *makes(SUM, group=HCCL)]),
        None,
    ),
    "the same, on two streams": (on_devices(lambda peer: crossed(peer, second_stream=1)), None),
    "the same, with no wait between": (
        on_devices(lambda peer: issues(SUM, group=HCCL + peer) + makes(SUM, group=HCCL_2 - peer)),
        None,
    ),
    "devices that wait before the second call": (
        on_devices(lambda peer: makes(SUM, group=HCCL + peer)),
        DEADLOCK,
    ),
    "the same, in a program with two streams": (
        on_devices(
            lambda peer: [
                *makes(SUM, group=HCCL),
                *makes(SUM, group=HCCL, stream=1),
                *makes(SUM, group=HCCL + peer),
            ]
        ),
        SUSPECTED,
    ),
    "a host that may go past its device": (
        [[*makes(SUM, group=HCCL), IN_NATIVE_CODE], waits_in(BARRIER)],
        SUSPECTED,
    ),
    "both send first on HCCL": (on_devices(lambda peer: send_first(peer, group=HCCL)), DEADLOCK),
    "both send first on NCCL": (on_devices(lambda peer: send_first(peer, group=NCCL)), SUSPECTED),
    "both send first in a batch": (
        on_devices(lambda peer: send_first(peer, group=HCCL, batch=1, tag=BATCH_TAG)),
        None,
    ),
    "a batch against a plain call": (
        [
            [*makes(send(1, tag=BATCH_TAG, batch=1), group=HCCL), IN_NATIVE_CODE],
            [*makes(recv(0), group=HCCL), IN_NATIVE_CODE],
        ],
        DEADLOCK,
    ),
    "devices that are still connecting": (both(lambda peer: [send(peer, group=HCCL)]), None),
    "a ring in which each connects to the next": (
        [[send((rank + 1) % 3, group=HCCL)] for rank in range(3)],
        DEADLOCK,
    ),
    "one that waits while its peer connects to a third": (
        [[send(1, group=HCCL)], [send(2, group=HCCL)], [send(1, group=HCCL)]],
        None,
    ),
}


def outcome(found):
    return next(
        (
            SUSPECTED if why_not else finding.kind
            for finding, why_not in findings.while_running(found, NOW, DEADLINE)
        ),
        None,
    )


@pytest.mark.parametrize(("events", "expected"), WHILE_RUNNING.values(), ids=WHILE_RUNNING)
def test_what_stops_a_test(events, expected):
    assert outcome(view(events)) == expected


@pytest.mark.parametrize(
    ("events", "peer", "expected"),
    [
        ([waits_in(SUM), []], FINISHED, LEFT),
        ([[*waits_in(SUM), WITH_A_THREAD], []], FINISHED, LEFT),
        ([waits_in(SUM, thread=1), []], FINISHED, LEFT),
        ([waits_in(recv(1), thread=1), []], FINISHED, None),
        ([waits_in(SUM), [WITH_A_THREAD]], replace(FINISHED, has_left=False), SUSPECTED),
        ([waits_in(SUM), []], replace(FINISHED, has_failed=True), None),
        ([waits_in(SUM), [Left(1.0, "KeyError")]], FINISHED, None),
        ([waits_in(SUM), []], None, None),
    ],
)
def test_waiting_for_a_rank_that_has_gone(events, peer, expected):
    assert outcome(view(events, [RUNNING, peer] if peer else [RUNNING])) == expected


NEVER_ANSWERED = FailureKind.NEVER_ANSWERED
PASSING = {
    "a mismatch": ([makes(SUM), makes(MAX)], FINISHED, MISMATCH),
    "one that nobody waited for": ([issues(SUM, timeout=2.0), issues(MAX)], FINISHED, MISMATCH),
    "one in an exception's handler": (
        [[*makes(SUM, group=HCCL), Left(1.0, "E")], makes(MAX, group=HCCL)],
        FINISHED,
        MISMATCH,
    ),
    "an op that one rank's torch does not show": ([makes(SUM, op=""), makes(MAX)], FINISHED, None),
    "one in a pool that the test ended": (
        [makes(SUM), makes(MAX)],
        replace(FINISHED, has_failed=True),
        MISMATCH,
    ),
    "one that aborted": ([waits_in(SUM), waits_in(MAX)], replace(FINISHED, has_failed=True), None),
    "one whose failure the test expected": (
        [makes(SUM), makes(MAX)],
        replace(FINISHED, is_noticed=True),
        None,
    ),
    "one that was caught": ([[*waits_in(SUM), ERROR], makes(MAX)], FINISHED, None),
    "no answer": ([issues(SUM), []], FINISHED, NEVER_ANSWERED),
    "no answer after an error": ([[*issues(SUM), *waits_in(SUM), ERROR], []], FINISHED, None),
    "no answer after another group's error": (
        [[*issues(SUM), *waits_in(SUM, group=GLOO_2), ERROR], []],
        FINISHED,
        NEVER_ANSWERED,
    ),
    "no answer to native code": ([issues(SUM, is_native=True), []], FINISHED, None),
    "no answer to a device, past its timeout": ([makes(SUM, group=HCCL, timeout=2.0), []], FINISHED, None),
    "no answer yet": ([issues(SUM), []], RUNNING, None),
    "a receive that is only an offer": (both(lambda peer: issues(recv(peer))), FINISHED, None),
    "a cycle that the devices got through": (on_devices(crossed), FINISHED, None),
}


@pytest.mark.parametrize(("events", "process", "kind"), PASSING.values(), ids=PASSING)
def test_what_fails_a_pass(events, process, kind):
    finding = findings.of_a_pass(view(events, [process] * 2), NOW)
    assert (finding and finding.kind) == kind


def verdict_of(events, process, *results):
    by_pid = {100 + rank: replace(result, rank=rank) for rank, result in enumerate(results)}
    evidence = Evidence([replace(view(events, [process] * len(events)), is_over=True)], by_pid, NOW)
    return revised(joint_verdict("t", list(by_pid.values())), evidence)


PASSED, TIMED_OUT = RankResult(0, Fate.PASSED), RankResult(0, Fate.TIMED_OUT, "timed out")


def failed(message, at):
    return RankResult(0, Fate.FAILED, message, f"E {message}", at=at)


@pytest.mark.parametrize(
    ("events", "result", "start"),
    [
        ([makes(SUM), makes(MAX)], failed("wrong values", 2.0), "the ranks differ"),
        ([makes(SUM), makes(MAX)], failed("before its teardown", 0.5), "rank 1: before"),
        ([makes(SUM), makes(MAX, handling="KeyError: k")], failed("KeyError: k", 2.0), "rank 1: KeyError"),
        ([makes(SUM), [*waits_in(MAX), ERROR]], failed("Error: no way", 3.0), "the ranks differ"),
        ([makes(SUM), [*waits_in(MAX), ERROR]], failed("another", 3.0), "rank 1: another"),
        ([[], [*waits_in(SUM), ERROR]], failed("Error: no way", 3.0), "rank 0 finished and left"),
        ([[], [SUM, ERROR]], failed("Error: no way", 3.0), "rank 0 finished and left"),
        ([[], [*waits_in(SUM), ERROR]], TIMED_OUT, "rank 1: timed out"),
    ],
)
def test_what_leads_a_failure(events, result, start):
    assert verdict_of(events, FINISHED, PASSED, result).message.startswith(start)


@pytest.mark.parametrize(("raised_at", "start"), [(1.1, "rank 0: Error: no way"), (9.0, "deadlock")])
def test_calls_that_are_refused_at_once_are_no_deadlock(raised_at, start):
    events = both(lambda peer: [recv(peer, group=HCCL), ERROR._replace(at=raised_at)])
    gone_wrong = replace(FINISHED, has_failed=True)
    assert verdict_of(events, gone_wrong, *[failed("Error: no way", 9.5)] * 2).message.startswith(start)


def test_a_suspicion_is_the_verdict_at_the_limit_and_names_the_awaited_call():
    events = [
        [*issues(recv(2), line=1), *waits_in(recv(1)), WITH_A_THREAD],
        waits_in(BARRIER, group=GLOO_2),
        waits_in(BARRIER, group=GLOO_2),
    ]
    verdict = verdict_of(events, RUNNING, *[TIMED_OUT] * 3)
    assert verdict.message == (
        "deadlock: rank 0 waits in recv (a.py:7) for rank 1; "
        "ranks 1 and 2 wait in barrier on group 1 (a.py:3) for rank 0"
    )


def test_a_timeout_leads_with_the_rank_that_is_waited_for():
    verdict = verdict_of([[], waits_in(recv(2)), []], RUNNING, *[TIMED_OUT] * 3)
    assert verdict.message == "rank 2: timed out; rank 1 waits for it in recv (a.py:7)"
    assert (verdict.outcome, verdict.kind, verdict.rank) == (Outcome.ERROR, FailureKind.TIMED_OUT, 2)


def test_the_odd_one_out_and_the_last_calls():
    events = [makes(BARRIER) + makes(MAX if rank == 2 else SUM) + makes(BARRIER) for rank in range(12)]
    verdict = verdict_of(events, FINISHED, *[PASSED] * 12)
    others = "ranks 0, 1, 3, 4, 5, 6, 7 and 4 more"
    assert (
        verdict.message
        == f"rank 2 differs in the reduce op of all_reduce (a.py:7): rank 2 has max; {others} have sum"
    )
    assert (verdict.outcome, verdict.kind, verdict.rank) == (Outcome.FAILED, MISMATCH, 2)
    assert verdict.calls.splitlines() == [
        "The last calls:",
        f"  {others} | rank 2",
        "  barrier  a.py:3                      | barrier  a.py:3",
        "> all_reduce float32[4] sum  a.py:7    | all_reduce float32[4] max  a.py:7",
    ]


@pytest.mark.parametrize(
    ("root", "other", "headline"),
    [
        (((4,), (4, 5)), ((5,), ()), None),
        (((4,), (4, 4)), ((5,), ()), "rank 1 sends 5 elements to rank 0, which expects 4"),
    ],
)
def test_an_uneven_gather(root, other, headline):
    events = [makes(SUM, kind="gather", peer=0, gives=gives, takes=takes) for gives, takes in (root, other)]
    finding = findings.of_a_pass(view(events, [FINISHED] * 2), NOW)
    assert (finding and wording.headline(finding).partition(": ")[2]) == headline


def test_open_calls_are_bounded_only_while_a_rank_is_not_recorded(monkeypatch):
    monkeypatch.setattr(matching, "MOST_OPEN_CALLS", 10)
    unrecorded, late = view([issues(SUM) * 100, []]).world, view([[], issues(SUM) * 100]).world
    assert (len(list(unrecorded.open_calls())), "not recorded" in unrecorded.gap) == (11, True)
    assert (len(list(late.open_calls())), late.gap) == (100, "")
