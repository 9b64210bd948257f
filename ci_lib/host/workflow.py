"""Runs a plan on this machine: one job at a time, and each step after those that it needs."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ci_lib.host import results
from ci_lib.host.cancellation import Cancellation, Cancelled
from ci_lib.host.job import Request, Run, execute
from ci_lib.host.shell_steps import run_commands
from ci_lib.model import workflows
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.events import Collected, Event
from ci_lib.model.pipeline import Step
from ci_lib.model.plan import Job, Plan
from ci_lib.model.results.job_record import JobRecord
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.suite import JobSpec, Suite
from ci_lib.model.workflows import Ending
from ci_lib.reports import junit
from ci_lib.reports.workflow_summary import Line, print_summary


@dataclass(frozen=True)
class Host:
    """What the caller decides about each job."""

    request: Callable[[Job], Request]
    refusal: Callable[[Job], str]  # why this machine should not even try it


def run_plan(plan: Plan, host: Host, run: Run) -> int:
    if not plan.workflow and len(plan.jobs) == 1 and plan.jobs[0].runs:
        return execute(host.request(plan.jobs[0]), run).exit_code_of_command()
    if run.junit and run.junit.is_file():
        run.junit.unlink()
    lines, documents = [], []
    with run.stop.handled_by(lambda _: None):  # between jobs, a request to stop is only noted
        for step, record in _jobs(plan, host, replace(run, junit=None)):
            ending = Ending(record.header.suite, record.exit_code(), step.allow_failure)
            lines.append(Line(record.name, ending, _said(record)))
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


def _jobs(plan: Plan, host: Host, run: Run) -> Iterator[tuple[Step, JobRecord]]:
    failed: dict[str, str] = {}  # by step: the step to blame, which is itself or one that held it up
    for one in plan.steps:
        step = one.step
        culprit = next((failed[need] for need in step.needs if need in failed), "")
        if culprit:
            failed[step.name] = culprit
        for job in one.jobs if step.suite else [None]:
            record = _run_job(step, job, f"it waits for {culprit}, which failed" * bool(culprit), host, run)
            if Ending(record.header.suite, record.exit_code(), step.allow_failure).is_failure:
                failed.setdefault(step.name, step.name)
            yield step, record


def _run_job(step: Step, job: Job | None, held_up: str, host: Host, run: Run) -> JobRecord:
    suite, reason = Suite(workflows.suite_of(step)), job.reason if job else ""
    with contextlib.suppress(Cancelled), run.stop.handled_by(_interrupt):
        if not (reason := reason or held_up or (host.refusal(job) if job else "")):
            commands = Request(suite, functools.partial(run_commands, step))
            return execute(host.request(job) if job else commands, run)
    # What does not run has a journal too, so that every report can say why.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return execute(
            Request(suite, functools.partial(_refuse, reason), cell=job.cell if job else None), run
        )


def _interrupt(_insist: bool) -> None:
    raise Cancelled


def _refuse(reason: str, spec: JobSpec, _: Cancellation) -> Iterator[Event]:
    yield Collected((spec.suite.name,))
    if reason:  # or else the run was stopped, and this is an error
        yield Verdict(spec.suite.name, Outcome.SKIPPED, reason)


def _said(record: JobRecord) -> str:
    faults = record.all_faults()
    said = workflows.why_not_run(record) or (record.verdicts()[-1].message if faults else record.summary())
    return f"{said} ({record.platform})" if record.machine and record.machine.stands_in_for else said
