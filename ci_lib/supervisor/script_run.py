"""Runs one file as `python FILE`. Its tests become known only when the file starts them."""

from __future__ import annotations

import os
import re
import time
from collections import deque
from dataclasses import replace

from ci_lib.devices import gates
from ci_lib.imports import sources
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.events import Collected
from ci_lib.model.ipc.protocol import Collection, Exited, Script, Task, Test
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, Verdict
from ci_lib.model.scheduling.batches import Batch, is_within, settle
from ci_lib.model.suite import JobSpec
from ci_lib.supervisor.batch_run import BatchRun
from ci_lib.supervisor.context import JobContext
from ci_lib.supervisor.device_pool import HeldDevices
from ci_lib.supervisor.forking.keepers import Keeper, Keepers
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.gangs.judging import judge
from ci_lib.supervisor.gangs.supervision import Supervision

_NO_TESTS = 5  # the exit status of pytest, and of `unittest` from Python 3.12
_NO_MAIN_BLOCK = "defines tests, but `python FILE` starts none of them. Run it without --launch script."


def find_scripts(spec: JobSpec) -> list[Test]:
    """The files that are named, and in each folder those that pytest would collect by default."""
    files = [file for path in spec.suite.tests for file in sources.test_files(_path_of(path, spec))]
    return [Test(os.path.relpath(file, spec.root), file) for file in dict.fromkeys(files)]


def _path_of(name: str, spec: JobSpec) -> str:
    return os.path.normpath(os.path.join(spec.root, name.partition("::")[0]))


