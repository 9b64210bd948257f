"""The only place where verdicts are made, so that a verdict's message and its fields always agree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ci_lib.model.results.records import FailureKind, Fate, Outcome, Phase, RankResult, Verdict

_KINDS = {
    Fate.DIED: FailureKind.DIED,
    Fate.TIMED_OUT: FailureKind.TIMED_OUT,
    Fate.STOPPED: FailureKind.INTERRUPTED,
}


def passed(test: str, seconds: float = 0.0) -> Verdict:
    return Verdict(test, Outcome.PASSED, seconds=seconds)


def skipped(test: str, reason: str) -> Verdict:
    return Verdict(test, Outcome.SKIPPED, reason)


def expected_failure(test: str, ranks: Sequence[RankResult]) -> Verdict:
    message = f"expected failure: {ranks[0].xfail}".rstrip(": ")
    return Verdict(test, Outcome.XFAILED, message, ranks=tuple(ranks))


def without_result(test: str, why: str, infrastructure: bool = False) -> Verdict:
    """A test that should have run, and gave no result."""
    return Verdict(test, Outcome.ERROR, why, infrastructure=infrastructure, kind=FailureKind.NO_RESULT)


def failure(
    test: str,
    outcome: Outcome,
    ranks: Sequence[RankResult],
    kind: FailureKind | None = None,
    message: str = "",
    calls: str = "",
) -> Verdict:
    """`ranks` leads with the cause, which gives the kind and the message unless they are named."""
    first = ranks[0]
    is_only_process = first.rank is None and not first.child
    return Verdict(
        test,
        outcome,
        message or (first.message if is_only_process else f"{first.who}: {first.message}"),
        ranks=tuple(ranks),
        kind=kind or _KINDS.get(first.fate, FailureKind.RAISED),
        phase=first.phase,
        rank=first.rank,
        signal=first.signal,
        calls=calls,
    )


def in_phase(phase: Phase, verdict: Verdict, test: str | None = None) -> Verdict:
    """A failure that happened outside the test itself, perhaps given to another test."""
    return replace(verdict, test=test or verdict.test, phase=phase, message=phase.prefix + verdict.message)


def brief(verdict: Verdict) -> Verdict:
    """Without the texts that take up memory."""
    return replace(verdict, ranks=(), hints=(), warnings=(), calls="")
