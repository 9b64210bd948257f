"""The one place that decides what counts and what runs again: retries, rounds, xfail, quarantine, --maxfail.

A test is *due* while it is owed an attempt. Every rerun makes a test due, with a reason that the journal
and JUnit show beside the attempt. `verdicts.after` says what a new attempt may replace.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ci_lib.model import batches
from ci_lib.model.batches import Batch, Case
from ci_lib.model.events import Collected, Event, Note, SetAside, Started
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Outcome, Phase, Verdict
from ci_lib.supervisor.rules import reports
from ci_lib.supervisor.rules.reports import Attempt, GangEnd, Progress
from ci_lib.supervisor.rules.rounds import RoundTotals
from ci_lib.supervisor.rules.void_attempts import Reason

_REPLAYED = "it ran again for what it leaves to the later tests of its file"
_FAILED_AFTER_TESTS = "its process failed after its tests, and a retry runs them all"


@dataclass
class _Round:
    """Each round of `--repeat` starts with none of this."""

    verdicts: dict[str, Verdict] = field(default_factory=dict)  # the one that counts on each test, in brief
    due: dict[str, str] = field(default_factory=dict)  # with the reason, unless it is the first attempt
    retrying: dict[str, Verdict] = field(default_factory=dict)  # failures that may yet be replaced
    retries_used: Counter[str] = field(default_factory=Counter)
    void_attempts: Counter[tuple[str, Reason]] = field(default_factory=Counter)
    replays: set[str] = field(default_factory=set)  # due only for what they leave to later tests
    scripts_with_tests: set[str] = field(default_factory=set)
    seconds_by_file: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class Scoreboard:
    def __init__(
        self, spec: JobSpec, maxfail: int, emit: Callable[[Event], None], today: Callable[[], str]
    ) -> None:
        """`today` gives the date as YYYY-MM-DD, for quarantines."""
        self._spec, self._maxfail, self._emit, self._today = spec, maxfail, emit, today
        self._round = _Round()
        self._totals: RoundTotals | None = None  # while tests run in rounds
        self._failures = 0
        self._stop = ""
        self._given: list[Verdict] = []  # by the call that is being answered
        self.verdicts: dict[str, Verdict] = {}  # the job's last word on each test, in brief

    # Questions

    @property
    def why_stopped(self) -> str:
        return self._stop or ("--maxfail" if 0 < self._maxfail <= self._failures else "")

    def time_left(self, case: Case) -> float:
        return (self._spec.suite.file_timeout or math.inf) - self._round.seconds_by_file[case.file]

    def may_start(self, case: Case) -> bool:
        return not self.why_stopped and self.time_left(case) > 0

    def is_due(self, test: str) -> bool:
        return test in self._round.due

    def may_be_set_aside(self, test: str, reason: Reason) -> bool:
        return self._round.void_attempts[test, reason] < reason.most_attempts

    def awaits_retry(self, test: str) -> bool:
        return test in self._round.retrying

    def verdict_of(self, test: str) -> Verdict | None:
        return self._round.verdicts.get(test)

    # Rounds. A job without `--repeat` has one.

    def begin_round(self) -> None:
        self._round = _Round()
        if self._spec.repeat > 1:
            self._totals = self._totals or RoundTotals()
            self._totals.begin_round()

    def end_round(self) -> bool:
        """Return whether another round follows."""
        totals, spec = self._totals, self._spec
        if totals is None:
            return False
        self._emit(Note(f"round {totals.round} of {spec.repeat}: {totals.failures} failed so far"))
        has_failed_enough = spec.until_failure and totals.failures > 0
        return totals.round < spec.repeat and not self.why_stopped and not has_failed_enough

    def end_rounds(self) -> None:
        """Give each test that has run in rounds one verdict on all its runs, even if the job was cut short."""
        totals, self._totals = self._totals, None
        for verdict in totals.verdicts() if totals else ():
            self.verdicts[verdict.test] = verdicts.brief(verdict)
            self._emit(verdict)

    # What has happened

    def expect(self, cases: Iterable[Case]) -> None:
        """Make the tests due for their first attempt."""
        self._round.due.update(dict.fromkeys((case.id for case in cases), ""))

    def mark_not_run(self, cases: Iterable[Case]) -> list[Verdict]:
        """Settle the tests that are due and may no longer start. Return the verdicts that this gave."""
        state, self._given = self._round, []
        for case in cases:
            if not self.is_due(case.id) or self.may_start(case):
                continue
            # A test that has a verdict keeps it, and loses only its rerun.
            is_owed = case.id not in state.verdicts and case.id not in state.scripts_with_tests
            if is_owed and self.why_stopped:
                self._emit(Collected((case.id,), left_out=(case.id,)))
                self._publish(verdicts.skipped(case.id, f"not run, because of {self.why_stopped}"))
            elif is_owed:
                limit = f"{self._spec.suite.file_timeout:g} s"
                why = f"not run: its file had used up its limit of {limit}"
                self._give(verdicts.without_result(case.id, why))
            state.due.pop(case.id, None)
        return self._given

    def record(self, report: Progress | GangEnd) -> list[Verdict]:
        """Take in what a gang has reported. Return the verdicts that this gave, in brief."""
        state, self._given = self._round, []
        if isinstance(report, reports.Began) and report.case.id not in state.replays:
            self._emit(Started(report.case.id))
        elif isinstance(report, Attempt):
            self._record_attempt(report)
        elif isinstance(report, reports.VoidAttempt):
            state.void_attempts[report.verdict.test, report.reason] += 1
            self._emit(Note(f"{report.verdict.test} starts again: {report.why}"))
            self._set_aside(report.verdict, report.why)
        elif isinstance(report, reports.Interrupted) and report.verdict.test not in state.replays:
            self._give(report.verdict)
        elif isinstance(report, reports.FailedLater):
            self._record_late_failure(report.verdict)
        elif isinstance(report, reports.FailedOutside):
            self._add_case(report.verdict)
        elif isinstance(report, reports.Adopted):
            self._emit(Collected(tuple(case.id for case in report.cases), left_out=report.left_out))
            self.expect(report.cases)
            state.scripts_with_tests.update([report.script] if report.script else [])
        elif isinstance(report, reports.TimeSpent):
            state.seconds_by_file[report.file] += report.seconds
        elif isinstance(report, reports.ImportFailed):
            self._record_failed_import(report)
        elif isinstance(report, reports.WarmStartFailed):
            self._record_failed_warm_start(report)
        elif isinstance(report, reports.CrashedAtExit):
            self._record_crash_at_exit(report)
        elif isinstance(report, reports.ScriptEnded):
            self._record_end_of_script(report)
        return self._given

    def _record_attempt(self, attempt: Attempt) -> None:
        state, case = self._round, attempt.case
        verdict = self._with_xfail(case, attempt.verdict) if attempt.has_run else attempt.verdict
        self._stop = self._stop or attempt.stop
        if case.id in state.replays:
            self._record_replay(verdict)
            return
        for failure in attempt.discarded:
            self._await_retry(self._give(failure), "a plugin ran it again")
        verdict = self._give(verdict)
        if verdict.outcome.is_bad:
            self._retry_or_count(
                verdict, case.retries + attempt.plugin_retries if attempt.can_be_retried else 0
            )

    def _record_replay(self, verdict: Verdict) -> None:
        """Keep the test's earlier verdict, unless the replay has failed: no failure is ever dropped."""
        state = self._round
        state.replays.remove(verdict.test)
        if verdict.outcome.is_bad:
            self._set_aside(state.verdicts[verdict.test], _REPLAYED)
            self._retry_or_count(self._give(verdict), allowed=0)
        else:
            del state.due[verdict.test]
            self._emit(SetAside(verdict, _REPLAYED))

    def _record_late_failure(self, failure: Verdict) -> None:
        if self.is_due(failure.test) and failure.test not in self._round.replays:
            self._emit(SetAside(failure, _FAILED_AFTER_TESTS))  # the retry is owed still
        else:
            self._give(failure)

    def _record_failed_import(self, end: reports.ImportFailed) -> None:
        """Fail every test, since a new gang would fare no better, except on a retry."""
        for case in end.cases:
            verdict = verdicts.in_phase(Phase.IMPORT, end.verdict, case.id)
            self._record_attempt(Attempt(case, verdict, can_be_retried=True))
            if self.is_due(case.id):
                break

    def _record_failed_warm_start(self, end: reports.WarmStartFailed) -> None:
        self._warn(
            f"{end.verdict.test} runs again, cold, since a warm start may have changed its result: {end.why}"
        )
        self._set_aside(end.verdict, f"a warm start did not hold: {end.why}")
        self._round.replays.update(case.id for case in end.earlier)
        self.expect(end.earlier)

    def _record_crash_at_exit(self, end: reports.CrashedAtExit) -> None:
        """Any of the gang's tests may have caused it, so a retry runs them all. The last one takes the blame."""
        state = self._round
        passed = [case for case in end.earlier if state.verdicts[case.id].outcome is Outcome.PASSED]
        if not passed or not self._has_retry(passed[-1].id, passed[-1].retries):
            self._add_case(end.verdict)
            return
        last = passed[-1]
        failure = self._give(replace(end.verdict, test=last.id, seconds=state.verdicts[last.id].seconds))
        self._retry_or_count(failure, last.retries)
        for case in passed:  # a skip of any of them must not hide the crash
            state.retrying[case.id] = replace(end.verdict, test=case.id)
        self._run_again(end.earlier)

    def _record_end_of_script(self, end: reports.ScriptEnded) -> None:
        script, verdict = end.script, end.verdict
        if verdict is None and self.awaits_retry(script.id):
            verdict = verdicts.passed(script.id)
        if verdict is None:
            del self._round.due[script.id]
        else:
            self._emit(Collected((script.id,)))
            if (counted := self._give(verdict)).outcome.is_bad:
                self._retry_or_count(counted, script.retries)
        if self.is_due(script.id):
            self._run_again(end.earlier)
            return
        for case in end.waiting:
            missing = verdicts.without_result(case.id, "the file did not start this test again")
            self._record_attempt(Attempt(case, missing))

    # The steps that those share

    def _give(self, verdict: Verdict) -> Verdict:
        """Record a verdict, and return what counts. It follows a failure, and corrects any other verdict."""
        state, test = self._round, verdict.test
        last = state.verdicts.get(test)
        verdict = replace(verdict, reason=state.due.pop(test, last.reason if last else ""))
        if last:
            verdict = replace(verdict, attempt=last.attempt + last.outcome.is_bad)
            verdict = verdicts.after(state.retrying.pop(test, None), verdict)
        state.verdicts[test] = verdicts.brief(verdict)
        if not self._totals:
            self.verdicts[test] = state.verdicts[test]
        self._given.append(state.verdicts[test])
        quarantine = self._quarantine_of(test)
        self._publish(verdicts.quarantined(verdict, quarantine) if quarantine else verdict)
        return verdict

    def _add_case(self, verdict: Verdict) -> None:
        self._emit(Collected((verdict.test,)))
        self._given.append(verdicts.brief(verdict))
        self._publish(verdict)

    def _publish(self, verdict: Verdict) -> None:
        if self._totals:
            self._totals.add(verdict)
            self._emit(SetAside(verdict, f"it is the result of round {self._totals.round} alone"))
        else:
            self._emit(verdict)

    def _set_aside(self, verdict: Verdict, why: str) -> None:
        """Journal an attempt that does not count, and make its test due."""
        due = self._round.due
        self._emit(SetAside(replace(verdict, reason=due.get(verdict.test) or verdict.reason), why))
        due[verdict.test] = why
        self._round.scripts_with_tests.discard(verdict.test)  # a script owes a result again

    def _run_again(self, cases: Batch) -> None:
        for case in cases:
            if not (verdict := self._round.verdicts[case.id]).outcome.is_bad:
                self._set_aside(verdict, _FAILED_AFTER_TESTS)

    def _has_retry(self, test: str, allowed: int) -> bool:
        return not self._stop and self._round.retries_used[test] < allowed

    def _retry_or_count(self, failure: Verdict, allowed: int) -> None:
        """Retry a failure, or else count it for `--maxfail`."""
        used, test = self._round.retries_used, failure.test
        if self._has_retry(test, allowed):
            used[test] += 1
            self._await_retry(failure, f"retry {used[test]} of {allowed}")
        elif not self._quarantine_of(test):
            self._failures += 1

    def _await_retry(self, failure: Verdict, why: str) -> None:
        self._round.retrying[failure.test] = failure
        self._round.due[failure.test] = why

    def _with_xfail(self, case: Case, verdict: Verdict) -> Verdict:
        if case.xfail is None:
            return verdict
        if verdict.outcome is Outcome.PASSED:
            self._warn(f"{case.id} passed, although an override expects it to fail: {case.xfail}")
        return verdicts.excused(verdict, case.xfail)

    def _quarantine_of(self, test: str) -> str:
        for override in self._spec.suite.overrides:
            if not override.quarantine or not batches.matches(override, test):
                continue
            if self._today() <= override.until:
                return f"until {override.until} ({override.quarantine})"
            self._warn(
                f"the quarantine of {override.pattern!r} ended on {override.until}, so its failures count"
            )
        return ""

    def _warn(self, text: str) -> None:
        self._emit(Note(text, warning=True))
