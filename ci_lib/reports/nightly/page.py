"""Write report.html, as one file. The summary is plain HTML, and a script draws the tests as they are asked for."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from ci_lib.model.text import counted
from ci_lib.reports import grids
from ci_lib.reports.failure_text import fate, printable, where
from ci_lib.reports.nightly import stored, training
from ci_lib.reports.nightly.analysis import Report
from ci_lib.reports.nightly.causes import Finding
from ci_lib.reports.nightly.onsets import describe_onsets
from ci_lib.reports.nightly.results import BAD, Result, tally
from ci_lib.reports.nightly.timings import Measurement, Trend

BEGINNING = (
    rb'\s*<!doctype html>\n<html lang="en">\n<head>\n(<meta .*\n){2}<meta http-equiv="Content-Security-Policy" .*\n'
    rb"<title>.*: (Passed|Failed|Nothing ran)</title>"
)
_FINDINGS = ("new", "fixed", "nowhere", "to_quarantine", "to_release", "slower", "faster", "more_memory")


def render(report: Report, folder: Path) -> bytes:
    """The page will be in `folder`, and its paths to logs start from there."""
    page = _template().render(
        report=report,
        data=_script_text(_ScriptData(report, folder).build()),
        lay_out=lambda jobs: grids.lay_out([job.cell for job in jobs]),
        trends_by_job=functools.partial(_trends_by_job, report),
        points=_points,
        training=training,
        link=lambda **choice: "#" + urlencode(choice, errors="replace"),
        date=lambda seconds: f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M} UTC",
        counted=counted,
        tally=tally,
    )
    return page.encode()


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html")


def _script_text(data: object) -> Markup:
    """Without `<`, no text can end the element that holds it."""
    return Markup(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))


class _ScriptData:
    """This builds the data for page.js. Cells mostly say the same, so it holds each text once, by number."""

    def __init__(self, report: Report, folder: Path) -> None:
        self._report, self._folder = report, folder
        self._texts: dict[str, int] = {}
        self._causes = {cause.signature: index for index, cause in enumerate(report.causes)}
        self._changed_timings: dict[tuple[str, str], list[Trend]] = {}  # by suite and cell
        for measurement in report.measurements:
            for trend in measurement.trends:
                if trend.state != "unchanged":
                    self._changed_timings.setdefault((measurement.suite, trend.cell), []).append(trend)

    def build(self) -> dict[str, object]:
        causes = [
            {
                "message": self._text(cause.message),
                "bisect": self._text(cause.bisection.command if cause.bisection else ""),
                "whyNoBisect": self._text(cause.why_no_bisection),
            }
            for cause in self._report.causes
        ]
        suites = [self._suite(name, jobs) for name, jobs in self._report.suites.items()]
        return {"causes": causes, "suites": suites, "texts": list(map(printable, self._texts))}

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))

    def _suite(self, name: str, jobs: Sequence[Result]) -> dict[str, object]:
        table = stored.table(jobs)
        numbers = {test: index for index, test in enumerate(table)}
        not_run = [finding.note for finding in self._report.nowhere if finding.suite == name and not table]
        return {
            "name": name,
            "tests": list(table),
            "marks": list(table.values()),
            "notRun": self._text(not_run[0]) if not_run else None,
            "findings": {kind: _by_number(getattr(self._report, kind), name, numbers) for kind in _FINDINGS},
            "jobs": [self._job(job, numbers) for job in jobs],
        }

    def _job(self, job: Result, numbers: dict[str, int]) -> dict[str, object]:
        notes = {test: [str(past)] for test, past in self._report.history_of(job).tests.items()}
        for trend in self._changed_timings.get((job.suite, job.cell.id), ()):
            notes.setdefault(trend.timing.test, []).extend(
                (str(trend), describe_onsets(trend.state, [trend.onset]))
            )
        for test, grown in self._report.history_of(job).growth.items():
            for growth in grown:
                notes.setdefault(test, []).extend((str(growth), describe_onsets("higher", [growth.onset])))
        return {
            "cell": job.cell.id,
            "about": list(filter(None, _about(job))),
            "failures": {numbers[test]: self._failure(job, test) for test in job.failures},
            "notes": {
                numbers[test]: self._text("; ".join(filter(None, parts))) for test, parts in notes.items()
            },
            "skips": {numbers[test]: self._text(reason) for test, reason in job.skips.items()},
        }

    def _failure(self, job: Result, test: str) -> dict[str, object]:
        failure, past = job.failures[test], self._report.history_of(job).tests.get(test)
        brief: dict[str, object] = {
            "message": self._text(failure.message),
            "cause": self._causes[failure.signature] if job.marks[test] in BAD else None,
            "runs": past.onset.runs if past and past.onset else None,
        }
        if failure.is_cut:
            return brief
        return {
            **brief,
            "hints": list(map(self._text, failure.hints)),
            "rerun": self._text(failure.rerun),
            "folder": self._text(os.path.relpath(failure.folder or os.curdir, self._folder)),
            "ranks": [
                [rank.who, *map(self._text, (fate(rank), rank.detail, rank.output, rank.log))]
                for rank in failure.ranks
            ],
            "calls": self._text(failure.calls),
            "where": self._text(where(failure.chips, failure.host, "")),
        }


def _by_number(findings: Sequence[Finding], suite: str, numbers: dict[str, int]) -> dict[int, object]:
    """Return the place in the list and the cells of each test. A test with several timings may recur."""
    places: dict[int, int] = {}
    cells: dict[int, list[str]] = {}
    for place, finding in enumerate(findings):
        if finding.suite == suite and finding.test in numbers:
            places.setdefault(numbers[finding.test], place)
            cells.setdefault(numbers[finding.test], []).extend(finding.cells)
    return {number: {"place": place, "cells": cells[number]} for number, place in places.items()}


def _about(job: Result) -> list[object]:
    return [
        f"{job.state}: {job.not_run}" if job.not_run else tally(job.counts) or job.state,
        job.is_incomplete and "incomplete",
        *job.problems,
        *(f"{axis} {value}" for axis, value in job.cell.axes.items()),
        job.platform,
        job.hosts and f"on {', '.join(job.hosts)}",
        job.commits and f"commit {', '.join(commit[:12] for commit in job.commits)}",
        f"{job.seconds:.1f} s" if job.seconds else "",
        job.run and f"run {job.run}",
    ]


def _trends_by_job(report: Report, measurement: Measurement) -> list[Trend | None]:
    by_cell = {trend.cell: trend for trend in measurement.trends}
    return [by_cell.get(job.cell.id) for job in report.suites[measurement.suite]]


def _points(series: Sequence[float]) -> str:
    """Return the points of a line in a box of 80 by 20, whose bottom is zero."""
    if len(series) < 2:
        return ""
    top, steps = max(series), len(series) - 1
    return " ".join(
        f"{80 * index / steps:.1f},{19 - 18 * seconds / top:.1f}" for index, seconds in enumerate(series)
    )
