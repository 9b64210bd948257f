"""Write and read report.json. It is a stored format, which the next run reads: add keys, never change one."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict

from ci_lib.model.suite import Cell
from ci_lib.reports.nightly.analysis import Report
from ci_lib.reports.nightly.causes import Cause
from ci_lib.reports.nightly.results import ABSENT, WORDS, Result

FORMAT = 1
BEGINNING = rb'\{\s*"format":\s*\d+,\s*"workflow":'


def render(report: Report) -> bytes:
    suites = [
        {"name": name, "jobs": [_job(job, report) for job in jobs], "tests": table(jobs)}
        for name, jobs in report.suites.items()
    ]
    document = {
        "format": FORMAT,
        "workflow": report.workflow,
        "runs": report.runs,
        "exit_code": report.exit_code,
        "notices": report.notices,
        "causes": list(map(_cause, report.causes)),
        "new": list(map(vars, report.new)) if report.has_previous else None,
        "fixed": list(map(vars, report.fixed)) if report.has_previous else None,
        "flaky": list(map(vars, report.flaky)),
        "ran_in_no_cell": list(map(vars, report.nowhere)),
        "to_quarantine": list(map(vars, report.to_quarantine)),
        "to_release": list(map(vars, report.to_release)),
        "slower": list(map(vars, report.slower)),
        "faster": list(map(vars, report.faster)),
        "more_memory": list(map(vars, report.more_memory)),
        "bisect": [vars(cause.bisection) for cause in report.causes if cause.bisection],
        "suites": suites,
    }
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def parse(content: bytes) -> list[Result]:
    """Return as much of each job as a comparison needs, or raise ValueError."""
    try:
        document = json.loads(content)
        if document["format"] > FORMAT:
            raise ValueError(f"a newer ci-lib wrote it, in format {document['format']}")
        return [
            Result(
                suite["name"],
                Cell(job["cell"]),
                commits=tuple(job.get("commits", ())),
                marks={test: marks[index] for test, marks in suite["tests"].items() if marks[index] in WORDS},
            )
            for suite in document["suites"]
            for index, job in enumerate(suite["jobs"])
        ]
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is not a report.json") from None


def table(jobs: Sequence[Result]) -> dict[str, str]:
    """Return each test of a suite, with its mark in each job."""
    tests = dict.fromkeys(test for job in jobs for test in job.marks)
    return {test: "".join([job.marks.get(test, ABSENT) for job in jobs]) for test in tests}


def _job(job: Result, report: Report) -> dict[str, object]:
    return {
        "cell": job.cell.id,
        "axes": job.cell.axes,
        "state": job.state,
        "incomplete": job.is_incomplete,
        "reason": job.not_run,
        "problems": job.problems,
        "may_fail": job.may_fail,
        "run": job.run,
        "platform": job.platform,
        "hosts": job.hosts,
        "commits": job.commits,
        "failed_on": {
            test: {"host": failure.host, "chips": failure.chips} for test, failure in job.failures.items()
        },
        "history": {test: asdict(past) for test, past in report.history_of(job).tests.items()},
        "seconds": job.seconds,
        "counts": job.counts,
        "timings": list(map(asdict, job.timings)),
        "memory": {test: list(map(vars, peaks)) for test, peaks in job.memory.items()},
        "comparisons": {test: asdict(comparison) for test, comparison in job.comparisons.items()},
    }


def _cause(cause: Cause) -> dict[str, object]:
    return {
        "message": cause.message,
        "blame": str(cause.blame),
        "axes": cause.blame.axes,
        "new": cause.is_new,
        "tests": list(map(vars, cause.tests)),
        "bisect": cause.bisection.command if cause.bisection else None,
        "why_no_bisect": cause.why_no_bisection,
    }
