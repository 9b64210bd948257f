"""From folders of journals to the files of a report."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ci_lib.host import files, results
from ci_lib.host.history import Histories
from ci_lib.model import workflows
from ci_lib.model.errors import UsageError
from ci_lib.model.passes import PASSES
from ci_lib.model.plan import Plan
from ci_lib.model.text import counted
from ci_lib.platforms import conditions
from ci_lib.platforms.variables import ci_job
from ci_lib.reports import journals, junit, reruns
from ci_lib.reports.nightly import analysis, jobs, markdown, page, stored
from ci_lib.reports.nightly.analysis import Report
from ci_lib.reports.nightly.results import Result, summarise
from ci_lib.selection import store

History = Callable[[Sequence[Result], list[str]], Histories]  # adds the jobs, and may add a notice

PAGE, _SUMMARY, _DATA = "report.html", "report.md", "report.json"
_BEGINNINGS = {PAGE: page.BEGINNING, _SUMMARY: markdown.BEGINNING, _DATA: stored.BEGINNING}
_OWN_JUNIT = rb"<\?xml version='1.0' encoding='utf-8'\?>\n<testsuites tests="
_ROOM = 20_000_000  # characters of tracebacks and output on one page


def gather(
    folders: Sequence[Path],
    plan: Plan | None,
    previous: Path | None,
    strict: bool,
    history: History | None = None,
) -> tuple[Report, Iterator[bytes]]:
    """Rebuilds every junit.xml that can be written. Returns the report, and the JUnit of the results in it."""
    paths = list({path.resolve(): path for path in journals.find(folders)}.values())
    if not paths and plan is None:
        raise UsageError(f"there is no journal in {', '.join(map(str, folders))}. Name a folder of results.")
    # A pipeline knows its run, so there even a night that sent nothing is noticed.
    pipeline = ci_job(os.environ).pipeline_id if plan else None
    headers = {path: journals.read_header(path) for path in paths}
    counted_paths = (path for path in paths if not pipeline or headers[path].run == pipeline)
    related = {path.parent: others for path, others in reruns.find(counted_paths).items()}
    absorbed = {part.parent for others in related.values() for part in others.later}
    read, documents, unwritten = [], {}, []
    for folder, job in journals.read_jobs(paths):
        name, document = os.path.relpath(folder), junit.render(job, strict)
        if why := _rebuild(folder / "junit.xml", document):
            unwritten.append(f"{folder / 'junit.xml'}: {why}")
            documents[name] = document
        if (again := related.get(folder)) and (again.earlier or again.later):
            job = reruns.apply(job, folder, again)
            documents[name] = junit.render(job, strict)
        if folder not in absorbed:
            read.append(summarise(job, name, _ROOM // len(paths)))

    amending_runs = {header.run for path, header in headers.items() if path.parent in absorbed}
    wanted = {pipeline} if pipeline else _last_runs(folders, read, plan, amending_runs) if plan else None
    newest = jobs.newest(result for result in read if wanted is None or result.run in wanted)
    merged = list(map(jobs.joined, newest))
    runs, notices = {shard.run for shards in newest for shard in shards}, []
    # A run that only says which jobs its machine could not serve has had nothing left out.
    others = {result.run for result in read if result.marks or not runs} - runs
    if len(runs) > 1:
        older = f", and nothing from {counted(len(others), 'other run')}" if others else ""
        notices.append(f"These results come from {len(runs)} runs: the newest one of each job{older}.")
    elif others:
        remedy = " To merge runs, name each one's folder." if plan else ""
        notices.append(f"Left out: {counted(len(others), 'other run')}.{remedy}")
    counting = [shard.folder for shards in newest for shard in shards]
    if any(again.later and os.path.relpath(folder) in counting for folder, again in related.items()):
        notices.append("Some tests ran again without the others. Each test has its last result.")
    if filtered := [job for job in merged if job.left_out and not job.is_partial]:
        tests = counted(sum(job.left_out for job in filtered), "test")
        notices.append(f"Filters or plugins left out {tests}, in {counted(len(filtered), 'job')}.")
    if unwritten:
        notices.append(
            f"{counted(len(unwritten), 'JUnit file')} could not be rebuilt, such as {unwritten[0]}."
        )
    notices += [f"Only some of the tests of {job.name} were run." for job in merged if job.is_partial]
    if plan:
        merged = jobs.against_plan(merged, list(_expected(plan, {job.suite for job in merged})))
    before = _read_previous(previous, notices) if previous else None
    histories = history(merged, notices) if history else None
    report = analysis.analyse(merged, before, plan.workflow if plan else "", notices, histories)
    report = replace(report, allow_empty=bool(plan and plan.allow_empty))
    return report, (documents.get(folder) or Path(folder, "junit.xml").read_bytes() for folder in counting)


def check_out_folder(out: Path, previous: Path | None) -> None:
    """`previous` may be damaged. The caller has said that it is a report, which this one may replace."""
    for name, beginning in _BEGINNINGS.items():
        if not previous or previous.resolve() != (out / name).resolve():
            files.refuse_foreign(out / name, beginning, "--out")


def write(report: Report, out: Path) -> list[str]:
    """Write the report's files, and return what went wrong."""
    files.write_whole(out / PAGE, page.render(report))
    files.write_whole(out / _SUMMARY, markdown.render(report))
    files.write_whole(out / _DATA, stored.render(report))
    durations: results.Durations = {}
    with contextlib.suppress(UsageError):  # a damaged record is replaced, if it is ours
        durations = results.read_durations(out / results.DURATIONS)
    for suite, tests in analysis.durations(report).items():
        durations.setdefault(suite, {}).update(tests)
    try:
        results.write_durations(out / results.DURATIONS, durations)
    except FileExistsError as error:
        return [f"{error.filename} stays as it is, since {error.strerror}. Move it away to record durations."]
    return []


