"""The report in a few plain lines, for whoever ran the command or reads its log."""

from __future__ import annotations

from collections.abc import Iterator

from ci_lib.model.text import counted
from ci_lib.reports.failure_text import printable
from ci_lib.reports.nightly.analysis import Report
from ci_lib.reports.nightly.results import tally

_MOST_CAUSES = 20


def render(report: Report) -> str:
    return printable("\n".join(_lines(report)))


def _lines(report: Report) -> Iterator[str]:
    for job in report.jobs:
        said = [f"not run: {job.not_run}" if job.not_run else tally(job.counts), *job.problems]
        stand_in = f" ({job.platform})" if job.stands_in else ""
        yield f"{job.name}: {'; '.join(filter(None, said)) or 'no tests'}{stand_in}"
    for cause in report.causes[:_MOST_CAUSES]:
        more = f" and {counted(len(cause.tests) - 1, 'more test')}" * (len(cause.tests) > 1)
        yield f"\n{'new: ' * bool(cause.new_tests)}{cause.message}\n    {cause.tests[0].test}{more}"
        if cause.blame.text:
            yield f"    {cause.blame}"
        first = cause.tests[0]
        for line in (report.onset(first), report.bisect.get((first.suite, first.cells[0], first.test))):
            yield from [f"    {line}"] * bool(line)
    yield ""
    yield from (f"note: {notice}" for notice in report.notices)
    if report.fixed:
        yield f"note: fixed since the previous run: {counted(len(report.fixed), 'test')}."
    if report.nowhere:
        yield f"note: tests or whole suites that ran in no cell: {len(report.nowhere)}."
    yield f"{report.verdict}. {report.summary}."
