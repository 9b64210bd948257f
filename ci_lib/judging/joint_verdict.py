"""The one rule that turns the results of a test's processes into its verdict."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from ci_lib.devices.families import FAMILIES
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import FailureKind, Fate, Outcome, RankResult, Verdict

STOPPED = "stopped by ci-lib"
_INTERRUPTED = "interrupted before it finished"
_BAD = (Fate.FAILED, Fate.ERROR, Fate.DIED, Fate.TIMED_OUT)
_SOCKET_CLOSED = (
    "Connection (closed|reset) by (peer|remote)",
    "Connection was likely closed",
    "Broken ?[pP]ipe",
    "[Ff]ailed to recv, got 0 bytes",
    "DistNetworkError",
    "Socket Timeout",  # torch 2.1 says this to a rank that waits in a store, once any signal wakes it
)
_PEER_GONE = re.compile(
    "|".join((*_SOCKET_CLOSED, *(sign for family in FAMILIES for sign in family.peer_gone)))
)


def lost_its_peer(result: RankResult) -> bool:
    """Say whether this failure is what a process sees when another has gone."""
    last_output = "" if result.detail and result.fate is not Fate.DIED else result.output[-1000:]
    return result.fate in _BAD and bool(_PEER_GONE.search(f"{result.raised}\n{last_output}"))


def follows_from_another(result: RankResult) -> bool:
    """Say whether another rank's expected failure can excuse this result. A rank that was stopped has not passed."""
    if result.fate in (Fate.STOPPED, Fate.TIMED_OUT) and result.is_waiting:
        return True
    if _is_own_socket(result):
        return False
    return result.fate in (Fate.PASSED, Fate.SKIPPED, Fate.LOST_PEER) or lost_its_peer(result)


def _is_own_socket(result: RankResult) -> bool:
    """Python's own errors are about a socket of the test's, and torch's are about its peers."""
    return result.message.startswith(("ConnectionResetError", "BrokenPipeError"))


def joint_verdict(test: str, results: Sequence[RankResult], left: Collection[int] = ()) -> Verdict:
    """`left` are the ranks that closed their connections while others were still at work."""
    bad = [result for result in results if result.fate in _BAD]
    if not bad:
        return _without_failure(test, results)

    causes = [result for result in bad if not lost_its_peer(result)]
    stranded = all(result.fate is Fate.TIMED_OUT and result.is_waiting for result in causes)
    leaver = _first_to_leave(results, left) if stranded and not any(map(_is_own_socket, bad)) else None
    if leaver is not None:
        waiting = ", ".join(result.who for result in bad)
        did = f"skipped ({leaver.message})" if leaver.fate is Fate.SKIPPED else "finished"
        message = f"{leaver.who} {did} and left {waiting} waiting in a collective"
        return verdicts.failure(
            test, Outcome.FAILED, _led_by(leaver, results, causes), FailureKind.LEFT_PEERS, message
        )

    # A rank stuck in a collective is waiting for the one that is stuck somewhere else.
    first = min(causes or bad, key=lambda result: (result.at, result.is_waiting))
    kind = None if causes else FailureKind.LOST_PEER
    causes = causes or [first]
    uncovered = [result for result in causes if result.xfail is None]
    if len(uncovered) < len(causes):
        uncovered = [
            result for result in results if result.xfail is None and not follows_from_another(result)
        ]
        if not uncovered:
            first = min(
                (result for result in causes if result.xfail is not None), key=lambda result: result.at
            )
            return verdicts.expected_failure(test, _led_by(first, results, causes))
        first = min(uncovered, key=lambda result: (result.fate is Fate.STOPPED, result.at))
        uncovered = [result for result in uncovered if result in bad] or uncovered
    outcome = Outcome.FAILED if all(result.fate is Fate.FAILED for result in uncovered) else Outcome.ERROR
    return verdicts.failure(test, outcome, _led_by(first, results, causes), kind)


def _without_failure(test: str, results: Sequence[RankResult]) -> Verdict:
    if not results:
        return verdicts.without_result(test, _INTERRUPTED)
    if any(result.fate not in (Fate.PASSED, Fate.SKIPPED) for result in results):
        stopped_first = sorted(results, key=lambda result: result.fate is not Fate.STOPPED)
        return verdicts.failure(test, Outcome.ERROR, stopped_first, FailureKind.INTERRUPTED, _INTERRUPTED)
    skipped = [result for result in results if result.fate is Fate.SKIPPED]
    if skipped:
        # A harness that learns of a skip from an exit code knows less than the child did.
        first = next((result for result in skipped if result.child), skipped[0])
        everywhere = len(skipped) == len(results)
        return verdicts.skipped(test, first.message if everywhere else f"{first.who}: {first.message}")
    for result in results:
        if result.strict:
            message = f"passed, against its strict xfail: {result.xfail}"
            return verdicts.failure(test, Outcome.FAILED, [result], FailureKind.STRICT_XFAIL, message)
    return verdicts.passed(test)


def _first_to_leave(results: Sequence[RankResult], left: Collection[int]) -> RankResult | None:
    """A rank that has skipped will never join the others, whether or not it has closed its connections yet."""
    gone = [
        result
        for result in results
        if result.fate is Fate.SKIPPED
        or (result.fate is Fate.PASSED and (result.rank in left or result.child))
    ]
    return min(gone, key=lambda result: (result.fate is Fate.PASSED, result.at), default=None)


def _led_by(
    first: RankResult, results: Sequence[RankResult], causes: Sequence[RankResult]
) -> tuple[RankResult, ...]:
    others = [
        replace(result, fate=Fate.LOST_PEER) if result.fate in _BAD and result not in causes else result
        for result in results
        if result is not first
    ]
    return (first, *others)
