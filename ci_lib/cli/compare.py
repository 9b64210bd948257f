"""`ci-lib compare`: the first step and tensor in which two runs of training differ."""

from __future__ import annotations

import argparse
import json
import math
import os
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

from ci_lib.cli.trials import Trials, tell, variable
from ci_lib.execution.cancellation import Cancelled
from ci_lib.host import comparing
from ci_lib.host.bisect import worktrees
from ci_lib.host.bisect.search import NotRunnable
from ci_lib.model.codec import to_plain
from ci_lib.model.errors import Exit, UsageError
from ci_lib.model.job_record import JobRecord
from ci_lib.model.plan import PlannedJob
from ci_lib.model.text import counted
from ci_lib.model.training import Side
from ci_lib.reports.failure_text import account, printable
from ci_lib.reports.journals import TRIALS_FOLDER
from ci_lib.training import judging
from ci_lib.training.rules.runs import Result


def run(args: argparse.Namespace) -> int:
    if not args.suite and (args.matrix or args.cell or args.against_cell):
        raise UsageError(
            "--matrix, --cell and --against-cell choose among a suite's cells. Name it with --suite."
        )
    # Nothing is written into the checkout: no results, no bytecode, and no cache of pytest's.
    with (
        tempfile.TemporaryDirectory() as scratch,
        variable("PYTHONDONTWRITEBYTECODE", "1"),
        variable(
            "PYTEST_ADDOPTS",
            f"{os.environ.get('PYTEST_ADDOPTS', '')} -o cache_dir={shlex.quote(scratch)}/cache",
        ),
    ):
        args.results = args.results or f"{scratch}/results"
        trials = Trials(args, Path(scratch))
        try:
            with trials.shared.stop.on_signals(args.deadline):
                result, code = _compare(args, trials)
        except NotRunnable as error:
            raise UsageError(f"One side cannot run: {error}") from None
        except Cancelled:
            assert trials.shared.stop.fault
            tell(trials.shared.stop.fault.message)
            return trials.shared.stop.fault.exit_code
    if result.warning:
        tell(f"warning: {result.warning}")
    print(json.dumps(_as_json(result, trials.shared.seed)) if args.json else printable(_as_text(result)))
    return code


def _compare(args: argparse.Namespace, trials: Trials) -> tuple[Result, int]:
    run = replace(trials.shared, results=trials.shared.results / TRIALS_FOLDER)
    job = trials.one_job(args.cell)
    other_job = trials.one_job(args.against_cell, "--against-cell") if args.against_cell else job
    if args.emulate and job and other_job and job.axes.get("cann") != other_job.axes.get("cann"):
        raise UsageError("Emulated chips run no CANN, so its versions cannot differ there. Drop --emulate.")
    other, side, name = args.other or args.test, Side(True, args.against_ranks or 0), _name(args, other_job)
    commits = [worktrees.commit_of(run.root, end) for end in (args.against, "HEAD")] if args.against else []

    tell(f"running {args.test}  (seed {run.seed})")
    ours = trials.run(args.test, job, run, Side())
    if refusal := _refusal(ours, args.test, "the test", name):
        return refusal
    tell(f"running {name} four times, to measure its noise")
    if commits:
        theirs = trials.run_at(trials.checkout(commits), commits[0], other, other_job, run, side)
    else:
        theirs = trials.run(other, other_job, run, side)
    if refusal := _refusal(theirs, other, "it", name):
        return refusal
    if side.ranks and comparing.ranks_of(theirs) not in (0, side.ranks):
        raise UsageError(f"{other} has no ranks, so --against-ranks does not apply. Mark it with `ranks`.")
    result = comparing.compare(ours, theirs, name)
    return result, Exit.FAILED if result.message else Exit.PASSED


def _name(args: argparse.Namespace, job: PlannedJob | None) -> str:
    words = [
        args.other or "the run",
        f"on {counted(args.against_ranks, 'rank')}" if args.against_ranks else "",
        f"in {job.cell_id}" if job and args.against_cell else "",
        f"at {args.against}" if args.against else "",
    ]
    return " ".join(filter(None, words)) if args.other or any(words[1:]) else "another run of it"


def _refusal(job: JobRecord, test: str, who: str, name: str) -> tuple[Result, int] | None:
    if job.exit_code() == Exit.USAGE and job.faults:
        raise UsageError(job.faults[0].message)
    if not job.verdicts():
        raise UsageError(f"There is no test {test} in {'the checkout' if who != 'it' else name}.")
    if not (verdict := comparing.obstacle(job)):
        return None
    result = judging.refused(name, f"{who} did not pass: {verdict.message}")
    detail = account(verdict, job).partition("\n")[2].strip() if verdict.outcome.is_bad else ""
    return replace(result, detail=detail), job.exit_code() or Exit.NOTHING_RAN


def _as_text(result: Result) -> str:
    if result.message:
        return f"{result.message}\n\n{result.detail}".rstrip()
    return f"same: {counted(result.steps, 'step')} agree with {result.comparison.reference}, up to rounding"


def _as_json(result: Result, seed: int) -> dict[str, object]:
    comparison, first = result.comparison, result.first
    return {
        "same": not result.message,
        "step": comparison.step,
        "tensor": comparison.tensor or None,
        "kind": result.kind or None,
        "difference": first.difference if first and math.isfinite(first.difference) else None,
        "noise": first.tolerance if first else None,
        "ranks": list(result.ranks),
        "origin": result.origin or None,
        "message": _as_text(result).partition("\n")[0],
        "steps": to_plain(comparison.gaps),
        "seed": seed,
    }
