"""`ci-lib run`: a suite or a workflow of the pipeline."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ci_lib.cli import nodes
from ci_lib.host import failed_tests, placement
from ci_lib.host.job import Request, Run
from ci_lib.host.placement import Invocation
from ci_lib.host.workflow import PlanRun
from ci_lib.model.errors import Exit, UsageError
from ci_lib.pipeline import load, plan, with_nodes


def run(args: argparse.Namespace) -> int:
    return nodes.run(args, _prepare)


def _prepare(args: argparse.Namespace, node_count: int) -> nodes.Command:
    pipeline = load(Path(args.file))
    pipeline = with_nodes(pipeline, node_count) if node_count else pipeline
    planned = plan(pipeline, args.name, args.matrix, args.cell or (), args.emulate)
    for warning in planned.warnings:
        print(f"warning: {warning}", file=sys.stderr)

    def run_plan(invocation: Invocation, this_run: Run) -> int:
        plan_run = PlanRun(pipeline, invocation, this_run, planned.cells_named_by(args.cell or ()))
        chosen, failed = failed_tests.failures(planned, this_run.results) if args.failed else (planned, {})
        if args.failed and not chosen.steps:
            print("Nothing failed when it last ran.")
            return Exit.NOTHING_RAN
        with this_run.stop.on_signals(args.deadline):
            code = plan_run.run(chosen, failed)
        return Exit.PASSED if args.allow_empty and code == Exit.NOTHING_RAN else code

    def request_for(invocation: Invocation, suite: str, cell: str) -> Request:
        job = next((job for job in planned.jobs if (job.suite, job.cell_id) == (suite, cell)), None)
        if job is None:
            raise UsageError(
                f"its plan has no job {f'{suite} {cell}'.strip()}. Give every node the same command."
            )
        return placement.request_for(pipeline, job, invocation)

    return nodes.Command(pipeline.root, run_plan, request_for)
