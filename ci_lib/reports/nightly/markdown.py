"""Write report.md, which is short enough for a chat message or a merge request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from ci_lib.model.text import counted, headline
from ci_lib.reports.failure_text import printable
from ci_lib.reports.nightly.analysis import Report
from ci_lib.reports.nightly.causes import Cause, Finding
from ci_lib.reports.nightly.results import tally

BEGINNING = rb"# .*\n\n\*\*(Passed|Failed|Nothing ran)\.\*\* [\d,]+ jobs?:"
_MOST_LISTED, _MOST_PER_CAUSE = 15, 3
_MARKUP = re.compile(r"[\\`*\[\]<>|~&@#!$]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)")


def render(report: Report) -> bytes:
    lines = [f"# {_text(report.workflow or 'Test report')}", "", f"**{report.verdict}.** {report.summary}."]
    if report.counts:
        lines.append(f"Tests: {tally(report.counts)}.")
    for notice in report.notices:
        lines += ["", f"> {_text(notice)}"]
    stand_ins = [job for job in report.jobs if job.stands_in]
    sections = {
        "What broke": ["\n".join(_cause(cause)) for cause in report.causes],
        "Missing results": [
            f"{_code(job.name)}: {_text(problem)}" for job in report.jobs for problem in job.problems
        ],
        "New": _findings(report.new),
        "Slower than before": _findings(report.slower),
        "More memory than before": _findings(report.more_memory),
        "Fixed": _findings(report.fixed),
        "Flaky": _findings(report.flaky),
        "Failed in quarantine": _findings(report.quarantined),
        "Consider a quarantine": _findings(report.to_quarantine),
        "Consider ending the quarantine": _findings(report.to_release),
        "Faster than before": _findings(report.faster),
        "Ran in no cell": _findings(report.nowhere),
        "Not run": [f"{_code(job.name)}: {_text(job.not_run)}" for job in report.jobs if job.not_run],
        "On a stand-in": [f"{_code(job.name)}: {_text(job.platform)}" for job in stand_ins],
    }
    for title, items in sections.items():
        if items:
            lines += ["", f"## {title} ({len(items)})", "", *_listed(items, _MOST_LISTED)]
    if report.unchanged_timings:
        lines += ["", f"Not listed: {report.unchanged_timings}."]
    return "\n".join(lines).encode() + b"\n"


def _cause(cause: Cause) -> Iterator[str]:
    blame = f": {_text(str(cause.blame))}" if cause.blame.text else ""
    yield f"{_novelty(cause)}{_code(cause.message)}{blame}"
    yield from (f"  {line}" for line in _listed(_findings(cause.tests), _MOST_PER_CAUSE))
    if cause.bisection:
        yield "  - To find the commit:"
        yield from (f"    {line}" for line in _code_block(cause.bisection.command))
    else:
        yield f"  - No bisect command: {_text(cause.why_no_bisection)}."


def _novelty(cause: Cause) -> str:
    if cause.is_new:
        return "**New:** "
    return f"**{cause.new_failures} of {cause.failures} new:** " if cause.new_failures else ""


def _findings(findings: Iterable[Finding]) -> list[str]:
    return list(map(_finding, findings))


def _finding(finding: Finding) -> str:
    text = f"{_code(finding.test)} of {_code(finding.suite)}{_where(finding.cells)}"
    if finding.note:
        text += f": {_code(finding.note)}"
    return f"{text}; {_text(finding.since)}" if finding.since else text


def _where(cells: Sequence[str]) -> str:
    if len(cells) > 1:
        return f", in {counted(len(cells), 'cell')}"
    return f", in {_code(cells[0])}" if any(cells) else ""


def _listed(items: Sequence[str], most: int) -> list[str]:
    lines = [f"- {item}" for item in items[:most]]
    if len(items) > most:
        lines.append(f"- and {len(items) - most} more")
    return lines


def _line(text: str) -> str:
    return headline(" ".join(printable(text).split()), 600)


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _line(text))


def _code(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    line = _line(text) or " "
    fence, padding = _fence(line, 1), " " if "`" in line else ""
    return f"{fence}{padding}{line}{padding}{fence}"


def _code_block(command: str) -> list[str]:
    """Unlike a code span, a block keeps every space, so the command can be copied."""
    fence = _fence(command, 3)
    return [fence, *printable(command).split("\n"), fence]


def _fence(text: str, least: int) -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least, longest + 1)
