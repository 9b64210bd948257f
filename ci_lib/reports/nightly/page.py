"""report.html: one file. The summary is plain HTML, and a script draws the tests as they are asked for."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from ci_lib.model.results.timings import Timing
from ci_lib.model.text import counted
from ci_lib.reports import grids
from ci_lib.reports.failure_text import fate, printable, where
from ci_lib.reports.nightly import stored
from ci_lib.reports.nightly.analysis import Finding, Report
from ci_lib.reports.nightly.history import timing_key
from ci_lib.reports.nightly.results import Failure, Result, tally

Figure = tuple[Timing, str]  # with the points of its history
BEGINNING = (
    rb'\s*<!doctype html>\n<html lang="en">\n<head>\n(<meta .*\n){2}<meta http-equiv="Content-Security-Policy" .*\n'
    rb"<title>.*: (Passed|Failed|Nothing ran)</title>"
)


def render(report: Report) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        report=report,
        data=_script_text(_data(report)),
        lay_out=lambda jobs: grids.lay_out([job.cell for job in jobs]),
        timings=functools.partial(_timings, report),
        link=lambda **choice: "#" + urlencode(choice, errors="replace"),
        date=lambda seconds: f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M} UTC",
        counted=counted,
        tally=tally,
    )
    return page.encode()


def _script_text(data: object) -> Markup:
    """Without `<`, no text can end the element that holds it."""
    return Markup(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))


def _data(report: Report) -> dict[str, object]:
    texts: dict[str, int] = {}  # cells mostly say the same, so each text is there once

    @functools.cache
    def text(words: str) -> int:
        return texts.setdefault(printable(words), len(texts))

    causes = {cause.signature: index for index, cause in enumerate(report.causes)}

    def failure(one: Failure) -> dict[str, object]:
        brief: dict[str, object] = {"message": text(one.message), "cause": causes.get(one.signature)}
        if one.is_cut:
            return brief
        ranks = [
            [rank.who, *map(text, (fate(rank), rank.detail, rank.output, rank.log))] for rank in one.ranks
        ]
        rest = {"hints": list(map(text, one.hints)), "rerun": text(one.rerun), "folder": text(one.folder)}
        return {
            **brief,
            **rest,
            "ranks": ranks,
            "calls": text(one.calls),
            "where": text(where(one.chips, one.host, "")),
        }

    def suite(name: str, jobs: Sequence[Result]) -> dict[str, object]:
        table = stored.table(jobs)
        numbers = {test: index for index, test in enumerate(table)}

        def numbered(findings: Sequence[Finding]) -> dict[int, Sequence[str]]:
            return {numbers[f.test]: f.cells for f in findings if f.suite == name and f.test in numbers}

        return {
            "name": name,
            "tests": list(table),
            "marks": list(table.values()),
            "new": numbered(report.new),
            "fixed": numbered(report.fixed),
            "nowhere": numbered(report.nowhere),
            "unrun": next((text(f.note) for f in report.nowhere if f.suite == name and not table), None),
            **{kind: numbered(getattr(report, kind)) for kind in ("to_quarantine", "to_release", "slower")},
            "jobs": [
                {
                    "cell": job.cell.id,
                    "about": list(filter(None, _about(job))),
                    "failures": {numbers[test]: failure(one) for test, one in job.failures.items()},
                    "pasts": {
                        numbers[test]: text(str(one)) for test, one in report.history_of(job).tests.items()
                    },
                    "bisect": {
                        numbers[test]: text(report.bisect[name, job.cell.id, test])
                        for test in job.failures
                        if (name, job.cell.id, test) in report.bisect
                    },
                    "skips": {numbers[test]: text(reason) for test, reason in job.skips.items()},
                }
                for job in jobs
            ],
        }

    suites = [suite(name, jobs) for name, jobs in report.suites.items()]
    return {"suites": suites, "texts": list(texts)}


def _about(job: Result) -> list[object]:
    return [
        f"{job.state}: {job.not_run}" if job.not_run else tally(job.counts) or job.state,
        *job.problems,
        *(f"{axis} {value}" for axis, value in job.cell.axes.items()),
        job.platform,
        job.hosts and f"on {', '.join(job.hosts)}",
        job.commits and f"commit {', '.join(commit[:12] for commit in job.commits)}",
        f"{job.seconds:.1f} s" if job.seconds else "",
        job.run and f"run {job.run}",
    ]


def _timings(report: Report, jobs: Sequence[Result]) -> list[tuple[tuple[str, str], list[Figure | None]]]:
    """For each figure of a suite, its timing in each job. The one that has slowed the most comes first."""
    figures: dict[tuple[str, str], list[Figure | None]] = {}
    for index, job in enumerate(jobs):
        for timing in job.timings:
            series = report.history_of(job).timings.get(timing_key(timing.test, timing.name), [])
            figures.setdefault((timing.test, timing.name), [None] * len(jobs))[index] = (
                timing,
                _points(series),
            )
    return sorted(figures.items(), key=lambda item: -max(one[0].ratio for one in item[1] if one))


def _points(series: Sequence[float]) -> str:
    """A line in a box of 80 by 20, whose bottom is zero."""
    top, steps = max(series, default=0), len(series) - 1
    is_drawable = top > 0 and steps > 0
    return " ".join(
        f"{80 * at / steps:.1f},{19 - 18 * one / top:.1f}" for at, one in enumerate(series) if is_drawable
    )
