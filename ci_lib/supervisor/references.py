"""Runs the references of the tests whose training is compared, and judges those tests by them.

It stands between the dispatcher and the launcher. While a test's reference is incomplete, the test's gang is one
of the reference's, on the test's own lease. The test stays due, so the dispatcher simply asks for another gang.
Each run of a reference has a scoreboard of its own, and goes into the journal as an attempt that is set aside.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import glob
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ci_lib.linux import baselines
from ci_lib.model.batches import Case, Style
from ci_lib.model.errors import UsageError
from ci_lib.model.events import Event, Note, SetAside
from ci_lib.model.ipc.gang_files import CELL_VARIABLE, RECORD_VARIABLE
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import FailureKind, Outcome, RankResult, Verdict
from ci_lib.model.text import counted
from ci_lib.model.training import KEPT, Likeness, Recording
from ci_lib.supervisor import environment
from ci_lib.supervisor.device_pool import HeldDevices
from ci_lib.supervisor.dispatcher import Launcher
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.rules import units
from ci_lib.supervisor.rules.reports import Done, GangEnd, Progress, Report, Standings, TimeSpent
from ci_lib.supervisor.rules.scoreboard import Scoreboard
from ci_lib.supervisor.rules.units import Observer, Unit
from ci_lib.training import files, judging
from ci_lib.training.judging import AGAIN, PLAIN, ROLES
from ci_lib.training.rules.runs import Result

_BASELINE_SEED = 0
_PURPOSES = {PLAIN: "is {}", AGAIN: "shows whether {} is repeatable"}
_MEASURES_NOISE = "measures the noise of {}"


def prepared(case: Case, job: Job) -> Case:
    """Give a compared test the devices that its reference needs, and its baseline as an input."""
    if job.spec.side:
        case = replace(case, likeness=Likeness(case.id))
    assert case.likeness
    if case.likeness.baseline:
        inputs = glob.escape(os.path.relpath(_baseline_file(case, job), job.spec.root)), f"${RECORD_VARIABLE}"
        return replace(case, inputs=(*case.inputs, *inputs))
    is_wider = case.devices is not None and not case.likeness.on_cpu and case.likeness.ranks > case.devices
    return replace(case, devices=case.likeness.ranks) if is_wider else case


def _variable(name: str, case: Case, job: Job) -> str:
    return {**os.environ, **environment.literal(job.spec), **dict(case.env)}.get(name, "")


def _baseline_file(case: Case, job: Job) -> Path:
    named = _variable(baselines.FILE_VARIABLE, case, job)
    return baselines.training_file(
        Path(job.cwd, named) if named else Path(case.file).with_name("baselines.json")
    )


def _is_recording(case: Case, job: Job) -> bool:
    try:
        return baselines.is_recording(_variable(RECORD_VARIABLE, case, job))
    except ValueError as error:
        raise UsageError(str(error)) from None


def _name_of(likeness: Likeness) -> str:
    places = (counted(likeness.ranks, "rank") if likeness.ranks else "", "the CPU" if likeness.on_cpu else "")
    return f"the run on {' of '.join(filter(None, places))}" if any(places) else "the reference"


def _has_passed(verdict: Verdict) -> bool:
    """A strict xfail may expect the comparison to fail, and not the test's own code."""
    return verdict.outcome is Outcome.PASSED or verdict.kind is FailureKind.STRICT_XFAIL


