"""`ci-lib bisect`: the first commit, or the first version along an axis, with which a test fails or differs."""

from __future__ import annotations

import argparse
import functools
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ci_lib.cli.trials import Trials, tell
from ci_lib.execution.cancellation import Cancelled
from ci_lib.host import comparing
from ci_lib.host.bisect import worktrees
from ci_lib.host.bisect.rules import FAILED, SET_ASIDE, Answer, Trial
from ci_lib.host.bisect.search import Search
from ci_lib.host.job import Run
from ci_lib.model.errors import Exit, UsageError, suggest
from ci_lib.model.job_record import JobRecord
from ci_lib.model.plan import PlannedJob
from ci_lib.model.slugs import digest
from ci_lib.model.text import counted
from ci_lib.model.training import KEPT, Side
from ci_lib.reports.failure_text import printable
from ci_lib.reports.journals import TRIALS_FOLDER

_RunTrial = Callable[[int, Run, "Side | None"], JobRecord]


def run(args: argparse.Namespace) -> int:
    if not args.suite and (args.axis or args.matrix or args.cell):
        raise UsageError("--axis, --matrix and --cell choose among a suite's cells. Name it with --suite.")
    if args.emulate and args.axis == "cann":
        raise UsageError("Emulated chips run no CANN, so its versions cannot differ there. Drop --emulate.")
    with tempfile.TemporaryDirectory() as scratch:
        trials = Trials(args, Path(scratch))
        stop = trials.shared.stop
        try:
            with stop.on_signals(args.deadline):
                return _among_versions(args, trials) if args.axis else _among_commits(args, trials)
        except Cancelled:
            assert stop.fault
            tell(f"{stop.fault.message}. The same command resumes the search.")
            return stop.fault.exit_code


def _among_versions(args: argparse.Namespace, trials: Trials) -> int:
    jobs = _along_axis(trials.jobs(args.cell), args)

    def at_version(index: int, run: Run, side: Side | None) -> JobRecord:
        return trials.run(args.test, jobs[index], run, side)

    return _search([job.axes[args.axis] for job in jobs], at_version, lambda _: "", args, trials.shared)


def _among_commits(args: argparse.Namespace, trials: Trials) -> int:
    job, root = trials.one_job(args.cell), trials.shared.root
    names = worktrees.commits(root, args.good, args.bad or "HEAD")
    checkout = trials.checkout(names)

    def at_commit(index: int, run: Run, side: Side | None) -> JobRecord:
        return trials.run_at(checkout, names[index], args.test, job, run, side)

    return _search(names, at_commit, functools.partial(worktrees.summary, root), args, trials.shared)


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


def _search(
    names: Sequence[str],
    trial: _RunTrial,
    describe: Callable[[str], str],
    args: argparse.Namespace,
    shared: Run,
) -> int:
    run = replace(shared, results=shared.results / TRIALS_FOLDER)

    def plain(index: int) -> JobRecord:
        """Each trial has a seed of its own, unless one is given."""
        return trial(
            index, run if args.seed is not None else replace(run, seed=Run(run.root, run.results).seed), None
        )

    @functools.cache
    def reference() -> JobRecord:
        tell(f"running {names[0]} four times, to measure its noise  (seed {run.seed})")
        record = trial(0, run, Side(is_reference=True))
        verdict = comparing.obstacle(record)
        if why := verdict.message if verdict else comparing.compare(record, record, "itself").message:
            raise UsageError(f"The good end, {names[0]}, cannot be judged: {why}")
        return record

    def compared(index: int) -> JobRecord:
        good, record = reference(), trial(index, run, Side())
        judged = comparing.judged(record, good, "the good end")
        shutil.rmtree(Path(record.folder, KEPT), ignore_errors=True)
        return judged

    question = {name: value for name, value in vars(args).items() if name not in ("json", "deadline")}
    kept = run.results / f"{digest(repr((names, sorted(question.items()))))}.trials"
    search = Search(names, compared if args.compare else plain, kept, tell)
    answer = search.find()
    summaries = [describe(names[index]) for index in answer.suspects]
    found = _as_json(names, answer, search.trials)
    print(json.dumps(found) if args.json else printable(_as_text(names, answer, search.trials, summaries)))
    return Exit.PASSED if found["first_bad"] else Exit.FAILED


def _as_json(names: Sequence[str], answer: Answer, trials: Sequence[Trial]) -> dict[str, object]:
    return {
        "first_bad": names[answer.suspects[0]] if len(answer.suspects) == 1 else None,
        "suspects": [names[index] for index in answer.suspects],
        "confidence": round(answer.confidence, 3),
        "trials": len(trials),
        "set_aside": {names[trial.index]: trial.cause for trial in trials if trial.outcome == SET_ASIDE},
    }


def _as_text(names: Sequence[str], answer: Answer, trials: Sequence[Trial], summaries: Sequence[str]) -> str:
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
            *(f"  {summary}" for summary in summaries if summary),
            f"confidence: {min(answer.confidence, 0.99):.0%}, after {counted(len(trials), 'trial')}. "
            f"From there on, the test failed in {sum(on_bad)} of {len(on_bad)}.",
        ]
    )
