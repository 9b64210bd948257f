"""Finds a suite's tests, as pytest does. A file that fails, crashes or hangs on import costs only its own."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.errors import UsageError
from ci_lib.model.hardware import emulation
from ci_lib.model.import_log import Import
from ci_lib.model.ipc.protocol import Collection, Task, Test
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, Phase, RankResult, Verdict
from ci_lib.supervisor.forking import one_off_gangs
from ci_lib.supervisor.forking.keepers import Keepers
from ci_lib.supervisor.forking.one_off_gangs import OneOffGang
from ci_lib.supervisor.forking.warm_parents import WarmParent
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.gangs.judging import explained
from ci_lib.supervisor.gangs.surroundings import base_task, pytest_session
from ci_lib.supervisor.gangs.workers import Worker
from ci_lib.supervisor.job import Job

COLLECTION_CASE = "(collection)"
_PYTEST_USAGE_ERROR, _NOTHING_COLLECTED = 4, 5
_LISTING_LIMIT = 20_000_000


# It is given a label, the files to collect, and whether this is the first collection.
NewGang = Callable[[Job, Lease, str, Sequence[str], bool], Awaitable[Gang]]


@dataclass(frozen=True)
class Found:
    job: Job  # with all that the collection has shown
    tests: tuple[Test, ...] = ()
    gangs: tuple[str, ...] = ()  # the scratch folders of those that have collected
    output: str = ""  # of a session that ended well without running any test
    is_listing: bool = False


async def collect(
    job: Job, keepers: Keepers, lease: Lease, new_gang: NewGang
) -> tuple[Found, OneOffGang | None]:
    """Also return the session that has collected, if it is waiting for orders."""
    collector = _Collector(keepers, await warm_parent(job, keepers, lease), lease, new_gang)
    found, session = await collector.run(job, job.spec.files, is_first=True)
    uncollected = found.job.uncollected
    if any(emulation.WITHOUT_CANN in verdict.hints for verdict in uncollected.values()):
        raise UsageError(emulation.WITHOUT_CANN)  # in place of the same error for every file
    if len({*(test.file for test in found.tests), *uncollected}) > 1 and not job.suite.span_files:
        # Each file will have a process to itself, so it is no fault to clash with another on import.
        for file in [file for file, verdict in uncollected.items() if _may_be_a_clash(file, verdict)]:
            found = await collector.try_alone(file, found)
    collection = replace(found.job.collection, tests=found.tests)
    return replace(found, job=replace(found.job, collection=collection)), session


async def warm_parent(job: Job, keepers: Keepers, lease: Lease) -> WarmParent:
    paths = job.spec.files or job.suite.tests or (job.spec.handover.paths if job.spec.handover else ["."])
    wanted = [] if job.why_cold else job.import_history.for_first_session(paths)
    changed, parents = keepers.changed_variables(job, lease, bool(_ranks_of(job))), keepers.parents
    return await parents.parent_with_modules(
        parents.root, list(map(Import, wanted)), changed, keepers.collection_lease
    )


def _ranks_of(job: Job) -> int | None:
    """Tests that expect torchrun may need their peers even to be imported."""
    return job.suite.world_size if job.suite.launch == "torchrun" else None


def tasks(gang: Gang, files: Sequence[str], is_first: bool) -> list[Task]:
    job, ranks = gang.job, _ranks_of(gang.job)
    gang.new_workdir(COLLECTION_CASE)
    owns_cache = is_first and not ranks and not job.node
    session = replace(
        pytest_session(job, files), is_first=is_first, owns_cache=owns_cache, may_be_forked=is_first
    )
    session = replace(session, makes_offer=bool(job.spec.handover))
    why_cold = job.why_cold or job.import_history.learned.cold.get(job.import_history.collection, "")
    if not job.why_cold:
        gang.allow_warm_children(test for test in job.suite.tests if os.path.isfile(test))
    has_children = not ranks and not job.why_cold and job.import_history.may_start_children(job.suite.tests)
    return [
        replace(task, session=session, why_cold=why_cold, warm_parent=has_children)
        for task in (
            [base_task(gang, rank, ranks) for rank in gang.own_ranks(ranks)] if ranks else [base_task(gang)]
        )
    ]


def _may_be_a_clash(file: str, verdict: Verdict) -> bool:
    is_hang = any(rank.fate is Fate.TIMED_OUT for rank in verdict.ranks)
    is_missing = "ModuleNotFoundError" in verdict.message
    return verdict.outcome.is_bad and os.path.isfile(file) and not is_hang and not is_missing


@dataclass(frozen=True)
class _Collector:
    keepers: Keepers
    parent: WarmParent
    lease: Lease
    new_gang: NewGang

    async def run(self, job: Job, files: Sequence[str], is_first: bool) -> tuple[Found, OneOffGang | None]:
        """Collect again and again, each time without the file that has crashed or hung."""
        while True:
            collecting = await self._start(job, files, is_first)
            gang, workers = collecting.gang, collecting.gang.workers
            if all(worker.collection for worker in workers):
                found = _found_by(gang)
                if is_first and not _ranks_of(job):
                    return found, collecting
                await collecting.end(self.keepers, is_first)
                return found, None
            verdict, culprit = collecting.verdict, workers[collecting.verdict.ranks[0].rank or 0]
            output = gang.logs[workers[0]].excerpt(_LISTING_LIMIT)
            gaps = gang.gaps.take()
            await collecting.end(self.keepers)
            if culprit.ending and culprit.ending.status in (0, _NOTHING_COLLECTED):
                is_listing = culprit.ending.is_listing and not culprit.ending.status
                return Found(job, output=output, is_listing=is_listing), None
            # A rank whose import failed has moved on, and its peers are still in that file.
            where = next((w.collecting for w in (culprit, *workers) if w.collecting.file), culprit.collecting)
            verdict = gaps.between(where.at).revised(verdict)
            if not where.file or where.file in job.uncollected:
                return Found(_with_failure(job, COLLECTION_CASE, _session_failure(verdict, culprit))), None
            job = _with_failure(job, where.file, verdicts.in_phase(Phase.IMPORT, verdict, where.id))
            if not is_first:
                return Found(job), None
            job = replace(job, ignored=(*job.ignored, where.file))

    async def try_alone(self, file: str, found: Found) -> Found:
        job = found.job
        others = tuple(other for other in job.ignored if other != file)
        alone, _ = await self.run(replace(job, ignored=others, uncollected={}), [file], is_first=False)
        if alone.job.uncollected:
            return found
        failure = job.uncollected[file]
        job.warn(
            f"{failure.test} can be imported only without the other files, so plain pytest would fail on it "
            f"({failure.message}). --span-files does as pytest does."
        )
        uncollected = {name: verdict for name, verdict in job.uncollected.items() if name != file}
        tests = [test for test in found.tests if test.file != file]
        tests += (test for test in alone.tests if test.file == file)
        job = replace(job, uncollected=uncollected, clashing=job.clashing | {file})
        return Found(job, tuple(tests), found.gangs + alone.gangs)

    async def _start(self, job: Job, files: Sequence[str], is_first: bool) -> OneOffGang:
        path = job.suite.tests[0].partition("::")[0] if len(job.suite.tests) == 1 else ""
        label = path if os.path.isfile(path) else "collection"
        gang = await self.new_gang(job, self.lease, label, files, is_first)
        its_tasks = tasks(gang, files, is_first)
        return await one_off_gangs.start(self.keepers, self.parent, gang, COLLECTION_CASE, its_tasks)


def _with_failure(job: Job, name: str, verdict: Verdict) -> Job:
    return replace(job, uncollected={**job.uncollected, name: verdict})


def _found_by(gang: Gang) -> Found:
    """Put together what its ranks have collected."""
    job, collections = gang.job, [worker.collection for worker in gang.workers if worker.collection]
    first, uncollected = collections[0], dict(job.uncollected)
    if first.misuse:
        raise UsageError(first.misuse)
    problems = [problem for collection in collections for problem in collection.uncollected]
    for name in dict.fromkeys(problem.id for problem in problems):
        same = [problem for problem in problems if problem.id == name]
        verdict = explained(joint_verdict(name, [problem.result for problem in same]), gang)
        verdict = gang.gaps.during((problem.began, problem.result.at) for problem in same).revised(verdict)
        # A class that cannot be collected leaves the rest of its file standing.
        uncollected[name if "::" in name else same[0].file] = verdict
    for rank, collection in enumerate(collections[1:], 1):
        for test in set(_ids_of(first)) ^ set(_ids_of(collection)):
            known = uncollected.get(test[0])
            # One rank's skip must not hide the others' tests.
            if not (known and (known.outcome.is_bad or known.gaps)):
                uncollected[test[0]] = _difference(test, rank, first, collection)
    every_test = first.by_id.values() if job.spec.files else first.tests
    tests = tuple(test for test in every_test if test.file not in uncollected)
    return Found(replace(job, collection=first, uncollected=uncollected), tests, (gang.scratch,))


def _ids_of(collection: Collection) -> list[tuple[str, str]]:
    return [(test.file, test.id) for test in collection.tests]


def _difference(test: tuple[str, str], rank: int, first: Collection, other: Collection) -> Verdict:
    zero, theirs = ({name for file, name in _ids_of(c) if file == test[0]} for c in (first, other))
    lines = [
        *(f"only rank 0 collected {name}" for name in sorted(zero - theirs)[:20]),
        *(f"only rank {rank} collected {name}" for name in sorted(theirs - zero)[:20]),
    ]
    message = f"rank 0 and rank {rank} collected different tests"
    result = RankResult(rank, Fate.ERROR, message, "\n".join(lines), phase=Phase.IMPORT)
    return verdicts.failure(test[1].partition("::")[0], Outcome.ERROR, [result], message=message)


def _session_failure(verdict: Verdict, worker: Worker) -> Verdict:
    """pytest has one exit code for a wrong command line and for a conftest.py that cannot be imported."""
    if verdict.gaps:
        return verdict
    output = verdict.ranks[0].output.strip()
    last_line = output.rpartition("\n")[2]
    if worker.exit and worker.exit.code == _PYTEST_USAGE_ERROR:
        if "while loading conftest" not in output:
            raise UsageError(f"pytest refused its arguments or its configuration:\n{output}")
        return replace(verdict, message=last_line.removeprefix("E").strip(), phase=Phase.START)
    message = last_line if worker.ending and last_line else verdict.message
    return verdicts.in_phase(Phase.START, replace(verdict, message=message))
