"""From folders of journals to the files of a report."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ci_lib.host import files, history, results
from ci_lib.model import workflows
from ci_lib.model.errors import UsageError
from ci_lib.model.hardware.emulation import EMULATED
from ci_lib.model.passes import PASSES
from ci_lib.model.plan import Plan
from ci_lib.model.suite import Cell
from ci_lib.model.text import counted
from ci_lib.platforms import conditions
from ci_lib.platforms.variables import ci_job, is_from_fork
from ci_lib.reports import journals, junit, reruns
from ci_lib.reports.nightly import analysis, jobs, markdown, page, stored
from ci_lib.reports.nightly.analysis import Report
from ci_lib.reports.nightly.results import ABSENT, SKIPPED, Result, as_shown, summarise
from ci_lib.selection import store

PAGE, _SUMMARY, _DATA = "report.html", "report.md", "report.json"
_BEGINNINGS = {PAGE: page.BEGINNING, _SUMMARY: markdown.BEGINNING, _DATA: stored.BEGINNING}
_OWN_JUNIT = rb"<\?xml version='1.0' encoding='utf-8'\?>\n<testsuites tests="
_ROOM = 20_000_000  # characters of tracebacks and output on one page
_TOO_FEW_DEVICES = re.compile(r"needs (\d+ devices), found \d+")  # as a gate gives its reason
_MOST_NAMED = 10


@dataclass(frozen=True)
class HistoryFiles:
    earlier: Path | None  # its runs are added to the other
    current: Path


def gather(
    folders: Sequence[Path],
    plan: Plan | None,
    previous: Path | None,
    strict: bool,
    history_files: HistoryFiles | None = None,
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
    notices += _gaps(merged)
    if plan:
        merged = _against_plan(merged, plan, notices)
        notices += _too_large_tests(merged)
    before, histories = _read_previous(previous, notices) if previous else None, None
    if history_files:
        is_in_ci = bool(ci_job(os.environ).platform)
        histories = history.update(history_files.earlier, history_files.current, merged, notices, is_in_ci)
        if is_in_ci:
            remembered = _previous_in_history(history_files.current, merged, notices)
            before = before if previous else remembered or None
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
    files.write_whole(out / PAGE, page.render(report, out))
    files.write_whole(out / _SUMMARY, markdown.render(report))
    files.write_whole(out / _DATA, stored.render(report))
    durations, recorded = history.durations(out / history.HISTORY), {}
    with contextlib.suppress(UsageError):  # a damaged record is replaced, if it is ours
        recorded = results.read_durations(out / results.DURATIONS)
    for suite, tests in (*recorded.items(), *analysis.durations(report).items()):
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


def _against_plan(found: Sequence[Result], plan: Plan, notices: list[str]) -> list[Result]:
    present, is_in_ci = {job.suite for job in found}, bool(ci_job(os.environ).platform)
    planned = [
        (step.step, job)
        for step in plan.steps
        for job in step.all_jobs
        if step.step.suite or job.suite in present  # in CI, commands leave no journal
    ]
    expected = [
        jobs.Expected(
            job.suite,
            as_shown(Cell(job.cell_id, job.axes), bool(job.emulated)) if job.matrix or job.emulated else None,
            job.reason or (conditions.excuse(step, job, os.environ) if is_in_ci else ""),
            step.allow_failure,
            EMULATED in job.hosted.suite.fallback,
        )
        for step, job in planned
    ]
    complete = jobs.against_plan(found, expected)
    missing = [job for (_, job), result in zip(planned, complete) if result.state == "missing"]
    if missing and is_from_fork(os.environ):
        notices.append(conditions.advice_for_fork(missing, os.environ))
    return complete


def _gaps(found: Sequence[Result]) -> list[str]:
    """Count each test once, in however many cells it was skipped."""
    skipped = {(job.suite, test, name) for job in found for test, names in job.gaps.items() for name in names}
    counts = Counter(name for _, _, name in sorted(skipped)).most_common()
    named = ", ".join(f"{name} ({counted(count, 'test')})" for name, count in counts[:_MOST_NAMED])
    more = f", and {len(counts) - _MOST_NAMED} more" if len(counts) > _MOST_NAMED else ""
    return [f"Skipped as not emulated: {named}{more}."] if counts else []


def _too_large_tests(found: Sequence[Result]) -> list[str]:
    """Name the tests that were skipped for want of devices, and that no job ran except on a stand-in."""
    wanted = {
        (job.suite, test): match[1]
        for job in found
        for test, reason in job.skips.items()
        if (match := _TOO_FEW_DEVICES.search(reason))
    }
    real = [job for job in found if not job.stands_in]
    names = [
        f"{test} ({devices})"
        for (suite, test), devices in wanted.items()
        if all(job.marks.get(test, ABSENT) in (SKIPPED, ABSENT) for job in real if job.suite == suite)
    ]
    if not names:
        return []
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return [
        f"No job had enough devices for {counted(len(names), 'test')}: {', '.join(names[:_MOST_NAMED])}{more}. "
        "If there is a larger runner, ask for it with `requires: {devices: N}` in the suite."
    ]


def _previous_in_history(path: Path, found: Sequence[Result], notices: list[str]) -> list[Result]:
    previous = history.previous_results(path, found)
    if not previous and any(job.marks for job in found):
        notices.append(
            "There is no history of these jobs, so the report cannot say since when a test has failed. "
            "That is to be expected only in their first run."
        )
    return previous


def _read_previous(path: Path, notices: list[str]) -> list[Result] | None:
    """A bad file gives only a notice: this report replaces it, so an error would repeat every night."""
    try:
        return files.read_whole(path, stored.parse)
    except (OSError, ValueError) as error:
        why = error.strerror if isinstance(error, OSError) else error
        notices.append(f"Nothing is compared with {path}: {why}.")
        return None
