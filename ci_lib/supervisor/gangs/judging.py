"""From a finished step and the ledger to a test's verdict."""

from __future__ import annotations

import json
import signal
from collections.abc import Sequence
from dataclasses import replace

from ci_lib.children.rules import deaths as children
from ci_lib.children.rules import hidden_causes
from ci_lib.children.rules.deaths import Child
from ci_lib.devices.family import Explanation
from ci_lib.judging.joint_verdict import joint_verdict, lost_its_peer
from ci_lib.linux import limits
from ci_lib.model.nodes import pid_text
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import FailureKind, Fate, Outcome, Phase, RankResult, Verdict
from ci_lib.model.scheduling.batches import Case
from ci_lib.supervisor.gangs.child_ledger import Ledger
from ci_lib.supervisor.gangs.gang import Gang
from ci_lib.supervisor.gangs.supervision import Supervision
from ci_lib.supervisor.job import Job

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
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
    verdict = replace(verdict, suite_properties=step.suite_properties, warnings=step.warnings)
    return gang.with_place(verdicts.with_properties(verdict, step.properties))


def _with_children(case: Case, step: Supervision, ledger: Ledger, gang: Gang) -> Verdict:
    ledger.update()
    ledger.children.forget_attempt(case.id, step.discarded_at)
    blamed = _blamed(case, step, ledger)
    deaths = [ledger.result(child) for child in blamed]
    if step.waited_on:  # even a skip is a death to the parent that it leaves waiting
        deaths = [replace(d, fate=Fate.DIED) if d.fate is Fate.SKIPPED else d for d in deaths]
    xfail = next((result.xfail for result in step.results() if result.xfail is not None), None)
    deaths = [replace(death, xfail=xfail) if death.fate is Fate.FAILED else death for death in deaths]

    if deaths and all(map(lost_its_peer, deaths)):  # then the cause is one that left without a fault
        ended = (c for c in ledger.children.by_pid.values() if c.is_watched and c.ended and c not in blamed)
        gone = (child for child in ended if not child.has_failed and not child.noticed)
        deaths += [ledger.result(child) for child in gone if any(map(child.may_be_peer_of, blamed))]

    verdict, known = joint_verdict(case.id, [*step.results(), *deaths], step.left), []
    if verdict.outcome.is_bad:  # only now are the logs worth reading
        verdict = joint_verdict(case.id, [*step.with_output(), *deaths], step.left)
        known = [child for child in ledger.children.deaths() if child.test == case.id]
        known += (child for child in ledger.children.failed_tasks(case.id) if child.ranked)
        known = [child for child in known if child.pid not in (one.pid for one in blamed)]
        verdict = replace(verdict, ranks=(*verdict.ranks, *map(ledger.result, known[:16])))
    reported = step.with_collectives(verdict)
    verdict = hidden_causes.revised(reported, _hidden(step, ledger))
    has_cause = verdict.message != reported.message
    if ledger.has_lost_evidence() and not verdict.outcome.is_bad:
        verdict = verdicts.without_result(case.id, lost_evidence(gang.job), infrastructure=True)
    if verdict.outcome.is_bad:
        is_unseen = not verdict.calls and not any(
            ledger.children.is_noticed(c) or c.is_pooled for c in blamed
        )
        verdict = explained(verdict, gang, blames_child=bool(deaths) and is_unseen and not has_cause)
        is_own = verdict.kind is FailureKind.RAISED and not verdict.ranks[0].child
        if (verdict.kind is FailureKind.TIMED_OUT or is_own) and not has_cause:
            cause = children.behind(verdict.ranks[0], known)
            verdict = verdicts.due_to(cause, verdict) if cause else verdict
    elif verdict.outcome is Outcome.XFAILED:
        verdict = replace(verdict, ranks=())
    if mask := ledger.children.take_mask():
        verdict = verdicts.beyond_lease(verdict, mask.setting, mask.needed, len(gang.lease.devices))
    ledger.children.forget(case.id)
    return verdict


