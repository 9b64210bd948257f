"""`ci-lib run`: a suite or a workflow of the pipeline."""

from __future__ import annotations

import argparse
import functools
import sys
from dataclasses import replace
from pathlib import Path

from ci_lib.cli import running
from ci_lib.host import local
from ci_lib.host.execution import Place, Request, Run, execute, needs_fallback
from ci_lib.model.errors import worst_exit
from ci_lib.model.plan import Job
from ci_lib.pipeline import load, plan


def run(args: argparse.Namespace) -> int:
    pipeline = load(Path(args.file))
    planned = plan(pipeline, args.name, args.matrix, args.cell or ())
    for warning in planned.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    this_run = running.run_of(args, pipeline.root)
    codes = []
    with this_run.stop.on_signals(args.deadline):
        for job in planned.jobs:
            if not job.runs:
                print(f"{job.suite} [{job.cell_id}] does not run: {job.reason}")
            elif not this_run.stop.fault:
                codes.append(execute(request_for(job, args, this_run), this_run).exit_code())
    return worst_exit(codes)


def request_for(job: Job, args: argparse.Namespace, this_run: Run) -> Request:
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
    return Request(suite, _place(job, args), rerun, job.cell, running.shard_of(args), only, is_fallback)


def _place(job: Job, args: argparse.Namespace) -> Place:
    return functools.partial(local.run_here, local.choose_python(args.python))