def _take_trace(gang: str, folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # that of an earlier attempt
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    with contextlib.suppress(FileNotFoundError):  # it has not got as far as the test
        shutil.move(files.folder_in(gang), folder)


@dataclass
class _Reference:
    case: Case
    folder: str
    roles: list[str]  # that have yet to run
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    gangs: list[str] = field(default_factory=list)  # their scratch folders
    failure: Verdict | None = None
    # Of the role that is running:
    board: Scoreboard | None = None
    unit: Unit | None = None
    given: dict[str, Verdict] = field(default_factory=dict)


class ComparingLauncher:
    def __init__(self, launcher: Launcher, emit: Callable[[Event], None]) -> None:
        self._launcher, self._emit = launcher, emit
        self._references: dict[object, _Reference] = {}
        self._gangs_told: Counter[str] = Counter()  # by test

    async def release(self, file: str) -> None:
        await self._launcher.release(file)

    async def run_gang(
        self, job: Job, unit: Unit, held: HeldDevices, standings: Standings, report: Report
    ) -> tuple[GangEnd, str]:
        case = unit.cases[0] if unit.cases and not unit.is_script else None
        if not case or not case.likeness:
            return await self._launcher.run_gang(job, unit, held, standings, report)
        reference = self._reference_of(case, job)
        async with reference.lock:
            if reference.roles and self._gangs_told[case.id] == len(reference.gangs):
                await self._run_reference(reference, job, unit, held, report)
        # `--affected` must hear of each of its gangs, also from a test that only shares the reference.
        if (told := self._gangs_told[case.id]) < len(reference.gangs):
            self._gangs_told[case.id] += 1
            return Done(), reference.gangs[told]
        order = Recording(seed=_BASELINE_SEED if case.likeness.baseline else None)
        if job.spec.side:
            order = replace(order, ranks=job.spec.side.ranks)
        observer = Observer(case.id, order, functools.partial(self._review, case, reference, job))
        return await self._launcher.run_gang(job, replace(unit, observer=observer), held, standings, report)

    def _reference_of(self, case: Case, job: Job) -> _Reference:
        likeness, side = case.likeness, job.spec.side
        assert likeness
        own = replace(case, xfail=None)
        if likeness.ranks or likeness.on_cpu:
            is_ranked = case.style is not Style.FILE
            own = replace(own, processes=likeness.ranks or case.processes if is_ranked else 1, nodes=1)
        key = (likeness, own.processes, own.env, case.id if likeness.baseline else "")
        if key not in self._references:
            folder, roles = tempfile.mkdtemp(prefix="reference.", dir=job.scratch), list(ROLES)
            if side:  # the test itself is the plain run
                folder, roles = f"{job.spec.results}/{KEPT}", roles[1:] if side.is_reference else []
            elif likeness.baseline and not _is_recording(case, job):
                roles = []
            self._references[key] = _Reference(own, folder, roles)
        return self._references[key]

    # The reference

    async def _run_reference(
        self, reference: _Reference, job: Job, unit: Unit, held: HeldDevices, report: Report
    ) -> None:
        """Run one gang of it."""
        case, role, likeness = reference.case, reference.roles[0], reference.case.likeness
        assert likeness
        spec = replace(job.spec, repeat=1, only=(case.id,), suite=replace(job.suite, overrides=()))
        if not reference.board or not reference.unit:
            reference.board = Scoreboard(spec, 0, functools.partial(self._journal, reference, role), str)
            reference.board.expect([case])
            reference.unit, reference.given = units.first_unit((case,), unit.may_overlap), {}
        board, ranks = reference.board, job.spec.side.ranks if job.spec.side else likeness.ranks

        async def keep(verdict: Verdict, _: Sequence[RankResult], gang: str) -> Verdict:
            _take_trace(gang, f"{reference.folder}/{role}")
            return verdicts.passed(verdict.test, verdict.seconds) if _has_passed(verdict) else verdict

        def record(news: Progress | GangEnd) -> None:
            report(news) if isinstance(news, TimeSpent) else board.record(news)

        order = Recording(ROLES[role], _BASELINE_SEED if likeness.baseline else None, ranks, likeness.on_cpu)
        observed = replace(
            reference.unit, label=f"{case.id} ({role})", observer=Observer(case.id, order, keep)
        )
        end, scratch = await self._launcher.run_gang(replace(job, spec=spec), observed, held, board, record)
        reference.gangs.append(scratch)
        board.mark_not_run([case])
        reference.unit = units.next_unit(reference.unit, end, board)
        if not reference.unit:
            failure = next(
                (verdict for verdict in reference.given.values() if not _has_passed(verdict)), None
            )
            # Our own changes may break a test's exact assertions. It is enough that the steps were made.
            if failure and ROLES[role] and failure.kind is FailureKind.RAISED and not failure.infrastructure:
                failure = None
            reference.failure, reference.roles = failure, [] if failure else reference.roles[1:]

    def _journal(self, reference: _Reference, role: str, event: Event) -> None:
        if isinstance(event, Verdict):
            assert reference.case.likeness
            reference.given[event.test] = event
            purpose = _PURPOSES.get(role, _MEASURES_NOISE).format(_name_of(reference.case.likeness))
            self._emit(SetAside(replace(event, test=reference.case.id), f"it {purpose}"))
        elif isinstance(event, (SetAside, Note)):
            self._emit(event)

    # The test itself

    async def _review(
        self,
        case: Case,
        reference: _Reference,
        job: Job,
        verdict: Verdict,
        results: Sequence[RankResult],
        gang: str,
    ) -> Verdict:
        assert case.likeness
        if job.spec.side:
            _take_trace(gang, f"{reference.folder}/{PLAIN}")
        if not _has_passed(verdict):
            return verdict
        if reference.failure:
            return _without_reference(verdict, reference.failure, _name_of(case.likeness))
        if job.spec.side:
            return verdict
        compare = _with_baseline if case.likeness.baseline else _with_reference
        result = await asyncio.to_thread(compare, case, job, files.folder_in(gang), reference.folder)
        if result.warning:
            job.warn(f"{case.id}: {result.warning}")
        verdict = judging.applied(result, verdict)
        reason = next((own.xfail for own in results if own.xfail is not None), None)
        return (
            verdict if reason is None or result.comparison.step is None else verdicts.excused(verdict, reason)
        )


def _without_reference(verdict: Verdict, failure: Verdict, name: str) -> Verdict:
    if failure.gaps:
        return verdicts.not_emulated(verdict, failure.gaps)
    if not failure.outcome.is_bad:
        return judging.applied(judging.refused(name, f"it gave no result ({failure.message})"), verdict)
    return verdicts.of_reference(failure, verdict, name)


def _with_reference(case: Case, job: Job, run: str, reference: str) -> Result:
    assert case.likeness
    likeness, name = case.likeness, _name_of(case.likeness)
    ours, theirs = judging.setting_of(run), judging.setting_of(f"{reference}/{PLAIN}")
    if likeness.on_cpu and theirs.devices - {"cpu"}:
        where = " and ".join(sorted(theirs.devices))
        return judging.refused(name, f"it trained on {where} there too. Take the device from `world.device`.")
    if likeness.ranks and theirs.ranks not in (0, likeness.ranks):
        return judging.refused(name, "the test has no ranks. Mark it with `ranks`, or take `world`.")
    if likeness.on_cpu and job.machine.devices and ours.devices == {"cpu"}:
        return judging.refused(name, "the test trained on the CPU itself. Move the model to `world.device`.")
    result = judging.against_reference(run, reference, name)
    if ours == theirs and not result.message and not result.warning:
        return replace(
            result, warning=f"it is {name} itself, so the comparison shows only that it is repeatable"
        )
    return result


def _with_baseline(case: Case, job: Job, run: str, reference: str) -> Result:
    file, name = _baseline_file(case, job), "its baseline"
    cell = environment.for_machine(job.spec, os.environ, job.machine)[CELL_VARIABLE]
    # The path starts at the baseline file, since pytest's rootdir depends on how it was called.
    path = os.path.relpath(os.path.realpath(case.file), file.parent.resolve())
    size = "" if case.style is Style.FILE else f" (world size {case.processes})"
    key = baselines.Key(cell, f"{path}::{case.id.partition('::')[2]}{size}", "")
    shown = os.path.relpath(file, job.spec.root)
    try:
        if _is_recording(case, job):
            result = judging.against_reference(run, reference, "another run of it")
            if not result.message:
                baselines.record_training(file, key, judging.baseline_of(reference))
            return result
        if (steps := baselines.look_up_training(file, key)) is None:
            return judging.refused(
                name, f"it has none in cell {cell}. {RECORD_VARIABLE}=1 records one in {shown}."
            )
        result = judging.against_baseline(run, steps)
    except baselines.BaselineError as error:
        return judging.refused(name, str(error))
    except ValueError as error:
        return judging.refused(name, f"{shown} is damaged: {error}. Restore the file, or record again.")
    advice = f"If that is meant, run with {RECORD_VARIABLE}=1 to update {shown}."
    return replace(result, detail=f"{result.detail}\n\n{advice}".lstrip())
