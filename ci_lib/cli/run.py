"""`ci-lib run`: a suite or a workflow of the pipeline."""

from __future__ import annotations

import argparse
import re
import sys
from dataclasses import replace
from pathlib import Path

from ci_lib.cli import running
from ci_lib.host import failed_tests, preflight
from ci_lib.host.executors import select
from ci_lib.host.job import Request, Run, needs_fallback
from ci_lib.host.workflow import Host, run_plan
from ci_lib.model.errors import Exit
from ci_lib.model.pipeline import Pipeline
from ci_lib.model.plan import Job
from ci_lib.pipeline import load, plan

# pytest's options that leave tests out. A short one may end a cluster, as in `-xk`.
_FILTER = re.compile(r"-[hlqsvx]*[km]|--(deselect|ignore|lf|last-failed|sw|stepwise|co$|collect-only)")


def run(args: argparse.Namespace) -> int:
    pipeline = load(Path(args.file))
    planned = plan(pipeline, args.name, args.matrix, args.cell or ())
    for warning in planned.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    this_run = running.run_of(args, pipeline.root)
    cells = {job.cell_id for job in planned.jobs}
    named = cells if args.cell and len(cells) == 1 else args.cell or ()
    failed: failed_tests.Tests = {}
    if args.failed:
        planned, failed = failed_tests.failures(planned, this_run.results)
        if not planned.steps:
            print("Nothing failed when it last ran.")
            return Exit.NOTHING_RAN

    def request(job: Job) -> Request:
        whole = request_for(pipeline, job, args, this_run)
        return replace(whole, only=whole.only or failed.get((job.suite, job.cell_id), ()))

    def refusal(job: Job) -> str:
        """Only a workflow is written for more machines than this one. What was asked for by name is tried."""
        if not planned.workflow or job.cell_id in named:
            return ""
        suite = running.with_flags(job.hosted.suite, args)
        return preflight.refusal(job, suite, args.python, in_image=bool(job.image) and not args.here)

    with this_run.stop.on_signals(args.deadline):
        return run_plan(planned, Host(request, refusal), this_run)


def request_for(pipeline: Pipeline, job: Job, args: argparse.Namespace, this_run: Run) -> Request:
    suite, wanted = running.with_flags(job.hosted.suite, args), job.hosted.suite
    # Who names the fallback gets it, and who names another backend gets no fallback.
    is_fallback = job.cell is None and (
        args.backend == wanted.fallback != wanted.backend if args.backend else needs_fallback(wanted)
    )
    file = ("-f", args.file) if args.file != "pipelines" else ()
    cell = ("--matrix", job.matrix, "--cell", job.cell_id) if job.cell else ()
    rerun = (
        "ci-lib",
        "run",
        job.suite,
        *file,
        *cell,
        "--only",
        "{test}",
        *running.repeated_flags(args, this_run),
    )
    only = tuple(args.only or ())
    if is_fallback:
        suite = replace(suite, backend=wanted.backend)
    backend = wanted.fallback if is_fallback else suite.backend
    job, place = select.place_of(pipeline, job, backend, args.python, args.here, file)
    is_filtered = any(map(_FILTER.match, args.pytest_args))
    return Request(suite, place, rerun, job.cell, running.shard_of(args), only, is_fallback, is_filtered)
