"""Runs the real dispatcher and scoreboard on gangs that only play a script. It has no process and no clock."""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from ci_lib.devices.cpu.family import FAMILY
from ci_lib.model import batches
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.events import FORMAT, Collected, JobFinished, JobStarted, fault_of
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.ipc.protocol import Test
from ci_lib.model.job_record import JobRecord
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, RankResult
from ci_lib.model.suite import Suite
from ci_lib.supervisor.device_pool import DevicePool
from ci_lib.supervisor.dispatcher import Dispatcher
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.rules import reports
from ci_lib.supervisor.rules.scoreboard import Scoreboard
from ci_lib.supervisor.rules.void_attempts import DEVICE_TAKEN
from ci_lib.warm.history import ImportHistory

TODAY = "2027-01-15"
SECONDS = 10  # that every attempt takes


def failure(test, fate=Fate.FAILED):
    outcome = Outcome.FAILED if fate is Fate.FAILED else Outcome.ERROR
    return verdicts.failure(test, outcome, [RankResult(None, fate, "it broke")])


class FakeLauncher:
    """`plays` has words for each test's attempts, and `gangs` for each gang. The last word of a test repeats.

    A test can pass, skip, fail, crash, stop (fail and end the session), be rerun (by a plugin, and then pass),
    be interrupted, find its device busy, or find that its warm start was stale. A gang can collect
    differently, fail on import, be stuck (fail on import and outlive SIGKILL) or crash at its exit. A script,
    whose name ends in .py, can pass, fail or be stale after its tests.
    """

    def __init__(self, plays, gangs):
        self._plays, self._gangs, self._turns = plays, list(gangs), Counter()
        self.units = []
        self.ran = []  # the tests that each gang began, by their short names
        self._running = set()
        self.together = set()  # the labels of gangs that ran at one time
        self.now = 0.0
        self.has_failed = False

    async def run_gang(self, job, unit, held, standings, report):
        end = await self._live(unit, standings, report)
        report(end)
        if self._is_stuck:
            raise InfrastructureError("SIGKILL did not end it")
        return end, ""

    async def _live(self, unit, standings, report):
        self.units.append(unit)
        self.ran.append(ran := [])
        self._running.add(unit.label)
        await asyncio.sleep(0)  # so that other gangs start meanwhile
        self.together.add(" ".join(sorted(self._running)))
        self._running.remove(unit.label)
        word = self._gangs.pop(0) if self._gangs else "-"
        self._is_stuck = word == "stuck"
        if word == "differs":
            return reports.CollectedDifferently()
        if word in ("import", "stuck"):
            self.has_failed = True
            return reports.ImportFailed(failure("", Fate.ERROR), unit.cases)
        cases, fine = [*unit.cases, *self._adopt(unit, standings, report)], []
        for case in cases:
            if not standings.may_start(case):
                continue
            ran.append(case.id.rpartition("::")[2])
            if end := self._play(case, standings, report, tuple(fine)):
                return end
            if standings.is_due(case.id):
                return reports.Done()
            if not standings.verdict_of(case.id).outcome.is_bad:
                fine.append(case)
        if unit.is_script:
            word = self._next_word(unit.first.id)
            if word == "stale":
                return reports.WarmStartFailed(failure(unit.first.id), "a file has changed", tuple(fine))
            verdict = failure(unit.first.id) if word == "fail" else None
            return reports.ScriptEnded(unit.first, verdict, tuple(fine), ())
        if word == "exit":
            self.has_failed = True
            return reports.CrashedAtExit(failure(f"{unit.label} (exit)", Fate.DIED), tuple(fine))
        return reports.Done()

    async def release(self, file):
        pass

    def _adopt(self, unit, standings, report):
        if not unit.is_script:
            return []
        own = [test for test in self._plays if test.startswith(f"{unit.first.id}::")]
        new = [test for test in own if not standings.is_due(test) and not standings.verdict_of(test)]
        cases = tuple(replace(unit.first, id=test) for test in new)
        report(reports.Adopted(cases, script=unit.first.id))
        return cases

    def _next_word(self, test):
        words = self._plays[test].split()
        self._turns[test] += 1
        return words[min(self._turns[test], len(words)) - 1]

    def _play(self, case, standings, report, earlier):
        word, test = self._next_word(case.id), case.id
        report(reports.Began(case))
        report(reports.TimeSpent(case.file, SECONDS))
        self.now += SECONDS
        if word == "stale" and not case.why_cold:
            return reports.WarmStartFailed(verdicts.passed(test), "a file has changed", earlier)
        if word == "interrupt":
            report(reports.Interrupted(failure(test, Fate.STOPPED)))
            raise InfrastructureError("stopped by SIGINT")
        if word == "busy" and standings.may_be_set_aside(test, DEVICE_TAKEN):
            report(reports.VoidAttempt(failure(test), DEVICE_TAKEN, "its device was busy"))
            return None
        results = {
            "skip": verdicts.skipped(test, "not today"),
            "fail": failure(test),
            "stop": failure(test),
            "busy": failure(test),
            "crash": failure(test, Fate.DIED),
        }
        attempt = reports.Attempt(
            case, results.get(word, verdicts.passed(test)), has_run=True, can_be_retried=True
        )
        self.has_failed |= attempt.verdict.outcome.is_bad
        if word == "rerun":
            attempt = replace(attempt, discarded=(failure(test),))
        report(replace(attempt, stop="a plugin") if word == "stop" else attempt)
        return reports.Unfit() if word == "crash" else None


@dataclass(frozen=True)
class Dispatched:
    record: JobRecord
    launcher: FakeLauncher

    @property
    def gangs(self):
        return " | ".join(" ".join(tests) for tests in self.launcher.ran)

    @property
    def outcomes(self):
        return " ".join(verdict.outcome.value for verdict in self.record.verdicts())

    @property
    def has_run_out_of_time(self):
        return any("used up its limit" in verdict.message for verdict in self.record.verdicts())

    def attempts(self, test):
        return [(verdict.outcome.value, verdict.reason) for verdict in self.record.attempts[test]]

    def set_aside(self, test):
        return [(event.attempt.outcome.value, event.why) for event in self.record.set_aside.get(test, [])]


def dispatch(plays, gangs=(), maxfail=0, repeat=1, until_failure=False, **options):
    """Return what the journal adds up to. `options` are the suite's."""
    suite = Suite("unit", **options)
    spec = JobSpec(suite, "/project", "/results", 0, repeat=repeat, until_failure=until_failure)
    record, launcher = JobRecord(JobStarted(FORMAT, "run", suite.name, 0.0)), FakeLauncher(plays, gangs)
    names = [test for test in plays if suite.launch != "script" or "::" not in test]
    cases = [batches.resolve_case(Test(name, name.partition("::")[0]), suite) for name in names]
    if suite.launch != "script":
        record.record(Collected(tuple(names)))
    job = Job(
        spec, FAMILY, Machine("gloo", uses_devices=False), Path("/none"), record.record, ImportHistory(spec)
    )
    board = Scoreboard(spec, maxfail, record.record, lambda: TODAY)
    pool = DevicePool(FAMILY, (), suite, record.record)
    dispatcher = Dispatcher(job, board, launcher, pool, cores=4, clock=lambda: launcher.now)
    try:
        asyncio.run(dispatcher.run(batches.group(cases, suite.span_files)))
    except InfrastructureError as error:
        record.record(fault_of(error))
    record.record(JobFinished(launcher.now))
    return Dispatched(record, launcher)
