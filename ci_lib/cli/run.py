"""`ci-lib run`: a suite or a workflow of the pipeline."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ci_lib.cli import flags
from ci_lib.host import failed_tests
from ci_lib.host.workflow import PlanRun
from ci_lib.model.errors import Exit
from ci_lib.pipeline import load, plan


def run(args: argparse.Namespace) -> int:
    pipeline = load(Path(args.file))
    planned = plan(pipeline, args.name, args.matrix, args.cell or ())
    for warning in planned.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    this_run = flags.run_of(args, pipeline.root)
    plan_run = PlanRun(
        pipeline, flags.invocation_of(args, this_run), this_run, planned.cells_named_by(args.cell or ())
    )
    failed: failed_tests.Tests = {}
    if args.failed:
        planned, failed = failed_tests.failures(planned, this_run.results)
        if not planned.steps:
            print("Nothing failed when it last ran.")
            return Exit.NOTHING_RAN
    with this_run.stop.on_signals(args.deadline):
        return plan_run.run(planned, failed)