class ScriptRun(BatchRun):
    """The batch begins as one case that stands for the file. That gets a verdict if it fails or starts no test."""

    def __init__(
        self,
        job: JobContext,
        keepers: Keepers,
        lease: Lease,
        held: HeldDevices,
        batch: Batch,
        neighbours: set[str] | None,
    ) -> None:
        super().__init__(job, keepers, lease, held, batch, neighbours)
        self._label = os.path.relpath(batch[0].file, job.spec.root)
        self._pending = deque(case for case in batch if case.id != self._label)
        self._first = replace(batch[0], id=self._label, is_repeat=False)
        self._has_begun = self._has_ended = False

    def _is_done(self) -> bool:
        """Until the file's own code has ended, it may start further tests."""
        job = self._job
        self._is_called_off()
        if job.why_stopped and not self._has_begun:
            self._has_begun = True
            job.call_off(self._label)
        return bool(self._has_ended or self._put_off or job.why_stopped or self._time_left(self._first) <= 0)

    async def _borrow_keeper(self) -> Keeper:
        return await self._keepers.for_batch((self._first,), self._lease)

    def _tasks(self, gang: Gang, keeper: Keeper) -> list[Task]:
        job, task = self._job, gang.task()
        script = Script(self._first.file, job.suite.pytest_args, job.spec.seed)
        why_cold = task.why_cold or self._first.why_cold
        task = replace(task, warm_parent=gang.has_warm_children, debug=job.spec.debug)
        return [replace(task, script=script, why_cold=why_cold)]

    async def _work(self, gang: Gang, keeper: Keeper, is_first_session: bool) -> bool:
        """The file may start several suites, one after another."""
        worker, has_tests, self._has_begun = gang.workers[0], False, True
        while True:
            worker.collection = None
            verdict = await self._run_own_code(gang)
            if worker.collection is None or verdict.outcome.is_bad:
                if not (self._starts_again(verdict, gang) or self._is_put_off(self._first, verdict, gang)):
                    self._judge_file(verdict, worker.exit, has_tests)
                return worker.exit is not None
            has_tests = True
            self._take_on(worker.collection)
            if self._pending and self._pending[0].id in worker.collection.by_id:
                if not await self._run_tests(gang, keeper) or self._pending:
                    return False
            await self._finish(gang)

    async def _run_own_code(self, gang: Gang) -> Verdict:
        job, case, started = self._job, self._first, time.monotonic()
        self._ledger.test = case.id
        timeout = min(case.timeout, max(round(self._time_left(case), 1), job.suite.grace))
        step = Supervision(gang, timeout, self._ledger, case.expect_deaths, by_exit_code=True)
        await step.run()
        seconds = round(time.monotonic() - started, 3)
        job.seconds_by_file[case.file] += seconds
        return replace(judge(case, step, self._ledger, gang), seconds=seconds)

    def _adopt(self, local: Collection) -> None:
        """`_take_on` has done it."""

    def _take_on(self, collection: Collection) -> None:
        """Leaves out what an earlier process of this file has collected."""
        job, first = self._job, self._first
        tests = [test for test in collection.tests if self._is_named(test.id) and test.id not in job.adopted]
        problems = [problem for problem in collection.uncollected if problem.id not in job.adopted]
        names = (*(problem.id for problem in problems), *(test.id for test in tests))
        job.adopted.update(names)
        unnamed = (test.id for test in collection.tests if not self._is_named(test.id))
        job.emit(Collected(names, left_out=(*collection.left_out, *unnamed)))
        for problem in problems:
            self._give(joint_verdict(problem.id, [problem.result]))
            self._has_failed |= problem.result.fate is not Fate.SKIPPED
        for test in tests:
            case = settle(test, job.suite)
            case = replace(case, file=first.file, why_cold=first.why_cold, alone=first.alone)
            if case.env != first.env:
                job.warn(
                    f"under --launch script, an override's `env` applies only if it covers all of {self._label}"
                )
            if test.ranks is not None:
                self._give(
                    verdicts.without_result(
                        case.id, "a marked test gets its ranks only without --launch script"
                    )
                )
            elif reason := gates.skip_reason(case, job.machine):
                self._give(verdicts.skipped(case.id, reason))
            else:
                self._pending.append(case)

    def _is_named(self, test: str) -> bool:
        """Whether the suite's paths, and `only`, take the test in."""
        spec, own = self._job.spec, test.partition("::")[2]

        def covers(name: str) -> bool:
            rest = name.partition("::")[2]
            is_in_path = is_within(self._first.file, _path_of(name, spec))
            return is_in_path and (not rest or is_within(own.partition(" (copy ")[0], rest))

        is_in_suite = any(map(covers, spec.suite.tests)) and not any(map(covers, spec.suite.excluded))
        return is_in_suite and (not spec.only or any(map(covers, spec.only)))

    def _judge_file(self, verdict: Verdict, exit: Exited | None, has_tests: bool) -> None:
        self._has_ended = True
        code, source = exit.code if exit else -1, sources.read(self._first.file)
        has_passed = any(one.outcome is Outcome.PASSED for _, one in self._passed.values())
        is_told_already = has_tests and (
            (code == _NO_TESTS and not has_passed) or (code > 0 and self._has_failed)
        )
        if verdict.outcome.is_bad and (not is_told_already or verdict.ranks[0].child):
            self._has_failed = True
            if self._job.takes_retry(self._give_for_file(verdict), self._first.retries):
                self._has_ended = False
                self._repeat_passed()
                return
        elif not has_tests and "__main__" not in source and re.search(r"^\s*def test", source, re.MULTILINE):
            self._job.takes_retry(
                self._give_for_file(verdicts.without_result(self._label, _NO_MAIN_BLOCK)), 0
            )
        elif not has_tests:
            self._give_for_file(verdict)
        elif self._label in self._job.retrying:
            self._give_for_file(verdicts.passed(self._label))
        while self._pending:
            missing = verdicts.without_result(self._pending[0].id, "the file did not start this test again")
            self._settle(self._pending[0], missing, retries=0)

    def _give_for_file(self, verdict: Verdict) -> Verdict:
        self._job.emit(Collected((verdict.test,)))
        return self._give(verdict)
