"""What the flags of `test` and `run` mean."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace
from pathlib import Path

from ci_lib.cli.parser import DEFAULT_PIPELINE, MOST_ROUNDS
from ci_lib.execution import Executor
from ci_lib.host import files, results
from ci_lib.host.job import Run
from ci_lib.host.placement import Invocation
from ci_lib.model.options import flag_of
from ci_lib.model.pipeline import Pipeline
from ci_lib.model.plan import PlannedJob
from ci_lib.model.suite import ANY_RANK, OPTIONS, SCHEDULING_FIELDS, Shard
from ci_lib.platforms.variables import ci_job


def run_of(args: argparse.Namespace, root: Path) -> Run:
    if args.junit:
        files.refuse_foreign(Path(args.junit), files.JUNIT, "--junit")
    wants_debugger = "--pdb" in args.pytest_args or "--trace" in args.pytest_args
    run = Run(
        root,
        Path(args.results) if args.results else root / results.DEFAULT_BASE,
        durations=Path(args.durations) if args.durations else None,
        junit=Path(args.junit) if args.junit else None,
        junit_strict=args.junit_strict,
        debug_rank=ANY_RANK if args.debug_rank is None and wants_debugger else args.debug_rank,
        is_post_mortem="--pdb" in args.pytest_args,
        passes=Path(args.passes) if args.passes else None,
        explain=args.explain,
        repeat=args.repeat or (MOST_ROUNDS if args.until_failure else 1),
        until_failure=args.until_failure,
    )
    return run if args.seed is None else replace(run, seed=args.seed)


def invocation_of(args: argparse.Namespace, run: Run, nodes: int = 0) -> Invocation:
    options = {name: value for name in OPTIONS if (value := getattr(args, name, None)) is not None}
    if args.explain or run.repeat > 1:
        options.update(affected=args.explain, audit_affected=False)
    return Invocation(
        options,
        args.pytest_args,
        tuple(args.preload or ()),
        args.python,
        args.here,
        Shard(*args.shard) if args.shard else None,
        tuple(args.only or ()),
        ("-f", args.file) if args.file != DEFAULT_PIPELINE else (),
        (*(("--nnodes", str(nodes)) if nodes else ()), *_repeated_flags(args, run)),
        tuple(args.input or ()),
        nodes,
        cluster_executor=_cluster_executor,
    )


def _cluster_executor(pipeline: Pipeline, job: PlannedJob, python: str | None) -> Executor:
    from ci_lib.nodes.clusters import submit

    return submit.executor_for(pipeline, job, python)


def _repeated_flags(args: argparse.Namespace, run: Run) -> tuple[str, ...]:
    """Return the flags that can change what a test does."""
    words = ["--seed", str(run.seed)]
    left_out = (*SCHEDULING_FIELDS, "emulate")  # a job's placement says whether it is emulated
    names = [
        *(name for name, option in OPTIONS.items() if option.has_flag and name not in left_out),
        "python",
    ]
    if not ci_job(os.environ).platform:  # a CI job is in its cell already, but whoever repeats it is not
        names.append("here")
    for name in names:
        if value := getattr(args, name):
            words += [flag_of(name)] if value is True else [flag_of(name), str(value).removesuffix(".0")]
    return (*words, "--", *args.pytest_args) if args.pytest_args else tuple(words)
