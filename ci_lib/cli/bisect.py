"""`ci-lib bisect`: the first commit, or the first version along an axis, with which a test fails."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ci_lib.cli import flags
from ci_lib.execution.cancellation import Cancelled
from ci_lib.host import placement, results
from ci_lib.host.bisect import origins, worktrees
from ci_lib.host.bisect.environment import TrialEnvironment
from ci_lib.host.bisect.rules import FAILED, SET_ASIDE, Answer, Trial
from ci_lib.host.bisect.search import NotRunnable, Search
from ci_lib.host.job import Request, Run, execute
from ci_lib.model.errors import Exit, UsageError, suggest
from ci_lib.model.job_record import JobRecord
from ci_lib.model.pipeline import Pipeline
from ci_lib.model.plan import PlannedJob
from ci_lib.model.slugs import digest
from ci_lib.model.text import counted
from ci_lib.pipeline import load, plan
from ci_lib.reports.failure_text import printable
from ci_lib.reports.journals import TRIALS_FOLDER


def run(args: argparse.Namespace) -> int:
    if not args.suite and (args.axis or args.matrix or args.cell):
        raise UsageError("--axis, --matrix and --cell choose among a suite's cells. Name it with --suite.")
    pipeline = load(Path(args.file)) if args.suite else None
    jobs = plan(pipeline, args.suite, args.matrix, args.cell or ()).jobs if pipeline else ()
    shared = flags.run_of(args, pipeline.root if pipeline else Path.cwd())
    try:
        with shared.stop.on_signals(args.deadline), tempfile.TemporaryDirectory() as scratch:
            environment = TrialEnvironment(args.python, Path(scratch, "environment"))
            if args.axis:
                jobs = _along_axis(jobs, args)
                names = [job.axes[args.axis] for job in jobs]

                def at_version(index: int) -> JobRecord:
                    environment.discard()
                    return _trial(args, pipeline, jobs[index], shared, environment)

                return _search(names, at_version, args, shared)
            if len(jobs) > 1:
                raise UsageError(
                    f"That is {len(jobs)} cells. Name one with --cell, such as {jobs[0].cell_id}."
                )
            names = worktrees.commits(shared.root, args.good, args.bad or "HEAD")
            tree = worktrees.Worktree(shared.root, Path(scratch, "checkout"))
            job, check = next(iter(jobs), None), origins.Check(tree, names)
            if not (job and job.hosted.suite.commands):  # a command is no path
                args.test = tree.in_trial(args.test)
            is_contained = args.image or (job and job.image and not args.here)
            given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
            os.environ["PYTHONPATH"] = tree.python_path(given, () if is_contained else environment.users_path)

            def at_commit(index: int) -> JobRecord:
                if tree.commit != names[index]:
                    environment.discard()
                    tree.check_out(names[index])
                record = _trial(args, pipeline, job, replace(shared, root=tree.root), environment)
                check.refuse_other_code(record)
                return record

            return _search(names, at_commit, args, shared)
    except Cancelled:
        assert shared.stop.fault
        _print_progress(f"{shared.stop.fault.message}. The same command resumes the search.")
        return shared.stop.fault.exit_code


def _along_axis(jobs: Sequence[PlannedJob], args: argparse.Namespace) -> tuple[PlannedJob, ...]:
    """Return the jobs from the good one to the bad one, in the matrix's order, or its reverse."""
    values = [job.axes.get(args.axis, "") for job in jobs]
    if not all(values):
        raise UsageError(f"The cells have no axis {args.axis!r}. Name a matrix that has it, with --matrix.")
    if len(set(values)) < len(values):
        raise UsageError(
            f"The cells differ in more than {args.axis}. Fix the other axes, as in --cell device=A2."
        )
    for value in filter(None, (args.good, args.bad)):
        if value not in values:
            raise UsageError(f"No cell has {args.axis} {value}. {suggest(value, values)}")
    good, bad = values.index(args.good), values.index(args.bad or values[-1])
    if good == bad:
        raise UsageError("--good and --bad name the same version. Name two.")
    return tuple(jobs[good : bad + 1] if good < bad else jobs[bad : good + 1][::-1])


