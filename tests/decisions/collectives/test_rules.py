"""When a finding stops a test or fails it, and how it is told."""

import ast
from dataclasses import replace

import pytest

from ci_lib.decisions.collectives import catching, findings, matching, wording
from ci_lib.decisions.collectives.catching import Catching
from ci_lib.decisions.collectives.findings import Process, View
from ci_lib.decisions.collectives.matching import World
from ci_lib.decisions.collectives.verdict import Evidence, revised
from ci_lib.decisions.joint_verdict import joint_verdict
from ci_lib.model.ipc.call_log import NOBODY, Call, Gap, Group, Raised, Wait
from ci_lib.model.results.records import FailureKind, Fate, Outcome, RankResult

SUM = Call(
    1.0, 0, "all_reduce", "float32", (4,), (4,), "sum", NOBODY, 0, False, True, True, 1800.0, "/p/a.py", 7, ""
)
MAX, UNWAITED = SUM._replace(op="max"), SUM._replace(is_sync=False)
BARRIER = SUM._replace(kind="barrier", dtype="", gives=(), takes=(), op="", line=3)
RECEIVES = [[SUM._replace(kind="recv", op="", peer=1 - rank)] for rank in (0, 1)]
OUTSIDE, INSIDE, FINISHED = Process(0), Process(0, is_inside=True), Process(0, has_finished=True)
MISMATCH, DEADLOCK, LEFT = FailureKind.MISMATCH, FailureKind.DEADLOCK, FailureKind.LEFT_PEERS


def view(events, processes):
    world = World(len(events))
    for rank, some in enumerate(events):
        for event in (*(Group(n, str(n), "backend", tuple(world.ranks)) for n in (0, 1)), *some):
            world.record(rank, event)
    return View(world, {rank: replace(process, pid=100 + rank) for rank, process in enumerate(processes)})


def with_each(events, **changes):
    return [[event._replace(**changes) for event in some] for some in events]


def both(process=INSIDE, **changes):
    return [replace(process, **changes)] * 2


OPPOSITE = [[SUM, SUM._replace(group=1)], [SUM._replace(group=1), SUM]]
RUNNING = {
    "a silent mismatch": ([[SUM], [MAX]], both(OUTSIDE), MISMATCH),
    "one that hangs": ([[SUM], [BARRIER]], both(), MISMATCH),
    "one that is too fresh": (with_each([[SUM], [MAX]], at=9.0), both(), None),
    "one whose error the test may yet wait for": (
        with_each([[SUM], [MAX]], is_sync=False),
        both(OUTSIDE),
        None,
    ),
    "one that has raised": ([[SUM, Raised(2.0, "no", True)], [MAX]], [OUTSIDE, INSIDE], None),
    "one after an error on another group": (
        [[SUM._replace(group=1), Raised(1.0, "no", True), SUM], [MAX]],
        both(),
        MISMATCH,
    ),
    "one after a gap": ([[Gap(0.0, "lost"), SUM], [MAX]], both(), None),
    "a late rank": ([[SUM], []], [INSIDE, OUTSIDE], None),
    "a finished rank": ([[SUM], []], [INSIDE, FINISHED], LEFT),
    "a rank that failed": ([[SUM], []], [INSIDE, replace(FINISHED, has_failed=True)], None),
    "a rank that is not recorded": ([[SUM], []], [INSIDE], None),
    "a cycle": (RECEIVES, both(), DEADLOCK),
    "tags that differ": ([[SUM._replace(kind="send", peer=1, tag=1)], RECEIVES[1]], both(), DEADLOCK),
    "a cycle that is too fresh": (with_each(RECEIVES, at=9.0), both(), None),
    "a cycle of calls that nobody waits for": (with_each(RECEIVES, is_sync=False), both(OUTSIDE), None),
    "a cycle in native waits": (
        with_each(RECEIVES, is_sync=False),
        both(OUTSIDE, is_idle_in_torch=True),
        DEADLOCK,
    ),
    "a cycle that a thread may break": (RECEIVES, both(has_other_threads=True), None),
    "a cycle under `raises`": (RECEIVES, both(catching=Catching.YES), None),
    "a short timeout": (with_each(RECEIVES, timeout=10.0), both(), None),
    "a short timeout of the wait": ([[*some, Wait(1.0, False, 10.0)] for some in RECEIVES], both(), None),
    "a long timeout": (with_each(RECEIVES, timeout=60.0), both(), DEADLOCK),
    "a long timeout under `try`": (with_each(RECEIVES, timeout=60.0), both(catching=Catching.PERHAPS), None),
    "a timeout beyond the deadline": (RECEIVES, both(catching=Catching.PERHAPS), DEADLOCK),
    "devices that wait for each other": (with_each(OPPOSITE, is_on_device=True), both(OUTSIDE), DEADLOCK),
    "devices that need not": (with_each(OPPOSITE, is_on_device=True, is_sync=False), both(OUTSIDE), None),
}


@pytest.mark.parametrize(("events", "processes", "kind"), RUNNING.values(), ids=RUNNING)
def test_what_stops_a_test(events, processes, kind):
    finding = findings.while_running(view(events, processes), 10.0, 300.0, lambda call: False)
    assert (finding and finding.kind) == kind


