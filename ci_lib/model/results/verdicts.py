"""The only place where verdicts are made, so that a verdict's message and its fields always agree."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ci_lib.model.results.records import FailureKind, Fate, Outcome, Phase, RankResult, Verdict
from ci_lib.model.text import counted, headline

NOT_EMULATED = "not emulated: "
_MOST_NAMED = 20
_KINDS = {
    Fate.DIED: FailureKind.DIED,
    Fate.TIMED_OUT: FailureKind.TIMED_OUT,
    Fate.STOPPED: FailureKind.INTERRUPTED,
}


def passed(test: str, seconds: float = 0.0) -> Verdict:
    return Verdict(test, Outcome.PASSED, seconds=seconds)


def skipped(test: str, reason: str) -> Verdict:
    return Verdict(test, Outcome.SKIPPED, reason)


def not_emulated(verdict: Verdict, gaps: tuple[str, ...]) -> Verdict:
    """Skip a test, whatever it has given. A failure's `ranks` stay, since they show where the gap is."""
    return replace(
        skipped(verdict.test, headline(NOT_EMULATED + ", ".join(gaps))),
        seconds=verdict.seconds,
        ranks=verdict.ranks,
        suite_properties=verdict.suite_properties,
        chips=verdict.chips,
        gaps=gaps,
    )


def unchanged(earlier: Verdict, run: str, seconds: float) -> Verdict:
    """Skip a test, since nothing that it depends on has changed."""
    if earlier.outcome is Outcome.SKIPPED:
        return replace(skipped(earlier.test, f"{earlier.message} (as in run {run})"), saved=seconds)
    what = "passed" if earlier.outcome is Outcome.PASSED else "failed as expected"
    message = f"not run: unchanged since it {what} in run {run}"
    return replace(skipped(earlier.test, message), passed_in=run, saved=seconds)


def expected_failure(test: str, ranks: Sequence[RankResult]) -> Verdict:
    reason = str(ranks[0].xfail).removeprefix("reason: ")  # as pytest 7 puts it
    message = f"expected failure: {reason}".rstrip(": ")
    return Verdict(test, Outcome.XFAILED, message, ranks=tuple(ranks))


def excused(verdict: Verdict, reason: str) -> Verdict:
    """Excuse a failure that an override expects. As under pytest, that covers no crash and no timeout."""
    if not verdict.outcome.is_bad or verdict.infrastructure or not verdict.ranks:
        return verdict
    if verdict.outcome is Outcome.ERROR and verdict.kind is not FailureKind.RAISED:
        return verdict
    expected = expected_failure(verdict.test, [replace(verdict.ranks[0], xfail=reason)])
    return replace(
        verdict,
        outcome=expected.outcome,
        message=expected.message,
        ranks=(),
        hints=(),
        kind=None,
        earlier_tests=(),
    )


def quarantined(verdict: Verdict, why: str) -> Verdict:
    """Excuse a failure in quarantine.

    Unlike `xfail`, that covers a crash and a timeout too, and keeps the evidence.
    """
    if not verdict.is_own_failure:
        return replace(verdict, quarantine=why)
    message, kind = f"quarantined {why}: {verdict.message}", verdict.kind or FailureKind.RAISED
    return replace(verdict, outcome=Outcome.XFAILED, message=message, kind=kind, quarantine=why)


def repeated(verdict: Verdict, runs: int, failures: int) -> Verdict:
    if not runs:
        return verdict
    counts = {"runs": str(runs), "failures": str(failures)}
    verdict = replace(verdict, attempt=1, reason="", properties={**verdict.properties, **counts})
    if failures:
        return replace(verdict, hints=(*verdict.hints, f"It failed in {failures} of {counted(runs, 'run')}."))
    return replace(verdict, message=verdict.message or f"in {counted(runs, 'run')}")


def without_result(test: str, why: str, infrastructure: bool = False) -> Verdict:
    """Fail a test that should have run, and gave no result."""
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
    """Mark a failure as one from outside the test itself, and perhaps give it to another test."""
    if verdict.gaps:
        return replace(verdict, test=test or verdict.test)
    return replace(verdict, test=test or verdict.test, phase=phase, message=phase.prefix + verdict.message)


def of_reference(failure: Verdict, verdict: Verdict, name: str) -> Verdict:
    """Fail a test that has passed, since the run that it was to be compared with has failed."""
    message = f"cannot compare with {name}, which has failed: {failure.message}"
    return replace(failure, test=verdict.test, message=message, seconds=verdict.seconds, attempt=1, reason="")


