"""The life of a gang that runs one file as `python FILE`. Its tests become known only when the file starts them."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence
from dataclasses import replace

from ci_lib.imports import sources
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.batches import Case, is_within, resolve_case
from ci_lib.model.ipc.protocol import Collection, Test
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, Verdict
from ci_lib.supervisor.gangs.judging import judge
from ci_lib.supervisor.gangs.supervision import Supervision
from ci_lib.supervisor.gangs.turns import Turns
from ci_lib.supervisor.rules import reports
from ci_lib.supervisor.rules.reports import Attempt, GangEnd

_NO_TESTS = 5  # the exit status of pytest, and of `unittest` from Python 3.12
_NO_MAIN_BLOCK = "defines tests, but `python FILE` starts none of them. Run it without --launch script."
_IS_MARKED = "a marked test gets its ranks only without --launch script"


def find(spec: JobSpec) -> list[Test]:
    """Return the files that are named, and in each folder those that pytest would collect by default."""
    files = [file for path in spec.suite.tests for file in sources.test_files(_path_of(path, spec))]
    return [Test(os.path.relpath(file, spec.root), file) for file in dict.fromkeys(files)]


async def run(turns: Turns) -> GangEnd:
    """Follow the file, which may start several suites, one after another."""
    worker, has_tests, own_problem = turns.gang.workers[0], False, None
    seen: list[str] = []
    while True:
        worker.collection = None
        verdict = await _run_own_code(turns)
        if worker.collection is None or verdict.outcome.is_bad or verdict.gaps:
            if verdict.outcome is Outcome.PASSED:
                own_problem = own_problem or _unknown_ids(turns.unit.first, seen, turns.gang.job.spec)
            return _ending(turns, verdict, has_tests, own_problem)
        has_tests = True
        seen += (*worker.collection.by_id, *worker.collection.left_out)
        _adopt(turns, worker.collection)
        own_problem = own_problem or _problem_with(turns.unit.first.id, worker.collection)
        if turns.pending and turns.pending[0].id in worker.collection.by_id:
            if (end := await turns.run()) or turns.pending:
                return end or reports.Unfit()
        await turns.finish_session()


async def _run_own_code(turns: Turns) -> Verdict:
    gang, script, started = turns.gang, turns.unit.first, time.monotonic()
    turns.ledger.test = script.id
    timeout = min(script.timeout, max(round(turns.standings.time_left(script), 1), gang.job.suite.grace))
    step = Supervision(gang, timeout, turns.ledger, script.expect_deaths, by_exit_code=True)
    await step.run()
    seconds = round(time.monotonic() - started, 3)
    turns.report(reports.TimeSpent(script.file, seconds))
    return replace(judge(script, step, turns.ledger, gang), seconds=seconds)


def _ending(turns: Turns, verdict: Verdict, has_tests: bool, own_problem: Verdict | None) -> GangEnd:
    script, exit = turns.unit.first, turns.gang.workers[0].exit
    if turns.set_aside_if_void(script, verdict):
        return reports.Done() if exit else reports.Unfit()
    if end := turns.failed_warm_start(script, verdict):
        return end
    code = exit.code if exit else -1
    is_told_already = has_tests and (
        (code == _NO_TESTS and not turns.has_a_pass) or (code > 0 and turns.has_failed)
    )
    own: Verdict | None = verdict
    if verdict.gaps:  # in its own code, on which the tests that it has yet to run depend
        for case in turns.pending:
            turns.report(Attempt(case, replace(verdict, test=case.id)))
        turns.pending.clear()
    elif not verdict.outcome.is_bad or (is_told_already and not verdict.ranks[0].child):
        if has_tests:
            own = None
        elif _only_defines_tests(sources.read(script.file)):
            own = verdicts.without_result(script.id, _NO_MAIN_BLOCK)
    if own_problem and (own is None or own_problem.outcome.is_bad):
        own = own_problem
    return reports.ScriptEnded(script, own, turns.earlier, tuple(turns.pending))


def _problem_with(script: str, collection: Collection) -> Verdict | None:
    """Return the verdict if pytest, which the file has started, could not collect that very file."""
    results = [problem.result for problem in collection.uncollected if problem.id == script]
    return joint_verdict(script, results) if results else None


def _unknown_ids(script: Case, seen: Sequence[str], spec: JobSpec) -> Verdict | None:
    """Return the verdict if the suite names a test of this file that the file has not started."""
    named = (name for name in spec.suite.tests if "::" in name and _path_of(name, spec) == script.file)
    unknown = [name for name in named if not any(_covers(name, test, script.file, spec) for test in seen)]
    return verdicts.without_result(script.id, f"has no test {', '.join(unknown)}") if unknown else None


def _only_defines_tests(source: str) -> bool:
    return "__main__" not in source and bool(re.search(r"^\s*def test", source, re.MULTILINE))


def _adopt(turns: Turns, collection: Collection) -> None:
    """Take on the tests that the file has started, except those that an earlier process of it has."""
    job, script = turns.gang.job, turns.unit.first
    named = {test.id for test in collection.tests if _is_named(test.id, script.file, job.spec)}
    tests = [test for test in collection.tests if test.id in named and turns.is_new(test.id)]
    problems = [problem for problem in collection.uncollected if turns.is_new(problem.id)]
    of_problems = [replace(script, id=problem.id) for problem in problems]
    cases = [
        replace(resolve_case(test, job.suite), file=script.file, why_cold=script.why_cold, alone=script.alone)
        for test in tests
    ]
    unnamed = (test.id for test in collection.tests if test.id not in named)
    turns.report(reports.Adopted((*of_problems, *cases), (*collection.left_out, *unnamed), script.id))
    for problem, case in zip(problems, of_problems):
        turns.report(Attempt(case, joint_verdict(problem.id, [problem.result])))
        turns.has_failed |= problem.result.fate is not Fate.SKIPPED
    for test, case in zip(tests, cases):
        if case.env != script.env:
            job.warn(
                f"under --launch script, an override's `env` applies only if it covers all of {script.id}"
            )
        if test.ranks is None:
            turns.take_on(case)
        else:
            turns.report(Attempt(case, verdicts.without_result(case.id, _IS_MARKED)))


def _is_named(test: str, file: str, spec: JobSpec) -> bool:
    """Say whether the suite's paths, and `only`, take the test in."""

    def is_among(names: Sequence[str]) -> bool:
        return any(_covers(name, test, file, spec) for name in names)

    return (
        is_among(spec.suite.tests)
        and not is_among(spec.suite.excluded)
        and (not spec.only or is_among(spec.only))
    )


def _covers(name: str, test: str, file: str, spec: JobSpec) -> bool:
    own, rest = test.partition("::")[2].partition(" (copy ")[0], name.partition("::")[2]
    return is_within(file, _path_of(name, spec)) and (not rest or is_within(own, rest))


def _path_of(name: str, spec: JobSpec) -> str:
    return os.path.normpath(os.path.join(spec.root, name.partition("::")[0]))
