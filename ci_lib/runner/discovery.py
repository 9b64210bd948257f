"""Finds a suite's tests. A file that fails, crashes or hangs on import costs only its own tests."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ci_lib.model.errors import UsageError
from ci_lib.model.protocol import Collection, Task, Test
from ci_lib.model.results import Fate, Outcome, RankResult, Verdict
from ci_lib.model.verdicts import joint_verdict
from ci_lib.runner.context import Job
from ci_lib.runner.gang import Gang, Lease
from ci_lib.runner.keepers import Keepers
from ci_lib.runner.one_off_gangs import run_errand
from ci_lib.runner.supervision import Step
from ci_lib.runner.workers import Worker

COLLECTION_CASE = "(collection)"
_PYTEST_USAGE_ERROR = 4


@dataclass
class Found:
    tests: list[Test] = field(default_factory=list)
    uncollected: dict[str, Verdict] = field(default_factory=dict)  # by file or folder


async def discover(job: Job, keepers: Keepers, lease: Lease, ranks: int | None) -> Found:
    """`ranks`: tests that expect torchrun may need their peers even to be imported."""
    finder = _Finder(job, keepers, lease, ranks)
    found = await finder.find(job.suite.tests)
    if len({*(test.file for test in found.tests), *found.uncollected}) > 1:
        # Each file will have a process to itself, so it is no fault to clash with another on import.
        for file in [file for file, verdict in found.uncollected.items() if _may_be_a_clash(file, verdict)]:
            alone = await finder.find(
                [path for path in job.suite.tests if finder.file_of(path) == file] or [file]
            )
            del found.uncollected[file]
            found.tests = [test for test in found.tests if test.file != file] + alone.tests
            found.uncollected.update(alone.uncollected)
    job.collection = replace(job.collection, tests=tuple(found.tests))
    return found


def _may_be_a_clash(file: str, verdict: Verdict) -> bool:
    is_hang = any(rank.fate is Fate.TIMED_OUT for rank in verdict.ranks)
    is_missing = "ModuleNotFoundError" in verdict.message
    return verdict.outcome.is_bad and os.path.isfile(file) and not is_hang and not is_missing


class _Finder:
    def __init__(self, job: Job, keepers: Keepers, lease: Lease, ranks: int | None) -> None:
        self._job, self._keepers, self._lease, self._ranks = job, keepers, lease, ranks

    def file_of(self, path: str) -> str:
        return os.path.abspath(os.path.join(self._job.spec.root, path.partition("::")[0]))

    async def find(self, paths: Sequence[str]) -> Found:
        found = Found()
        while paths := [path for path in paths if self.file_of(path) not in found.uncollected]:
            ignored = [f"--ignore={path}" for path in (self.file_of("ci-results"), *found.uncollected)]
            verdict, workers = await self._collect([*paths, *ignored])
            collections = [worker.collection for worker in workers if worker.collection]
            if len(collections) == len(workers):
                self._take_in(collections, found)
                break
            culprit = workers[verdict.ranks[0].rank or 0]
            # A rank whose import failed has moved on, and its peers are still in that file.
            where = next((w.collecting for w in (culprit, *workers) if w.collecting.file), culprit.collecting)
            if not where.file or where.file in found.uncollected:
                found.uncollected[COLLECTION_CASE] = _session_failure(verdict, culprit)
                break
            found.uncollected[where.file] = replace(
                verdict, test=where.id, message=f"on import: {verdict.message}"
            )
        return found

    async def _collect(self, args: Sequence[str]) -> tuple[Verdict, list[Worker]]:
        def tasks(gang: Gang) -> list[Task]:
            made = (
                [gang.task(rank, self._ranks) for rank in range(self._ranks)]
                if self._ranks
                else [gang.task()]
            )
            # Importing is no part of running, so what pytest-cov measures here is thrown away.
            unmeasured = [
                {**task.env, "COVERAGE_FILE": f"{gang.scratch}/coverage{task.rank}"} for task in made
            ]
            return [replace(task, env=env, session=gang.session(args)) for task, env in zip(made, unmeasured)]

        return await run_errand(
            self._job, self._keepers, self._lease, COLLECTION_CASE, tasks, Step.collection
        )

    def _take_in(self, collections: Sequence[Collection], found: Found) -> None:
        first = collections[0]
        if first.misuse:
            raise UsageError(first.misuse)
        if not self._job.collection.pinned_args:
            self._job.collection = first
        problems = [problem for collection in collections for problem in collection.uncollected]
        for name in dict.fromkeys(problem.id for problem in problems):
            same = [problem for problem in problems if problem.id == name]
            # A class that cannot be collected leaves the rest of its file standing.
            found.uncollected[name if "::" in name else same[0].file] = joint_verdict(
                name, [p.result for p in same]
            )
        for rank, collection in enumerate(collections):
            for test in set(collection_ids(first)) ^ set(collection_ids(collection)):
                known = found.uncollected.get(test[0])
                if not (known and known.outcome.is_bad):  # one rank's skip must not hide the others' tests
                    found.uncollected[test[0]] = _difference(test, rank, first, collection)
        found.tests = [test for test in first.tests if test.file not in found.uncollected]


def collection_ids(collection: Collection) -> list[tuple[str, str]]:
    return [(test.file, test.id) for test in collection.tests]


def _difference(test: tuple[str, str], rank: int, first: Collection, other: Collection) -> Verdict:
    zero, theirs = ({name for file, name in collection_ids(c) if file == test[0]} for c in (first, other))
    lines = [
        *(f"only rank 0 collected {name}" for name in sorted(zero - theirs)[:20]),
        *(f"only rank {rank} collected {name}" for name in sorted(theirs - zero)[:20]),
    ]
    message = f"rank 0 and rank {rank} collected different tests"
    result = RankResult(rank, Fate.ERROR, message, "\n".join(lines))
    return Verdict(test[1].partition("::")[0], Outcome.ERROR, message, ranks=(result,))


def _session_failure(verdict: Verdict, worker: Worker) -> Verdict:
    """pytest has one exit code for a wrong command line and for a conftest.py that cannot be imported."""
    output = verdict.ranks[0].output.strip()
    if worker.exit and worker.exit.code == _PYTEST_USAGE_ERROR:
        if "while loading conftest" not in output:
            raise UsageError(f"pytest refused its arguments or its configuration:\n{output}")
        return replace(verdict, message=output.rpartition("\n")[2].removeprefix("E").strip())
    return replace(verdict, message=f"before any test was collected: {verdict.message}")
