"""Runs a plan on this machine: one job at a time, and each step after those that it needs."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ci_lib.execution.cancellation import Cancellation, Cancelled
from ci_lib.host import artifacts, files, placement
from ci_lib.host.failed_tests import Failed, Tests
from ci_lib.host.job import Request, Run, execute
from ci_lib.host.placement import Invocation
from ci_lib.linux.artifacts import ARCHIVE
from ci_lib.model import workflows
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.events import Collected, Event
from ci_lib.model.job_record import JobRecord
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.pipeline import Pipeline, Step
from ci_lib.model.plan import Plan, PlannedJob
from ci_lib.model.results import verdicts
from ci_lib.model.suite import Suite
from ci_lib.model.workflows import JobStatus
from ci_lib.reports import junit
from ci_lib.reports.workflow_summary import Line, print_summary


@dataclass(frozen=True)
class PlanRun:
    pipeline: Pipeline
    invocation: Invocation
    shared: Run
    named_cells: frozenset[str]  # these are tried even if the machine does not fit them

    def run(self, plan: Plan, only: Tests) -> int:
        """`only` narrows some jobs to the tests that failed before."""
        run = self.shared
        if not plan.workflow and len(plan.jobs) == 1 and plan.jobs[0].runs:
            return execute(self._request(plan.steps[0].step, plan.jobs[0], only), run).exit_code_of_command()
        if run.junit:
            files.remove_stale(run.junit, files.JUNIT)
        lines, documents = [], []
        with run.stop.handled_by(lambda _: None):  # between jobs, a request to stop is only noted
            for step, record in replace(self, shared=replace(run, junit=None))._jobs(plan, only):
                lines.append(Line(record.name, _status(step, record), _summary_of(record)))
                if run.junit:
                    documents.append(junit.render(record, run.junit_strict))
            code = workflows.exit_code([line.ending for line in lines], plan.allow_empty)
            print_summary(plan.workflow, lines, code, run.results / run.name)
            if run.junit:  # only now: the first jobs alone might look like a green run
                try:
                    files.write_whole(run.junit, junit.merge(documents))
                except OSError as error:
                    raise InfrastructureError(f"cannot write {run.junit}: {error.strerror}") from None
        return code

    def _jobs(self, plan: Plan, only: Tests) -> Iterator[tuple[Step, JobRecord]]:
        steps = {planned.step.name: planned for planned in plan.steps}
        # By step and cell: the step that failed, which may be an earlier one.
        blamed: dict[tuple[str, str], str] = {}
        archives: dict[tuple[str, str], Path] = {}  # of commands that ran for a cell
        for planned in plan.steps:
            step = planned.step
            for job in planned.all_jobs:
                awaited = [
                    (need, other.cell_id) for need in step.needs for other in steps[need].awaited_by(job)
                ]
                culprit = next((blamed[key] for key in awaited if key in blamed), "")
                with artifacts.unpacked(
                    (archives[key] for key in awaited if key in archives), self.shared.root
                ):
                    record = self._run_job(plan, step, job, workflows.why_held_up(step, culprit), only)
                if step.run and job.cell:
                    archives[step.name, job.cell_id] = Path(record.folder, ARCHIVE)
                if _status(step, record).is_failure or (culprit and step.when != "always"):
                    blamed[step.name, job.cell_id] = culprit or step.name
                yield step, record

    def _run_job(self, plan: Plan, step: Step, job: PlannedJob, held_up: str, only: Tests) -> JobRecord:
        run, reason = self.shared, job.reason
        with contextlib.suppress(Cancelled), run.stop.handled_by(_interrupt):
            reason = reason or held_up  # only here, since after a signal the job is an error instead
            # Only a workflow is written for more machines than this one.
            if not reason and plan.workflow and job.cell_id not in self.named_cells:
                reason = placement.refusal(job, self.invocation)
            if not reason and step.run:
                return execute(placement.request_for_commands(self.pipeline, step, job, self.invocation), run)
            if not reason:
                return execute(self._request(step, job, only), run)
        # What does not run has a journal too, so that every report can say why.
        refusing = Request(
            Suite(job.suite, emulate=job.emulated or None),
            functools.partial(_refuse, reason),
            cell=job.cell,
            is_step=bool(step.run),
        )
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return execute(refusing, run)

    def _request(self, step: Step, job: PlannedJob, only: Tests) -> Request:
        options = {**dict.fromkeys(step.options, True), **self.invocation.options}
        options.pop("emulate", None)  # the plan has said which jobs are
        invocation = replace(self.invocation, options=options, is_workflow=bool(step.stage))
        request = placement.request_for(self.pipeline, job, invocation)
        failed = only.get((job.suite, job.cell_id), Failed())
        return replace(request, only=request.only or failed.only, failures=failed.verdicts)


def _status(step: Step, record: JobRecord) -> JobStatus:
    return JobStatus(record.exit_code(), step.allow_failure, is_step=not step.suite)


def _interrupt(_insist: bool) -> None:
    raise Cancelled


def _refuse(reason: str, spec: JobSpec, _: Cancellation) -> Iterator[Event]:
    yield Collected((spec.suite.name,))
    if reason:  # or else the run was stopped, and this is an error
        yield verdicts.skipped(spec.suite.name, reason)


def _summary_of(record: JobRecord) -> str:
    faults = record.all_faults()
    summary = workflows.why_not_run(record) or (record.verdicts()[-1].message if faults else record.tally())
    return f"{summary} ({record.platform})" if record.machine and record.stands_in else summary
