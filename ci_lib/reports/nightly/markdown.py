"""report.md: short enough for a chat message or a merge request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from ci_lib.model.text import counted, headline
from ci_lib.reports.failure_text import printable
from ci_lib.reports.nightly.analysis import Cause, Finding, Report
from ci_lib.reports.nightly.results import tally

BEGINNING = rb"# .*\n\n\*\*(Passed|Failed|Nothing ran)\.\*\* [\d,]+ jobs?:"
_MOST_LISTED, _MOST_PER_CAUSE = 15, 3
_MARKUP = re.compile(r"[\\`*\[\]<>|~&@#!$]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)")


def render(report: Report) -> bytes:
    lines = [f"# {_text(report.workflow or 'Test report')}", "", f"**{report.verdict}.** {report.summary}."]
    lines += [f"Tests: {tally(report.counts)}."] * bool(report.counts)
    for notice in report.notices:
        lines += ["", f"> {_text(notice)}"]
    stand_ins = [job for job in report.jobs if job.stands_in]
    timings = [(job, timing) for job in report.jobs for timing in job.timings]
    timings.sort(key=lambda pair: -pair[1].seconds / (pair[1].baseline or float("inf")))
    sections = {
        "What broke": ["\n".join(_cause(cause)) for cause in report.causes],
        "Missing results": [f"{_code(job.name)}: {_text(p)}" for job in report.jobs for p in job.problems],
        "New": _findings(report.new),
        "Fixed": _findings(report.fixed),
        "Flaky": _findings(report.flaky),
        "Failed in quarantine": _findings(report.quarantined),
        "Consider a quarantine": _findings(report.to_quarantine),
        "Consider ending the quarantine": _findings(report.to_release),
        "Slower than before": _findings(report.slower),
        "To find the commit": [_code(command) for command in report.bisect.values()],
        "Ran in no cell": _findings(report.nowhere),
        "Not run": [f"{_code(job.name)}: {_text(job.not_run)}" for job in report.jobs if job.not_run],
        "On a stand-in": [f"{_code(job.name)}: {_text(job.platform)}" for job in stand_ins],
        "Performance, against the baselines": [
            f"{_code(f'{timing.test} {timing.name}')} in {_code(job.name)}: {timing.figure}, {timing.change}"
            for job, timing in timings
        ],
    }
    for title, items in sections.items():
        if items:
            lines += ["", f"## {title} ({len(items)})", "", *_listed(items, _MOST_LISTED)]
    return "\n".join(lines).encode() + b"\n"


def _cause(cause: Cause) -> Iterator[str]:
    blame = f": {_text(str(cause.blame))}" * bool(cause.blame.text)
    yield f"{'**New:** ' * bool(cause.new_tests)}{_code(cause.message)}{blame}"
    yield from (f"  {line}" for line in _listed(_findings(cause.tests), _MOST_PER_CAUSE))


def _findings(findings: Iterable[Finding]) -> list[str]:
    return [
        f"{_code(one.test)} of {_code(one.suite)}"
        + (f": {_code(one.note)}" if one.note else _where(one.cells))
        for one in findings
    ]


def _where(cells: Sequence[str]) -> str:
    return (
        f", in {counted(len(cells), 'cell')}"
        if len(cells) > 1
        else f", in {_code(cells[0])}"
        if any(cells)
        else ""
    )


def _listed(items: Sequence[str], most: int) -> list[str]:
    return [f"- {item}" for item in items[:most]] + [f"- and {len(items) - most} more"] * (len(items) > most)


def _line(text: str) -> str:
    return headline(" ".join(printable(text).split()), 600)


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _line(text))


def _code(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    line = _line(text) or " "
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    padding = " " * ("`" in line)
    return f"{fence}{padding}{line}{padding}{fence}"
