"""From a finished step and the ledger to a test's verdict."""

from __future__ import annotations

import json
import signal
from collections.abc import Sequence
from dataclasses import replace

from ci_lib.decisions.children import Child
from ci_lib.decisions.joint_verdict import joint_verdict, lost_its_peer
from ci_lib.devices.family import Family
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, Phase, RankResult, Verdict
from ci_lib.model.scheduling.batches import Case
from ci_lib.runner.gangs.child_ledger import Ledger
from ci_lib.runner.gangs.supervision import Supervision

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_UNNOTICED = "The test did not check how this process ended."
_SHM_SIGNS = ("Error while creating shared memory segment", "unable to allocate shared memory", "</torch_")


def judge(case: Case, step: Supervision, ledger: Ledger | None, family: Family) -> Verdict:
    """With no ledger, the test is known to have had no children."""
    if ledger is None:
        return replace(
            joint_verdict(case.id, step.results()), properties=step.properties, warnings=step.warnings
        )
    ledger.update()
    unnoticed = [] if case.expect_deaths else [c for c in ledger.unnoticed() if c.test == case.id]
    blamed = [*step.waited_on, *(child for child in unnoticed if child not in step.waited_on)]
    deaths = [ledger.result(child) for child in blamed]
    if step.waited_on:  # even a skip is a death to the parent that it leaves waiting
        deaths = [replace(d, fate=Fate.DIED) if d.fate is Fate.SKIPPED else d for d in deaths]
    xfail = next((result.xfail for result in step.results() if result.xfail is not None), None)
    deaths = [replace(death, xfail=xfail) if death.fate is Fate.FAILED else death for death in deaths]

    if deaths and all(map(lost_its_peer, deaths)):  # then the cause is one that left without a fault
        gone = (c for c in ledger.children.by_pid.values() if c.ended and not c.ended.code and not c.noticed)
        deaths += [ledger.result(child) for child in gone if any(map(child.may_be_peer_of, blamed))]

    verdict = joint_verdict(case.id, [*step.results(), *deaths], step.left)
    if verdict.outcome.is_bad:  # only now are the logs worth reading
        verdict = joint_verdict(case.id, [*step.with_output(), *deaths], step.left)
        noticed = [c for c in ledger.children.deaths() if c.test == case.id and c not in blamed]
        verdict = replace(verdict, ranks=(*verdict.ranks, *map(ledger.result, noticed[:16])))
    verdict = step.with_collectives(verdict)
    if verdict.outcome.is_bad:
        verdict = explained(verdict, family, blames_child=bool(deaths) and not verdict.calls)
    elif verdict.outcome is Outcome.XFAILED:
        verdict = replace(verdict, ranks=())
    ledger.children.forget(case.id)
    return replace(verdict, properties=step.properties, warnings=step.warnings)


def judge_late(verdict: Verdict, children: Sequence[Child], ledger: Ledger, family: Family) -> Verdict:
    """The verdict on a test that had passed before its children died."""
    deaths = [ledger.result(child) for child in children]
    late = joint_verdict(verdict.test, [RankResult(None, Fate.PASSED), *deaths])
    if not late.outcome.is_bad:
        return verdict
    late = replace(
        late,
        seconds=verdict.seconds,
        attempt=verdict.attempt,
        properties=verdict.properties,
        warnings=verdict.warnings,
    )
    return explained(verdicts.in_phase(Phase.AFTER_TEST, late), family, blames_child=True)


def explained(verdict: Verdict, family: Family, blames_child: bool = False) -> Verdict:
    """Only the first process to fail is asked: the others' errors follow from its error."""
    if not verdict.ranks:
        return verdict
    first, hints = verdict.ranks[0], []
    explanation = family.explain(first.raised)
    # What a rank merely printed may be an error that it survived, unless it went without a word.
    is_cause = explanation is not None or not first.detail or first.fate is Fate.DIED
    explanation = explanation or family.explain(first.output)
    if explanation:
        hints.append(explanation.line)
    if any(sign in first.raised or sign in first.output for sign in _SHM_SIGNS):
        hints.append("Shared memory may have run out. In a container, raise the suite's `shm_size`.")
    if blames_child and first.child and first.fate in (Fate.FAILED, Fate.DIED):
        hints.append(_UNNOTICED)
        if (
            first.fate is Fate.DIED and first.signal not in _CRASHES
        ):  # an exception or a crash is a bug to fix
            override = json.dumps({verdict.test: {"expect_deaths": True}}, ensure_ascii=False)
            hints.append(f"If the process is meant to end like this, add to the suite: overrides: {override}")
    is_ranks_fault = bool(verdict.calls) and verdict.outcome is Outcome.FAILED  # whatever the device says
    infrastructure = bool(explanation and explanation.infrastructure and is_cause) and not is_ranks_fault
    return replace(verdict, hints=tuple(hints), infrastructure=infrastructure)