PASSING = {
    "a mismatch": ([[SUM], [MAX]], both(FINISHED), False, MISMATCH),
    "an op that one rank's torch does not show": (
        [[SUM._replace(op="")], [MAX]],
        both(FINISHED),
        False,
        None,
    ),
    "one that raised nothing, under `try`": ([[SUM], [MAX]], both(FINISHED), True, MISMATCH),
    "one in a pool that the test ended": ([[SUM], [MAX]], both(FINISHED, has_failed=True), False, MISMATCH),
    "one that aborted": ([[SUM], [MAX]], both(FINISHED, is_inside=True, has_failed=True), False, None),
    "one whose failure the test expected": ([[SUM], [MAX]], both(FINISHED, is_noticed=True), False, None),
    "one that was caught": ([[SUM, Raised(2.0, "no", True)], [MAX]], both(FINISHED), False, None),
    "no answer": ([[UNWAITED], []], both(FINISHED), False, FailureKind.NEVER_ANSWERED),
    "no answer under `try`": ([[UNWAITED], []], both(FINISHED), True, None),
    "no answer within its timeout": ([[UNWAITED._replace(timeout=2.0)], []], both(FINISHED), False, None),
    "no answer yet": ([[UNWAITED], []], [FINISHED, OUTSIDE], False, None),
    "a receive that is only an offer": (with_each(RECEIVES, is_sync=False), both(FINISHED), False, None),
}


@pytest.mark.parametrize(("events", "processes", "is_caught", "kind"), PASSING.values(), ids=PASSING)
def test_what_fails_a_pass(events, processes, is_caught, kind):
    finding = findings.of_a_pass(view(events, processes), 10.0, lambda call: is_caught)
    assert (finding and finding.kind) == kind


def verdict_of(events, processes, *results):
    by_pid = {100 + rank: replace(result, rank=rank) for rank, result in enumerate(results)}
    evidence = Evidence([view(events, processes)], by_pid, 10.0, lambda call: False)
    return revised(joint_verdict("t", list(by_pid.values())), evidence)


PASSED, TIMED_OUT = RankResult(0, Fate.PASSED), RankResult(0, Fate.TIMED_OUT, "timed out")


def failed(message, at):
    return RankResult(0, Fate.FAILED, message, f"E {message}", at=at)


@pytest.mark.parametrize(
    ("events", "results", "start"),
    [
        ([[SUM], [MAX]], [PASSED, failed("wrong values", 2.0)], "the ranks differ"),
        ([[SUM], [MAX]], [PASSED, failed("before its teardown", 0.5)], "rank 1: before"),
        (
            [[SUM], [MAX._replace(handling="KeyError: k")]],
            [PASSED, failed("KeyError: k", 2.0)],
            "rank 1: KeyError",
        ),
        (
            [[SUM], [MAX, Raised(2.0, "no way", True)]],
            [PASSED, failed("Error: no way", 3.0)],
            "the ranks differ",
        ),
        ([[SUM], [MAX, Raised(2.0, "no way", True)]], [PASSED, failed("another", 3.0)], "rank 1: another"),
        (
            [[], [SUM, Raised(2.0, "no way", True)]],
            [PASSED, failed("Error: no way", 3.0)],
            "rank 0 finished and left",
        ),
    ],
)
def test_what_leads_a_failure(events, results, start):
    assert verdict_of(events, both(FINISHED), *results).message.startswith(start)


def test_a_timeout_leads_with_the_rank_that_is_waited_for():
    events = [[], [SUM._replace(kind="recv", peer=2)], []]
    verdict = verdict_of(events, [OUTSIDE, INSIDE, OUTSIDE], TIMED_OUT, TIMED_OUT, TIMED_OUT)
    assert verdict.message == "rank 2: timed out; rank 1 waits for it in recv (a.py:7)"
    assert (verdict.outcome, verdict.kind, verdict.rank) == (Outcome.ERROR, FailureKind.TIMED_OUT, 2)


def test_the_odd_one_out_and_the_last_calls():
    events = [[BARRIER, MAX if rank == 2 else SUM, BARRIER] for rank in range(12)]
    verdict = verdict_of(events, [FINISHED] * 12, *[PASSED] * 12)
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
    events = [
        [SUM._replace(kind="gather", peer=0, gives=gives, takes=takes)] for gives, takes in (root, other)
    ]
    finding = findings.of_a_pass(view(events, both(FINISHED)), 10.0, lambda call: False)
    assert (finding and wording.headline(finding).partition(": ")[2]) == headline


def test_open_calls_are_bounded(monkeypatch):
    monkeypatch.setattr(matching, "MOST_OPEN_CALLS", 10)
    world = view([[UNWAITED] * 100, []], []).world
    assert (len(list(world.open_calls())), "more than 10 calls" in world.gap) == (11, True)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("call()", Catching.NO),
        ("with pytest.raises(RuntimeError):\n call()", Catching.YES),
        ("with self.assertRaisesRegex(E, 'x'), other():\n call()", Catching.YES),
        ("self.assertRaises(E,\n call())", Catching.YES),
        ("with pytest.raises(E):\n def later(): call()", Catching.NO),
        ("with torch.no_grad():\n call()", Catching.NO),
        ("with context:\n call()", Catching.PERHAPS),
        ("try:\n call()\nexcept RuntimeError: pass", Catching.PERHAPS),
        ("try:\n call()\nexcept subprocess.TimeoutExpired: pass", Catching.YES),
        ("try:\n call()\nexcept KeyError: pass", Catching.NO),
        ("try:\n call()\nexcept Exception: log(); raise", Catching.NO),
        ("try:\n call()\nexcept Exception: sys.exit(1)", Catching.NO),
        ("try:\n call()\nfinally: pass", Catching.NO),
        ("try: pass\nexcept Exception:\n call()", Catching.NO),
    ],
)
def test_whether_a_line_is_ready_for_an_error(source, expected):
    line = source[: source.index("call()")].count("\n") + 1
    assert catching.around(ast.parse(source), line) is expected