def _rebuild(path: Path, document: bytes) -> str:
    """Write a JUnit file anew, or return why that is impossible."""
    try:
        if files.is_foreign(path, _OWN_JUNIT) and not results.is_job_folder(path.parent):
            return "ci-lib did not write it"
        files.write_whole(path, document)
    except OSError as error:
        return str(error.strerror)
    return ""


def merge_passes(folders: Sequence[Path], earlier: Path | None, out: Path) -> list[str]:
    """Merge the jobs' records of passes into the one in `out`, and return what went wrong."""
    of_jobs = [journal.with_name(PASSES) for journal in journals.find(folders)]
    return store.merge([*filter(None, [earlier]), *of_jobs], out / PASSES)


def _last_runs(folders: Sequence[Path], read: Sequence[Result], plan: Plan, amending: set[str]) -> set[str]:
    """Return the last run in each folder, with the runs that amend it."""
    suites = {workflows.suite_of(planned.step) for planned in plan.steps}
    ours = sorted((result for result in read if result.suite in suites), key=lambda result: -result.started)
    runs = set()
    for folder in map(Path.resolve, folders):
        base = folder.parent if folder.is_file() else folder
        for run in (result.run for result in ours if Path(result.folder).resolve().is_relative_to(base)):
            runs.add(run)
            if run not in amending:
                break
    return runs


def _expected(plan: Plan, present: Collection[str]) -> Iterator[jobs.Expected]:
    for planned in plan.steps:
        # In CI, commands leave no journal.
        for job in (job for job in planned.all_jobs if planned.step.suite or job.suite in present):
            excuse = conditions.excuse(planned.step, job, os.environ) if ci_job(os.environ).platform else ""
            cell = job.cell if job.matrix else None
            yield jobs.Expected(job.suite, cell, job.reason or excuse, planned.step.allow_failure)


def _read_previous(path: Path, notices: list[str]) -> list[Result] | None:
    """A bad file gives only a notice: this report replaces it, so an error would repeat every night."""
    try:
        return files.read_whole(path, stored.parse)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        notices.append(f"Nothing is compared with {path}: {why}.")
        return None
