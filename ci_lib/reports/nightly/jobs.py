"""Turn the results of journals into jobs: choose the newest, join shards, and add what is missing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ci_lib.model.errors import Exit, worst_exit
from ci_lib.model.suite import Cell
from ci_lib.model.text import counted
from ci_lib.reports.failure_text import selector
from ci_lib.reports.nightly.results import BEST_TO_WORST, Result

_MOST_NAMED = 5


@dataclass(frozen=True)
class Expected:
    """A planned job should send a result."""

    suite: str
    cell: Cell | None
    excuse: str = ""  # why it may have no result
    may_fail: bool = False
    may_be_emulated: bool = False  # with no cell named, as its suite's fallback


def newest(results: Iterable[Result]) -> list[list[Result]]:
    """Return the last result of each shard, for each job."""
    jobs: dict[tuple[str, str], dict[int, Result]] = {}
    for result in sorted(results, key=lambda result: result.started):
        shards = jobs.setdefault((result.suite, result.cell.id), {})
        index = result.shard.index if result.shard else 1
        has_run = any(
            shard.marks and (place == index or shard.run != result.run) for place, shard in shards.items()
        )
        if result.not_run and has_run:
            continue  # one machine could not serve the cell that another did
        if shards and _shard_count(next(iter(shards.values()))) != _shard_count(result):
            shards.clear()  # it was split in another way then
        shards[index] = result
    return [[shards[index] for index in sorted(shards)] for shards in jobs.values()]


def joined(shards: Sequence[Result]) -> Result:
    first = shards[0]
    if _shard_count(first) == 1:
        return first
    marks: dict[str, str] = {}
    for shard in shards:
        for test, mark in shard.marks.items():
            marks[test] = max(mark, marks.get(test, mark), key=BEST_TO_WORST.index)
    problems = tuple(_shard_problems(shards))
    codes = [shard.exit_code for shard in shards]
    if problems:
        codes.append(Exit.INFRASTRUCTURE)
    return replace(
        first,
        exit_code=worst_exit(codes),
        not_run="" if marks else first.not_run,
        problems=problems,
        started=min(shard.started for shard in shards),
        seconds=sum(shard.seconds for shard in shards),
        hosts=tuple(dict.fromkeys(host for shard in shards for host in shard.hosts)),
        commits=tuple(dict.fromkeys(commit for shard in shards for commit in shard.commits)),
        shard=None,
        elsewhere=(),
        marks=marks,
        failures={test: failure for shard in shards for test, failure in shard.failures.items()},
        skips={test: reason for shard in shards for test, reason in shard.skips.items()},
        gaps={test: names for shard in shards for test, names in shard.gaps.items()},
        memory={test: peaks for shard in shards for test, peaks in shard.memory.items()},
        comparisons={test: found for shard in shards for test, found in shard.comparisons.items()},
        durations={test: seconds for shard in shards for test, seconds in shard.durations.items()},
        timings=tuple(timing for shard in shards for timing in shard.timings),
        quarantined={test: reason for shard in shards for test, reason in shard.quarantined.items()},
    )


def against_plan(results: Sequence[Result], plan: Sequence[Expected]) -> list[Result]:
    """Return a result for every planned job, in the plan's order, and then the results that nobody planned."""
    left = {(result.suite, result.cell.id): result for result in results}
    found = [left.pop((job.suite, job.cell.id), None) if job.cell else None for job in plan]
    complete = []
    for job, result in zip(plan, found):
        if job.cell is None:  # it ran in whichever cell its machine offered
            own = (key for key, other in left.items() if other.suite == job.suite and _may_serve(other, job))
            result = (
                left.pop(key)
                if (key := min(own, key=lambda key: left[key].is_emulated, default=None))
                else None
            )
        if result is None:
            result = Result(job.suite, job.cell or Cell(""), not_run=job.excuse)
            if not job.excuse:
                result = replace(result, exit_code=Exit.INFRASTRUCTURE, problems=("sent no result",))
        elif result.is_partial:
            code = worst_exit([result.exit_code, Exit.INFRASTRUCTURE])
            result = replace(result, exit_code=code, problems=(*result.problems, "sent no whole result"))
        complete.append(replace(result, may_fail=job.may_fail))
    return [*complete, *left.values()]


def _may_serve(result: Result, job: Expected) -> bool:
    return not result.is_emulated or (job.may_be_emulated and not result.cell.axes)


def _shard_count(result: Result) -> int:
    return result.shard.count if result.shard else 1


def _shard_problems(shards: Sequence[Result]) -> Iterator[str]:
    """Every shard lists the tests that it left to the others, so a test that none ran is noticed."""
    count = _shard_count(shards[0])
    present = {shard.shard.index for shard in shards if shard.shard}
    yield from (f"shard {i}/{count} sent no result" for i in range(1, count + 1) if i not in present)
    if any(shard.marks for shard in shards):
        yield from (f"a shard did not run: {shard.not_run}" for shard in shards if shard.not_run)
    # Cases of our own making, such as the one for the job, may be in every shard.
    owners = Counter(test for shard in shards for test in shard.marks if selector(test) == test)
    if lost := sorted({test for shard in shards for test in shard.elsewhere if selector(test)} - {*owners}):
        yield f"{counted(len(lost), 'test')} ran in no shard: {_first_few(lost)}"
    if twice := sorted(test for test, times in owners.items() if times > 1):
        yield f"{counted(len(twice), 'test')} ran in more than one shard: {_first_few(twice)}"


def _first_few(tests: Sequence[str]) -> str:
    named = ", ".join(tests[:_MOST_NAMED])
    return f"{named}, ..." if len(tests) > _MOST_NAMED else named
