"""Whether a finding, or what the ranks themselves reported, leads a test's verdict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ci_lib.collectives.rules import findings, wording
from ci_lib.collectives.rules.findings import Finding
from ci_lib.collectives.rules.matching import has_raised
from ci_lib.collectives.rules.stalls import View
from ci_lib.judging import stacks
from ci_lib.judging.joint_verdict import follows_from_another, lost_its_peer
from ci_lib.model.nodes import pid_text
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import FailureKind, Fate, Outcome, RankResult, Verdict

_OWN_FAULTS = (Fate.FAILED, Fate.ERROR, Fate.DIED)


@dataclass(frozen=True)
class Evidence:
    views: Sequence[View]
    results: Mapping[int, RankResult]  # by pid
    now: float
    stopped_for: Finding | None = None
    left_to_a_parent: Finding | None = None  # it was certain, but the test might have caught its own timeout


def revised(verdict: Verdict, evidence: Evidence) -> Verdict:
    """`verdict` is what the results alone give."""
    results = verdict.ranks if len(verdict.ranks) > 1 else tuple(evidence.results.values())
    if evidence.stopped_for and (verdict.kind is FailureKind.INTERRUPTED or not verdict.outcome.is_bad):
        return _verdict(verdict, evidence.stopped_for, results, evidence)
    if verdict.outcome.is_bad and evidence.left_to_a_parent:
        found = [evidence.left_to_a_parent]
    elif verdict.outcome.is_bad:
        candidates = (finding for view in evidence.views for finding in findings.of_a_failure(view))
        found = [finding for finding in candidates if _explains(finding, verdict, results)]
    else:
        found = [finding for view in evidence.views if (finding := findings.of_a_pass(view, evidence.now))]
    for finding in found:
        if finding.kind is FailureKind.TIMED_OUT:
            return _led_by_awaited(verdict, evidence.results.get(_pid(finding)), finding)
        if finding.kind is not FailureKind.MISMATCH or not _follows_from_a_failure(finding, results):
            return _verdict(verdict, finding, results, evidence)
    if verdict.kind is FailureKind.TIMED_OUT and any(
        result.child and result.is_waiting and result.fate not in _OWN_FAULTS for result in results
    ):
        # They wait where nothing is recorded, as in `init_process_group`.
        late = (result for result in results if result.child.startswith("rank") and not result.is_waiting)
        return _led_by_awaited(verdict, next(late, None), None)
    return verdict


def _explains(finding: Finding, verdict: Verdict, results: Sequence[RankResult]) -> bool:
    def has_its_error(result: RankResult) -> bool:
        text = result.raised if result.detail else result.output
        return any(error in text for error in finding.errors)

    faults = [result for result in results if result.fate in _OWN_FAULTS]
    if finding.kind is FailureKind.TIMED_OUT:
        return verdict.kind is FailureKind.TIMED_OUT
    if finding.kind is FailureKind.MISMATCH:  # an error that the test has caught explains no later failure
        has_unknown_fault = any(process.is_noticed for process in finding.view.processes.values())
        return not finding.has_error or has_unknown_fault or any(map(has_its_error, results)) or not faults
    if not faults and has_raised(finding.calls.values()) and not any(map(has_its_error, results)):
        return False  # the test has caught that error, and gone on
    return all(has_its_error(result) or lost_its_peer(result) for result in faults)


def _follows_from_a_failure(finding: Finding, results: Sequence[RankResult]) -> bool:
    """A rank that has failed or skipped goes on to its teardown, whose collectives meet the test's."""
    if any(result.fate in (*_OWN_FAULTS, Fate.SKIPPED) and 0 < result.at < finding.at for result in results):
        return True
    handled = [issued.call.handling for issued in finding.calls.values() if issued.call.handling]
    return any(error.partition(":")[0] in result.raised for error in handled for result in results)


def _pid(finding: Finding) -> int:
    process = finding.view.processes.get([*finding.culprits, *finding.calls][0])
    return process.pid if process else 0


def _verdict(
    verdict: Verdict, finding: Finding, results: Sequence[RankResult], evidence: Evidence
) -> Verdict:
    own = evidence.results.get(_pid(finding))
    results = sorted(results, key=lambda result: not (own and result.who == own.who))
    # A rank's xfail covers what that rank takes part in, and all that the test's own children do.
    involved = [
        result
        for pid, result in evidence.results.items()
        if result.rank is not None and finding.involves(pid)
    ]
    expected = [result for result in involved or results if result.xfail is not None]
    if expected and all(result.xfail is not None or follows_from_another(result) for result in results):
        return (
            verdict
            if verdict.outcome is Outcome.XFAILED
            else verdicts.expected_failure(verdict.test, expected)
        )
    did = f"skipped ({own.message})" if own and own.fate is Fate.SKIPPED else "finished"
    message, calls = wording.headline(finding, did), wording.table(finding)
    return verdicts.failure(verdict.test, Outcome.FAILED, results, finding.kind, message, calls)


def _led_by_awaited(verdict: Verdict, awaited: RankResult | None, finding: Finding | None) -> Verdict:
    calls = wording.table(finding) if finding else ""
    if awaited is None or awaited.fate not in (Fate.TIMED_OUT, Fate.STOPPED):
        return replace(verdict, calls=calls)
    others = [result for result in verdict.ranks if result.who != awaited.who]
    if awaited.child:  # it was only stopped, with the test that had run out of time
        name = f"rank {finding.culprits[0]} ({pid_text(_pid(finding))})" if finding else awaited.child
        message = f"timed out{stacks.place(awaited.detail)}"
        awaited = replace(awaited, fate=Fate.TIMED_OUT, message=message, child=name)
    message = f"{awaited.who}: {awaited.message}" + (f"; {wording.headline(finding)}" if finding else "")
    return verdicts.failure(verdict.test, verdict.outcome, [awaited, *others], None, message, calls)
