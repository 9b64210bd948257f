"""From a finished step and the ledger to a test's verdict."""

from __future__ import annotations

import json
import signal
from collections.abc import Sequence
from dataclasses import replace

from ci_lib.children.reader import Ledger
from ci_lib.children.rules.deaths import Child, underlying_failure
from ci_lib.devices.family import Explanation
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.linux import limits
from ci_lib.model.batches import Case
from ci_lib.model.hardware import emulation
from ci_lib.model.results import memory, verdicts
from ci_lib.model.results.records import FailureKind, Fate, Outcome, Phase, RankResult, Verdict
from ci_lib.races.rules import verdict as races
from ci_lib.supervisor.gangs.gang import Gang
from ci_lib.supervisor.gangs.supervision import Supervision
from ci_lib.supervisor.job import Job

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_MOST_EXCUSED_SHOWN = 16
_UNNOTICED = "The test did not check how this process ended."
_SHM_SIGNS = (
    "Error while creating shared memory segment",
    "unable to allocate shared memory",
    "</torch_",
    "Bus error",
    "SIGBUS",
)


def judge(case: Case, step: Supervision, ledger: Ledger | None, gang: Gang) -> Verdict:
    """With no ledger, the test is known to have had no children."""
    verdict = _with_children(case, step, ledger, gang) if ledger else joint_verdict(case.id, step.results())
    peaks = () if verdict.outcome is Outcome.SKIPPED else (*step.memory, *verdict.memory)
    verdict = replace(
        verdict,
        properties=verdicts.joint_properties(step.properties),
        suite_properties=step.suite_properties,
        warnings=step.warnings,
        memory=memory.by_rank(peaks),
    )
    return step.gaps.revised(gang.with_place(verdict))


def _with_children(case: Case, step: Supervision, ledger: Ledger, gang: Gang) -> Verdict:
    watch = step.children
    assert watch
    ledger.update()
    ledger.children.forget_attempt(case.id, step.discarded_at)
    blamed = watch.blamed(step.results())
    deaths = watch.results_of(blamed, step.results())
    verdict, excused = joint_verdict(case.id, [*step.results(), *deaths], step.left), []
    if verdict.outcome.is_bad:  # only now are the logs worth reading
        verdict = joint_verdict(case.id, [*step.with_output(), *deaths], step.left)
        excused = watch.excused(blamed)
        verdict = replace(verdict, ranks=(*verdict.ranks, *map(ledger.result, excused[:_MOST_EXCUSED_SHOWN])))
    reported = step.with_collectives(verdict)
    verdict = watch.with_hidden_causes(reported, step.by_pid())
    has_cause = verdict.message != reported.message
    if ledger.has_lost_evidence() and not verdict.outcome.is_bad:
        verdict = verdicts.without_result(case.id, lost_evidence(gang.job), infrastructure=True)
    if verdict.outcome.is_bad:
        # A test that has failed by itself may well have checked, as torch's harnesses do for it.
        has_raised = any(result.fate is Fate.FAILED for result in step.results())
        is_unseen = not (verdict.calls or has_raised) and not any(
            ledger.children.is_noticed(child) or child.is_pooled for child in blamed
        )
        verdict = explained(verdict, gang, blames_child=bool(deaths) and is_unseen and not has_cause)
        is_own = verdict.kind is FailureKind.RAISED and not verdict.ranks[0].child
        if (verdict.kind is FailureKind.TIMED_OUT or is_own) and not has_cause:
            cause = underlying_failure(verdict.ranks[0], excused)
            verdict = verdicts.due_to(cause, verdict) if cause else verdict
    elif verdict.outcome is Outcome.XFAILED:
        verdict = replace(verdict, ranks=())
    if ledger.children.races and not case.ignore_races:  # its process may have begun to check on import
        verdict = races.revised(verdict, ledger.children, dict(zip(step.by_pid(), step.with_output())))
    if mask := ledger.children.take_mask():
        verdict = verdicts.beyond_lease(verdict, mask.setting, mask.needed, len(gang.lease.devices))
    verdict = replace(verdict, memory=ledger.children.memory)
    ledger.children.forget(case.id)
    return verdict


def lost_evidence(job: Job) -> str:
    why = (
        limits.full_folder([str(job.scratch.parent)])
        or "The disk may have been full, or too many files open."
    )
    return f"ci-lib could not record what the test's processes did, so it may have missed a failure. {why}"


def judge_late(verdict: Verdict, children: Sequence[Child], ledger: Ledger, gang: Gang) -> Verdict:
    """Return the verdict on a test that had passed before its children died."""
    deaths = [ledger.result(child) for child in children]
    late = joint_verdict(verdict.test, [RankResult(None, Fate.PASSED), *deaths])
    if not late.outcome.is_bad:
        return verdict
    late = replace(
        late,
        seconds=verdict.seconds,
        properties=verdict.properties,
        suite_properties=verdict.suite_properties,
        warnings=verdict.warnings,
        chips=verdict.chips,
        memory=verdict.memory,
    )
    return explained(verdicts.in_phase(Phase.AFTER_TEST, late), gang, blames_child=True)


def _explanation(first: RankResult, gang: Gang) -> tuple[Explanation | None, bool]:
    """Return what the device's error means, and whether it is the failure's cause."""
    family = gang.job.family
    if explanation := family.explain(first.raised):
        return explanation, True
    # What a rank merely printed may be an error that it survived, unless it went without a word.
    return family.explain(first.output), not first.detail or first.fate is Fate.DIED


def explained(verdict: Verdict, gang: Gang, blames_child: bool = False) -> Verdict:
    """Add hints to the verdict.

    They come from the first process to fail, since the others' errors follow from that.
    """
    if not verdict.ranks:
        return verdict
    first, job = verdict.ranks[0], gang.job
    explanation, is_cause = _explanation(first, gang)
    device_log = gang.device_logs.keep() if verdict.outcome.is_bad else ""
    known = explanation or job.family.explain(device_log)
    hints = list(filter(None, (known.line if known else "", device_log)))
    said = f"{first.raised}\n{first.output}"
    if any(sign in said for sign in _SHM_SIGNS) or any(
        result.signal == signal.SIGBUS for result in verdict.ranks
    ):
        hints.append(
            f"Shared memory may have run out: /dev/shm holds {limits.shared_memory_size()}. "
            "In a container, raise the suite's `shm_size`."
        )
    if emulation.lacks_cann(said, job.machine.versions):
        hints.append(emulation.WITHOUT_CANN)
    shortage = limits.full_folder([job.spec.results, str(job.scratch.parent)])
    shortage = shortage or limits.low_limit(
        "\n".join(result.raised + result.output for result in verdict.ranks)
    )
    hints += filter(None, [shortage])
    if blames_child and first.child and first.fate in (Fate.FAILED, Fate.DIED):
        hints.append(_UNNOTICED)
        if (
            first.fate is Fate.DIED and first.signal not in _CRASHES
        ):  # an exception or a crash is a bug to fix
            override = json.dumps({verdict.test: {"expect_deaths": True}}, ensure_ascii=False)
            hints.append(f"If the process is meant to end like this, add to the suite: overrides: {override}")
    is_devices_fault = bool(explanation and explanation.infrastructure and is_cause)
    infrastructure = is_devices_fault and not verdict.is_fault_of_calls
    return replace(verdict, hints=tuple(hints), infrastructure=infrastructure or bool(shortage))