def _blamed(case: Case, step: Supervision, ledger: Ledger) -> list[Child]:
    """The children whose ends count against the test."""
    own = [] if case.expect_deaths else [c for c in ledger.unnoticed() if c.test == case.id]
    if not case.expect_deaths and any(result.fate is Fate.SKIPPED for result in step.results()):
        own = [child for child in own if not child.has_skip_code]
        # Some harnesses call every exit status that they do not know a skip.
        own += (c for c in ledger.children.deaths() if c.test == case.id and c.result().signal)
    return list({child.pid: child for child in (*step.waited_on, *own)}.values())


def _hidden(step: Supervision, ledger: Ledger) -> list[hidden_causes.Hidden]:
    def result_of(pid: int) -> RankResult:
        child = ledger.children.by_pid.get(pid)
        if child and child.born and child.ended:
            return ledger.result(child)
        name = f"{child.name if child and child.born else 'program'} ({pid_text(pid)})"
        return step.by_pid().get(pid) or RankResult(None, Fate.STOPPED, child=name)

    return [hidden_causes.Hidden(entry, result_of(entry.pid)) for entry in ledger.children.survived]


def lost_evidence(job: Job) -> str:
    why = (
        limits.full_folder([str(job.scratch.parent)])
        or "The disk may have been full, or too many files open."
    )
    return f"ci-lib could not record what the test's processes did, so it may have missed a failure. {why}"


def judge_late(verdict: Verdict, children: Sequence[Child], ledger: Ledger, gang: Gang) -> Verdict:
    """The verdict on a test that had passed before its children died."""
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
    )
    return explained(verdicts.in_phase(Phase.AFTER_TEST, late), gang, blames_child=True)


def why_still_taken(verdict: Verdict, gang: Gang) -> str:
    """Empty unless the driver has raised the error of a device that its last process had not left yet."""
    if not verdict.outcome.is_bad or not verdict.infrastructure:
        return ""
    explanation = gang.job.family.explain(verdict.ranks[0].raised) if verdict.ranks else None
    return explanation.line.partition(":")[0] if explanation and explanation.is_still_taken else ""


def _explanation(first: RankResult, gang: Gang) -> tuple[Explanation | None, bool]:
    """Also says whether that is the failure's cause."""
    family = gang.job.family
    if explanation := family.explain(first.raised):
        return explanation, True
    # What a rank merely printed may be an error that it survived, unless it went without a word.
    return family.explain(first.output), not first.detail or first.fate is Fate.DIED


def explained(verdict: Verdict, gang: Gang, blames_child: bool = False) -> Verdict:
    """Only the first process to fail is asked: the others' errors follow from its error."""
    if not verdict.ranks:
        return verdict
    first, job = verdict.ranks[0], gang.job
    explanation, is_cause = _explanation(first, gang)
    device_log = gang.device_logs.keep() if verdict.outcome.is_bad else ""
    known = explanation or job.family.explain(device_log)
    hints = list(filter(None, (known.line if known else "", device_log)))
    said = f"{first.raised}\n{first.output}"
    if any(sign in said for sign in _SHM_SIGNS) or any(one.signal == signal.SIGBUS for one in verdict.ranks):
        hints.append(
            f"Shared memory may have run out: /dev/shm holds {limits.shared_memory_size()}. "
            "In a container, raise the suite's `shm_size`."
        )
    shortage = limits.full_folder([job.spec.results, str(job.scratch.parent)])
    shortage = shortage or limits.low_limit("\n".join(one.raised + one.output for one in verdict.ranks))
    hints += filter(None, [shortage])
    if blames_child and first.child and first.fate in (Fate.FAILED, Fate.DIED):
        hints.append(_UNNOTICED)
        if (
            first.fate is Fate.DIED and first.signal not in _CRASHES
        ):  # an exception or a crash is a bug to fix
            override = json.dumps({verdict.test: {"expect_deaths": True}}, ensure_ascii=False)
            hints.append(f"If the process is meant to end like this, add to the suite: overrides: {override}")
    is_ranks_fault = bool(verdict.calls) and verdict.outcome is Outcome.FAILED  # whatever the device says
    infrastructure = bool(explanation and explanation.infrastructure and is_cause) and not is_ranks_fault
    return replace(verdict, hints=tuple(hints), infrastructure=infrastructure or bool(shortage))
