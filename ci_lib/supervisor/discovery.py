"""Finds a suite's tests, as pytest does. A file that fails, crashes or hangs on import costs only its own."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.errors import UsageError
from ci_lib.model.ipc.import_log import Import
from ci_lib.model.ipc.protocol import Collection, Task, Test
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, Phase, RankResult, Verdict
from ci_lib.supervisor import one_off_gangs
from ci_lib.supervisor.context import JobContext
from ci_lib.supervisor.forking.keepers import Keepers
from ci_lib.supervisor.forking.warm_parents import WarmParent
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.gangs.judging import explained
from ci_lib.supervisor.gangs.workers import Worker
from ci_lib.supervisor.one_off_gangs import OneOffGang

COLLECTION_CASE = "(collection)"
_PYTEST_USAGE_ERROR, _NOTHING_COLLECTED = 4, 5
_LISTING_LIMIT = 20_000_000


@dataclass
class Discovery:
    tests: list[Test] = field(default_factory=list)
    uncollected: dict[str, Verdict] = field(default_factory=dict)  # by file or folder
    session: OneOffGang | None = None  # that has collected them, and is waiting for orders
    output: str = ""  # of a session that ended well without running any test
    is_listing: bool = False
    gangs: list[str] = field(default_factory=list)  # the scratch folders of those that have collected


async def discover(job: JobContext, keepers: Keepers, lease: Lease, ranks: int | None) -> Discovery:
    """`ranks`: tests that expect torchrun may need their peers even to be imported."""
    finder = _Finder(job, keepers, await warm_parent(job, keepers, lease, ranks), lease, ranks)
    found = await finder.find(job.spec.files)
    if len({*(test.file for test in found.tests), *found.uncollected}) > 1 and not job.suite.span_files:
        # Each file will have a process to itself, so it is no fault to clash with another on import.
        for file in [file for file, verdict in found.uncollected.items() if _may_be_a_clash(file, verdict)]:
            await finder.try_alone(file, found)
    job.collection = replace(job.collection, tests=tuple(found.tests))
    return found


async def warm_parent(job: JobContext, keepers: Keepers, lease: Lease, ranks: int | None) -> WarmParent:
    wanted = [] if job.why_cold else job.learning.for_first_session(job.spec.files or job.suite.tests)
    changed, parents = keepers.changed_variables(lease, bool(ranks)), keepers.parents
    return await parents.holding(parents.root, list(map(Import, wanted)), changed, keepers.view)


def tasks(gang: Gang, ranks: int | None, files: Sequence[str], is_first: bool) -> list[Task]:
    job = gang.job
    gang.new_workdir(COLLECTION_CASE)
    owns_cache = is_first and not ranks and not job.node
    session = replace(gang.session(files), is_first=is_first, owns_cache=owns_cache, may_be_forked=is_first)
    why_cold = job.why_cold or job.learning.learned.cold.get(job.learning.collection, "")
    if not job.why_cold:
        gang.allow_warm_children(test for test in job.suite.tests if os.path.isfile(test))
    return [
        replace(task, session=session, why_cold=why_cold, warm_parent=not ranks and not job.why_cold)
        for task in ([gang.task(rank, ranks) for rank in gang.own_ranks(ranks)] if ranks else [gang.task()])
    ]


def _may_be_a_clash(file: str, verdict: Verdict) -> bool:
    is_hang = any(rank.fate is Fate.TIMED_OUT for rank in verdict.ranks)
    is_missing = "ModuleNotFoundError" in verdict.message
    return verdict.outcome.is_bad and os.path.isfile(file) and not is_hang and not is_missing


class _Finder:
    def __init__(
        self, job: JobContext, keepers: Keepers, parent: WarmParent, lease: Lease, ranks: int | None
    ) -> None:
        self._job, self._keepers, self._parent, self._lease, self._ranks = job, keepers, parent, lease, ranks

    async def find(self, files: Sequence[str], is_first: bool = True) -> Discovery:
        job, found = self._job, Discovery()
        while True:
            collecting = await self._collect(files, is_first)
            workers = collecting.gang.workers
            collections = [worker.collection for worker in workers if worker.collection]
            if len(collections) == len(workers):
                found.gangs.append(collecting.gang.scratch)
                self._take_in(collections, found, collecting.gang, is_first)
                if is_first and not self._ranks:
                    found.session = collecting
                else:
                    await collecting.end(self._keepers, is_first)
                return found
            verdict, culprit = collecting.verdict, workers[collecting.verdict.ranks[0].rank or 0]
            output = collecting.gang.logs[workers[0]].excerpt(_LISTING_LIMIT)
            await collecting.end(self._keepers)
            if culprit.ending and culprit.ending.status in (0, _NOTHING_COLLECTED):
                return replace(
                    found, output=output, is_listing=culprit.ending.is_listing and not culprit.ending.status
                )
            # A rank whose import failed has moved on, and its peers are still in that file.
            where = next((w.collecting for w in (culprit, *workers) if w.collecting.file), culprit.collecting)
            if not where.file or where.file in found.uncollected:
                found.uncollected[COLLECTION_CASE] = _session_failure(verdict, culprit)
                return found
            found.uncollected[where.file] = verdicts.in_phase(Phase.IMPORT, verdict, where.id)
            if not is_first:
                return found
            job.ignored += (where.file,)

    async def try_alone(self, file: str, found: Discovery) -> None:
        job, ignored = self._job, self._job.ignored
        job.ignored = tuple(other for other in ignored if other != file)
        alone = await self.find([file], is_first=False)
        job.ignored = ignored
        if alone.uncollected:
            return
        found.gangs += alone.gangs
        failure = found.uncollected.pop(file)
        found.tests = [test for test in found.tests if test.file != file] + [
            t for t in alone.tests if t.file == file
        ]
        job.clashing.add(file)
        job.warn(
            f"{failure.test} can be imported only without the other files, so plain pytest would fail on it "
            f"({failure.message}). --span-files does as pytest does."
        )

    async def _collect(self, files: Sequence[str], is_first: bool) -> OneOffGang:
        job, ranks = self._job, self._ranks
        is_one_file = len(job.suite.tests) == 1 and os.path.isfile(job.suite.tests[0].partition("::")[0])
        label = job.suite.tests[0].partition("::")[0] if is_one_file else "collection"
        if job.peers and ranks:
            gang = await job.peers.gang_for_collection(job, self._lease, label, files, is_first)
        else:
            gang = Gang(job, self._lease, label)
        its_tasks = tasks(gang, ranks, files, is_first)
        return await one_off_gangs.start(self._keepers, self._parent, gang, COLLECTION_CASE, its_tasks)

    def _take_in(
        self, collections: Sequence[Collection], found: Discovery, gang: Gang, is_first: bool
    ) -> None:
        first = collections[0]
        if first.misuse:
            raise UsageError(first.misuse)
        if is_first:
            self._job.collection = first
        problems = [problem for collection in collections for problem in collection.uncollected]
        for name in dict.fromkeys(problem.id for problem in problems):
            same = [problem for problem in problems if problem.id == name]
            # A class that cannot be collected leaves the rest of its file standing.
            found.uncollected[name if "::" in name else same[0].file] = explained(
                joint_verdict(name, [p.result for p in same]), gang
            )
        for rank, collection in enumerate(collections[1:], 1):
            for test in set(collection_ids(first)) ^ set(collection_ids(collection)):
                known = found.uncollected.get(test[0])
                if not (known and known.outcome.is_bad):  # one rank's skip must not hide the others' tests
                    found.uncollected[test[0]] = _difference(test, rank, first, collection)
        tests = first.by_id.values() if self._job.spec.files else first.tests
        found.tests = [test for test in tests if test.file not in found.uncollected]


def collection_ids(collection: Collection) -> list[tuple[str, str]]:
    return [(test.file, test.id) for test in collection.tests]


def _difference(test: tuple[str, str], rank: int, first: Collection, other: Collection) -> Verdict:
    zero, theirs = ({name for file, name in collection_ids(c) if file == test[0]} for c in (first, other))
    lines = [
        *(f"only rank 0 collected {name}" for name in sorted(zero - theirs)[:20]),
        *(f"only rank {rank} collected {name}" for name in sorted(theirs - zero)[:20]),
    ]
    message = f"rank 0 and rank {rank} collected different tests"
    result = RankResult(rank, Fate.ERROR, message, "\n".join(lines), phase=Phase.IMPORT)
    return verdicts.failure(test[1].partition("::")[0], Outcome.ERROR, [result], message=message)


def _session_failure(verdict: Verdict, worker: Worker) -> Verdict:
    """pytest has one exit code for a wrong command line and for a conftest.py that cannot be imported."""
    output = verdict.ranks[0].output.strip()
    last_line = output.rpartition("\n")[2]
    if worker.exit and worker.exit.code == _PYTEST_USAGE_ERROR:
        if "while loading conftest" not in output:
            raise UsageError(f"pytest refused its arguments or its configuration:\n{output}")
        return replace(verdict, message=last_line.removeprefix("E").strip(), phase=Phase.START)
    message = last_line if worker.ending and last_line else verdict.message
    return verdicts.in_phase(Phase.START, replace(verdict, message=message))
