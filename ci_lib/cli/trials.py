"""What `bisect` and `compare` share: they run one test in some cell, at some commit, with its output hidden."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ci_lib.cli import flags
from ci_lib.cli.parser import WITHOUT_EFFECT
from ci_lib.execution.cancellation import Cancelled
from ci_lib.host import placement, results
from ci_lib.host.bisect import origins, worktrees
from ci_lib.host.bisect.environment import TrialEnvironment
from ci_lib.host.bisect.search import NotRunnable
from ci_lib.host.job import Request, Run, execute
from ci_lib.model.errors import UsageError
from ci_lib.model.job_record import JobRecord
from ci_lib.model.options import flag_of
from ci_lib.model.plan import PlannedJob
from ci_lib.model.training import Side
from ci_lib.pipeline import load, plan
from ci_lib.reports.failure_text import printable


def tell(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class Trials:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        for name in (
            name for name in WITHOUT_EFFECT[args.command] if getattr(args, name) not in (None, False)
        ):
            tell(f"warning: {flag_of(name)} has no effect on `{args.command}`.")
            setattr(args, name, False if isinstance(getattr(args, name), bool) else None)
        placement.check_emulation(args.emulate, args.backend, 1)
        self._args, self._scratch = args, scratch
        self._pipeline = load(Path(args.file)) if args.suite else None
        self._environment = TrialEnvironment(args.python, scratch / "environment")
        self._set_up_for: object = None  # the cell and the commit for which that environment was made
        self.shared = flags.run_of(args, self._pipeline.root if self._pipeline else Path.cwd())

    def jobs(self, cells: Sequence[str] | None) -> Sequence[PlannedJob]:
        args = self._args
        if not self._pipeline:
            return ()
        return plan(self._pipeline, args.suite, args.matrix, cells or (), chip=args.emulate).jobs

    def one_job(self, cells: Sequence[str] | None, flag: str = "--cell") -> PlannedJob | None:
        if len(jobs := self.jobs(cells)) > 1:
            raise UsageError(f"That is {len(jobs)} cells. Name one with {flag}, such as {jobs[0].cell_id}.")
        return next(iter(jobs), None)

    def checkout(self, commits: Sequence[str]) -> Checkout:
        return Checkout(worktrees.Worktree(self.shared.root, self._scratch / "checkout"), commits)

    def run_at(
        self,
        checkout: Checkout,
        commit: str,
        test: str,
        job: PlannedJob | None,
        run: Run,
        side: Side | None = None,
    ) -> JobRecord:
        args, tree = self._args, checkout.tree
        tree.check_out(commit)
        if not (job and job.hosted.suite.commands):  # a command is no path
            test = tree.in_trial(test)
        is_contained = args.image or (job and job.image and not args.here)
        given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        with variable(
            "PYTHONPATH", tree.python_path(given, () if is_contained else self._environment.users_path)
        ):
            record = self.run(test, job, replace(run, root=tree.root), side, commit)
        checkout.check.refuse_other_code(record)
        return record

    def run(
        self, test: str, job: PlannedJob | None, run: Run, side: Side | None = None, commit: str = ""
    ) -> JobRecord:
        if self._set_up_for != (wanted := (job and job.cell_id, commit)):
            self._environment.discard()
            self._set_up_for = wanted
        run = replace(run, name=results.new_run_name())
        with (
            open(os.devnull, "w") as nothing,
            contextlib.redirect_stdout(nothing),
            contextlib.redirect_stderr(nothing),
        ):
            request = self._request(test, job, run, side.ranks if side else 0)
            executor = request.executor
            request = replace(
                request,
                executor=lambda spec, stop: executor(
                    replace(spec, side=side, logs_origins=bool(commit)), stop
                ),
            )
            record = execute(request, run)
        if run.stop.fault:
            raise Cancelled
        return record

    def _request(self, test: str, job: PlannedJob | None, run: Run, ranks: int) -> Request:
        invocation = flags.invocation_of(self._args, run)
        options = {**invocation.options, "affected": False, "audit_affected": False}
        invocation = replace(invocation, options={**options, "ranks": ranks} if ranks else options)
        if not (self._pipeline and job):
            return placement.request_for_tests((test,), self._args.image, invocation)
        if not job.runs:
            raise NotRunnable(job.reason)
        # Without an image, `setup` runs only under --here.
        is_here = invocation.here or not (job.image or job.hosted.default)
        invocation = replace(invocation, here=is_here)
        if is_here and job.hosted.setup and not job.cluster:
            invocation = replace(invocation, python=self._environment.activate())
        request = placement.request_for(replace(self._pipeline, root=run.root), job, invocation)
        tests = tuple(name for name in request.suite.tests if (run.root / name.partition("::")[0]).exists())
        return replace(
            request, suite=replace(request.suite, tests=tests or request.suite.tests), only=(test,)
        )


class Checkout:
    def __init__(self, tree: worktrees.Worktree, commits: Sequence[str]) -> None:
        self.tree, self.check = tree, origins.Check(tree, commits)


@contextlib.contextmanager
def variable(name: str, value: str) -> Iterator[None]:
    """Set a variable for the jobs that start within the block."""
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