def due_to(child: RankResult, verdict: Verdict) -> Verdict:
    """Put a child's failure first. The test's own words follow, unless they only repeat the child's."""
    own = verdict.ranks[0]
    is_echo = child.message in own.raised or "ProcessExitedException" in own.message
    message = f"{child.who}: {child.message}" + ("" if is_echo else f"; then {verdict.message}")
    return replace(verdict, message=headline(message, 600), signal=child.signal)


def led_by(cause: RankResult, verdict: Verdict) -> Verdict:
    """Put `cause` ahead of the failure that follows from it. The message stays if it is that very exception's."""
    message = f"{cause.who}: {cause.message}"
    if verdict.message in (message, cause.message):
        return verdict
    same = [result for result in verdict.ranks if (result.who, result.message) == (cause.who, cause.message)]
    others = (result for result in verdict.ranks if result not in same)
    return replace(
        verdict,
        message=headline(f"{message}; then {verdict.message}", 900),
        ranks=(*(same or [cause]), *others),
        rank=cause.rank,
    )


def joint_properties(by_rank: Mapping[int, Mapping[str, str]]) -> dict[str, str]:
    """A name has the value of the lowest rank. Where the ranks differ, the others' values follow."""
    properties: dict[str, str] = {}
    for rank, recorded in sorted(by_rank.items()):
        for name, value in recorded.items():
            differs = any(other.get(name, value) != value for other in by_rank.values())
            properties[f"{name} (rank {rank})" if differs and name in properties else name] = value
    return properties


def on_reused_ranks(verdict: Verdict, earlier: Sequence[str]) -> Verdict:
    """Name the `earlier` tests, since what they left in the processes may be the cause.

    Very many are recorded as their files.
    """
    if not earlier:
        return verdict
    unnamed = max(0, len(earlier) - _MOST_NAMED)
    names = (f"{counted(unnamed, 'test')}, then " if unnamed else "") + ", ".join(earlier[unnamed:])
    files = dict.fromkeys(test.partition("::")[0] for test in earlier)
    hints = (*verdict.hints, f"Before this test, the same ranks ran {names}.")
    return replace(verdict, hints=hints, earlier_tests=tuple(files if unnamed else earlier))


def beside(verdict: Verdict, files: Sequence[str]) -> Verdict:
    more = f" and {len(files) - 3} more" if len(files) > 3 else ""
    hint = (
        f"It ran beside tests of {', '.join(files[:3])}{more}, in the same folder. "
        "If they may share a file or a port, try --jobs 1."
    )
    return replace(verdict, hints=(*verdict.hints, hint))


def after(earlier: Verdict | None, later: Verdict) -> Verdict:
    """Return what counts when a test has run again. Only a pass replaces a failure."""
    if (
        earlier is None
        or not earlier.outcome.is_bad
        or later.outcome not in (Outcome.SKIPPED, Outcome.XFAILED)
    ):
        return later
    if earlier.kind in (FailureKind.NO_RESULT, FailureKind.INTERRUPTED):  # it never got to fail
        return later
    hint = f"It ran again and gave a skip ({later.message}). Only a pass replaces a failure."
    return replace(
        earlier,
        attempt=later.attempt,
        reason=later.reason,
        hints=tuple(dict.fromkeys((*earlier.hints, hint))),
    )


def brief(verdict: Verdict) -> Verdict:
    """Drop the texts that take up memory."""
    return replace(verdict, ranks=(), hints=(), warnings=(), calls="", earlier_tests=(), memory=())


def beyond_lease(verdict: Verdict, setting: str, needed: int, leased: int) -> Verdict:
    """Whatever else became of the test, it did not run on the devices that it had asked for."""
    if verdict.outcome is Outcome.SKIPPED:
        return verdict
    message = f"the test sets {setting}, and has only {counted(leased, 'device')}"
    hint = (
        f"To give it more, mark it with `@pytest.mark.requires(devices={needed})`, set `devices: {needed}` in "
        "an override, or raise --ranks."
    )
    first = RankResult(None, Fate.FAILED, message)
    return replace(
        verdict,
        outcome=Outcome.FAILED,
        message=message,
        ranks=(first, *verdict.ranks),
        hints=(hint,),
        infrastructure=False,
        kind=FailureKind.RAISED,
        rank=None,
    )