def _trial(
    args: argparse.Namespace,
    pipeline: Pipeline | None,
    job: PlannedJob | None,
    shared: Run,
    environment: TrialEnvironment,
) -> JobRecord:
    """Run one trial, with its output hidden. Each has a seed of its own, unless one is given."""
    run = replace(shared, results=shared.results / TRIALS_FOLDER, name=results.new_run_name(), junit=None)
    run = replace(run, seed=run.seed if args.seed is not None else Run(run.root, run.results).seed)
    with (
        open(os.devnull, "w") as nothing,
        contextlib.redirect_stdout(nothing),
        contextlib.redirect_stderr(nothing),
    ):
        request = _request(args, pipeline, job, run, environment)
        record = execute(request if args.axis else origins.logged(request), run)
    if run.stop.fault:
        raise Cancelled
    return record


def _request(
    args: argparse.Namespace,
    pipeline: Pipeline | None,
    job: PlannedJob | None,
    run: Run,
    environment: TrialEnvironment,
) -> Request:
    invocation = flags.invocation_of(args, run)
    invocation = replace(
        invocation, options={**invocation.options, "affected": False, "audit_affected": False}
    )
    if not (pipeline and job):
        return placement.request_for_tests((args.test,), args.image, invocation)
    if not job.runs:
        raise NotRunnable(job.reason)
    # Without an image, `setup` runs only under --here.
    is_here = invocation.here or not (job.image or job.hosted.default)
    invocation = replace(invocation, here=is_here)
    if is_here and job.hosted.setup and not job.cluster:
        invocation = replace(invocation, python=environment.activate())
    request = placement.request_for(replace(pipeline, root=run.root), job, invocation)
    tests = tuple(test for test in request.suite.tests if (run.root / test.partition("::")[0]).exists())
    return replace(
        request, suite=replace(request.suite, tests=tests or request.suite.tests), only=(args.test,)
    )


def _search(
    names: Sequence[str], trial: Callable[[int], JobRecord], args: argparse.Namespace, shared: Run
) -> int:
    question = {name: value for name, value in vars(args).items() if name not in ("json", "deadline")}
    kept = shared.results / TRIALS_FOLDER / f"{digest(repr((names, sorted(question.items()))))}.trials"
    search = Search(names, trial, kept, _print_progress)
    answer = search.find()
    found = _as_json(names, answer, search.trials)
    print(json.dumps(found) if args.json else printable(_as_text(names, answer, search.trials)))
    return Exit.PASSED if found["first_bad"] else Exit.FAILED


def _as_json(names: Sequence[str], answer: Answer, trials: Sequence[Trial]) -> dict[str, object]:
    return {
        "first_bad": names[answer.suspects[0]] if len(answer.suspects) == 1 else None,
        "suspects": [names[index] for index in answer.suspects],
        "confidence": round(answer.confidence, 3),
        "trials": len(trials),
        "set_aside": {names[trial.index]: trial.cause for trial in trials if trial.outcome == SET_ASIDE},
    }


def _as_text(names: Sequence[str], answer: Answer, trials: Sequence[Trial]) -> str:
    suspects = ", ".join(names[index] for index in answer.suspects)
    on_bad = [
        trial.outcome == FAILED
        for trial in trials
        if trial.index >= answer.suspects[-1] and trial.outcome != SET_ASIDE
    ]
    return "\n".join(
        [
            *(
                f"set aside: {names[trial.index]}: {trial.cause}"
                for trial in trials
                if trial.outcome == SET_ASIDE
            ),
            f"first bad: one of {suspects}" if len(answer.suspects) > 1 else f"first bad: {suspects}",
            f"confidence: {min(answer.confidence, 0.99):.0%}, after {counted(len(trials), 'trial')}. "
            f"From there on, the test failed in {sum(on_bad)} of {len(on_bad)}.",
        ]
    )


def _print_progress(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
