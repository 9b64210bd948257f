"""Runs a plan on this machine: one job at a time, and each step after those that it needs."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ci_lib.host import placement, results
from ci_lib.host.cancellation import Cancellation, Cancelled
from ci_lib.host.failed_tests import Failed, Tests
from ci_lib.host.job import Request, Run, execute
from ci_lib.host.placement import Invocation
from ci_lib.host.shell_steps import run_commands
from ci_lib.model import workflows
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.events import Collected, Event
from ci_lib.model.pipeline import Pipeline, Step
from ci_lib.model.plan import Job, Plan
from ci_lib.model.results import verdicts
from ci_lib.model.results.job_record import JobRecord
from ci_lib.model.suite import JobSpec, Suite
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
            return execute(self._request(plan.jobs[0], only), run).exit_code_of_command()
        if run.junit and run.junit.is_file():
            run.junit.unlink()
        lines, documents = [], []
        with run.stop.handled_by(lambda _: None):  # between jobs, a request to stop is only noted
            for step, record in replace(self, shared=replace(run, junit=None))._jobs(plan, only):
                lines.append(Line(record.name, _status(step, record), _said(record)))
                if run.junit:
                    documents.append(junit.render(record, run.junit_strict))
            code = workflows.exit_code([line.ending for line in lines])
            print_summary(plan.workflow, lines, code, run.results / run.name)
            if run.junit:  # only now: the first jobs alone might look like a green run
                try:
                    results.write_whole(run.junit, junit.merge(documents))
                except OSError as error:
                    raise InfrastructureError(f"cannot write {run.junit}: {error.strerror}") from None
        return code

    def _jobs(self, plan: Plan, only: Tests) -> Iterator[tuple[Step, JobRecord]]:
        failed: dict[str, str] = {}  # by step: the step to blame, which is itself or one that held it up
        for one in plan.steps:
            step = one.step
            culprit = next((failed[need] for need in step.needs if need in failed), "")
            if culprit:
                failed[step.name] = culprit
            held_up = f"it waits for {culprit}, which failed" if culprit else ""
            for job in one.jobs if step.suite else [None]:
                record = self._run_job(plan, step, job, held_up, only)
                if _status(step, record).is_failure:
                    failed.setdefault(step.name, step.name)
                yield step, record

    def _run_job(self, plan: Plan, step: Step, job: Job | None, held_up: str, only: Tests) -> JobRecord:
        run, reason = self.shared, job.reason if job else ""
        commands = functools.partial(run_commands, step)
        request = Request(
            Suite(workflows.suite_of(step)), commands, cell=job.cell if job else None, is_step=not job
        )
        with contextlib.suppress(Cancelled), run.stop.handled_by(_interrupt):
            reason = reason or held_up  # only here, since after a signal the job is an error instead
            # Only a workflow is written for more machines than this one.
            if not reason and job and plan.workflow and job.cell_id not in self.named_cells:
                reason = placement.refusal(job, self.invocation)
            if not reason:
                return execute(self._request(job, only) if job else request, run)
        # What does not run has a journal too, so that every report can say why.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return execute(replace(request, executor=functools.partial(_refuse, reason)), run)

    def _request(self, job: Job, only: Tests) -> Request:
        request = placement.request_for(self.pipeline, job, self.invocation)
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


def _said(record: JobRecord) -> str:
    faults = record.all_faults()
    said = workflows.why_not_run(record) or (record.verdicts()[-1].message if faults else record.tally())
    return f"{said} ({record.platform})" if record.machine and record.machine.stands_in_for else said
