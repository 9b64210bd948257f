"""`ci-lib plan`: what would run, and why the rest would not."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ci_lib.model.errors import Exit
from ci_lib.model.pipeline import Gap, Pipeline, Step
from ci_lib.model.plan import Plan, PlannedJob
from ci_lib.model.suite import Cell
from ci_lib.pipeline import json_schema, load, on_runners, plan
from ci_lib.reports.grids import lay_out


def run(args: argparse.Namespace) -> int:
    if args.schema:
        print(json.dumps(json_schema(), indent=2))
        return Exit.PASSED
    pipeline = load(Path(args.file))
    planned = plan(pipeline, args.name, args.matrix, args.cell or ())
    if pipeline.runners:  # then it is the plan of their CI
        planned = on_runners(pipeline, planned)
    for warning in planned.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    if args.json:
        print(json.dumps({"jobs": [_plain(job) for job in planned.jobs]}, indent=2))
    else:
        print("\n".join(_lines(pipeline, planned, with_gaps=not args.cell)))
    return Exit.PASSED


def _plain(job: PlannedJob) -> dict[str, object]:
    plain = {
        "suite": job.suite,
        "cell": job.cell_id,
        "axes": job.axes,
        "runs": job.runs,
        "reason": job.reason,
    }
    if job.emulated:
        return {**plain, "emulated": job.emulated}
    if job.cluster:
        return {**plain, "nodes": job.hosted.suite.nodes, "cluster": job.cluster.name}
    return {**plain, "runner": job.runner.tags} if job.runner and job.runs else plain


def _lines(pipeline: Pipeline, planned: Plan, with_gaps: bool) -> Iterator[str]:
    for planned_step in planned.steps:
        yield _heading(planned_step.step)
        for command in planned_step.step.run:
            yield "  $ " + command.replace("\n", "\n    ")
        if planned_step.step.matrix:
            yield from _cells(
                planned_step.all_jobs,
                pipeline.matrices[planned_step.step.matrix].gaps
                if with_gaps and not planned_step.step.emulate
                else (),
            )
        for job in () if planned_step.step.matrix else planned_step.jobs:
            if job.reason:
                yield f"  no: {job.reason}"
            elif job.runner or job.cluster or job.emulated:
                yield f"  {_runner(job)}"
        yield ""
    yield f"Jobs that would run: {sum(job.runs for job in planned.jobs)} of {len(planned.jobs)}."


def _heading(step: Step) -> str:
    notes = []
    if step.suite:
        if step.suite != step.name:
            notes.append(f"suite {step.suite}")
        notes.append(f"matrix {step.matrix}" if step.matrix else "no cell named")
    elif step.matrix:
        notes.append(f"in each cell of {step.matrix}")
    notes += {"failure": ["only on failure"], "always": ["also on failure"]}.get(step.when, [])
    if step.label:
        notes.append(f"in a merge request, with the label {step.label}")
    if step.needs:
        notes.append("after " + " and ".join(step.needs))
    if step.allow_failure:
        notes.append("may fail")
    title = f"{step.stage}: {step.name}" if step.stage else step.name
    return f"{title} ({', '.join(notes)})" if notes else title


def _cells(jobs: tuple[PlannedJob, ...], gaps: tuple[Gap, ...]) -> Iterator[str]:
    """Yield a grid to see the shape, then one cell a line: an id can be copied whole from a narrow terminal."""
    entries = [(job.cell, job.reason) for job in jobs if job.cell] + [(gap.cell, gap.reason) for gap in gaps]
    reasons = list(dict.fromkeys(why for _, why in entries if why))
    labels = {"": "yes", **{why: f"no ({number})" for number, why in enumerate(reasons, 1)}}
    grid = lay_out([cell for cell, _ in entries])
    if grid.column_axis and grid.row_axes:
        rows = [(*grid.row_axes, *(f"{grid.column_axis} {value or 'unset'}" for value in grid.columns))]
        for row, indexes in grid.rows.items():
            rows.append((*row, *("-" if index is None else labels[entries[index][1]] for index in indexes)))
        table = list(_table(rows, "  "))
        if not sys.stdout.isatty() or max(map(len, table)) <= shutil.get_terminal_size().columns:
            yield from ("", *table, "")
    runners = {
        job.cell_id: _runner(job)
        for job in jobs
        if job.runs and (job.hosted.suite.tests or job.hosted.suite.commands)
    }
    for why, label in labels.items():
        if cells := [cell for cell, reason in entries if reason == why]:
            yield f"  {label}: {why}" if why else "  runs:"
            yield from _table([(cell.id, _wheel(cell), runners.get(cell.id, "")) for cell in cells], "    ")


def _runner(job: PlannedJob) -> str:
    if job.emulated:
        return f"on emulated {job.emulated} chips"
    if job.cluster:
        return f"on {job.hosted.suite.nodes} nodes of {job.cluster.name}"
    return f"on {', '.join(job.runner.tags) or job.runner.device}" if job.runner else ""


def _wheel(cell: Cell) -> str:
    return f"torch_npu {cell.axes['torch_npu']}" if "torch_npu" in cell.axes else ""


def _table(rows: Sequence[tuple[str, ...]], indent: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield indent + "  ".join(map(str.ljust, row, widths)).rstrip()
