"""Give the report in a few plain lines, for whoever ran the command or reads its log."""

from __future__ import annotations

from collections.abc import Iterator

from ci_lib.model.text import counted
from ci_lib.reports.failure_text import printable
from ci_lib.reports.nightly.analysis import Report
from ci_lib.reports.nightly.causes import Cause
from ci_lib.reports.nightly.results import tally

_MOST_CAUSES = 20


def render(report: Report) -> str:
    return printable("\n".join(_lines(report)))


def _lines(report: Report) -> Iterator[str]:
    for job in report.jobs:
        parts = [f"not run: {job.not_run}" if job.not_run else tally(job.counts), *job.problems]
        stand_in = f" ({job.platform})" if job.stands_in else ""
        yield f"{job.name}: {'; '.join(filter(None, parts)) or 'no tests'}{stand_in}"
    for cause in report.causes[:_MOST_CAUSES]:
        yield from _cause(cause)
    yield ""
    yield from (f"note: {notice}" for notice in report.notices)
    if report.fixed:
        yield f"note: fixed since the previous run: {counted(len(report.fixed), 'test')}."
    if report.slower:
        worst = report.slower[0]
        yield f"note: slower than before: {len(report.slower)}, such as {worst.test} ({worst.note})."
    if report.more_memory:
        worst = report.more_memory[0]
        yield f"note: more memory than before: {len(report.more_memory)}, such as {worst.test} ({worst.note})."
    if report.nowhere:
        yield f"note: tests or whole suites that ran in no cell: {len(report.nowhere)}."
    yield f"{report.verdict}. {report.summary}."


def _cause(cause: Cause) -> Iterator[str]:
    first, *others = cause.tests
    yield f"\nnew: {cause.message}" if cause.new_failures else f"\n{cause.message}"
    yield f"    {first.test} and {counted(len(others), 'more test')}" if others else f"    {first.test}"
    command = cause.bisection.command if cause.bisection else ""
    yield from (f"    {line}" for line in (str(cause.blame), first.since, command) if line)
