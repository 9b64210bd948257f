"""Hands a session's marked tests to one job, and reports its verdicts as pytest's own."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pytest
from _pytest.junitxml import xml_key

from ci_lib.model.results import memory
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.pytest_plugin.ranks_job import RanksJob
from ci_lib.reports.failure_text import account, outputs, printable


class Delegate:
    def __init__(self, marked: Sequence[pytest.Item], job: RanksJob | None) -> None:
        """`job` has collected already, and waits for its tests."""
        self._marked, self._job = dict.fromkeys(marked), job
        self._last = marked[-1] if marked else None
        self._verdict: Verdict | None = None  # on the test that is being reported
        self._suite_properties: set[tuple[str, ...]] = set()
        self._warnings: dict[str, None] = {}
        for item in marked:
            # The ranks run the test and its fixtures; this process must run neither.
            item.setup = item.teardown = item.runtest = lambda: None  # type: ignore[method-assign]
        offered = {test.id for test in job.offered.tests} if job and job.offered else set()
        if job and not (marked and offered.issuperset(item.nodeid for item in marked)):
            job.close()
            self._job = None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        """A test of this process must not run beside the ranks, whose devices and files it may use."""
        if item not in self._marked and self._job and self._job.has_tests:
            self._job.finish()
        yield

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self, item: pytest.Item) -> bool | None:
        """The job keeps each test's limit. Here, one test waits for many."""
        return True if item in self._marked else None

    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if item not in self._marked:
            return
        job = self._job = self._job or RanksJob(item.config, item.config.option)
        if not job.has_tests:
            items = [item] if _is_xdist_worker(item) else list(self._marked)
            job.run([test.nodeid for test in items], list(dict.fromkeys(str(test.path) for test in items)))
        self._verdict = job.verdict_of(item.nodeid, str(item.path))

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        """This hook is outermost, so that it overrules pytest's own reading of `xfail`, which would cover a crash."""
        report, job = (yield).get_result(), self._job
        if job and self._verdict and report.when == "call":
            verdict, self._verdict = self._verdict, None
            self._report(verdict, job, report, item)
        elif (
            job
            and job.has_tests
            and report.when == "teardown"
            and (item is self._last or _is_xdist_worker(item))
        ):
            self._job = None if _is_xdist_worker(item) else job  # a plugin may report this test again
            # What went wrong outside any test still has to fail one.
            if strays := [replace(stray, message=f"{stray.test}: {stray.message}") for stray in job.finish()]:
                _fail(report, strays, job)

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if self._warnings and not config.getoption("disable_warnings", False):
            terminalreporter.section("warnings from the ranks", yellow=True)
            terminalreporter.line(printable("\n".join(self._warnings)))

    def _report(self, verdict: Verdict, job: RanksJob, report: Any, item: pytest.Item) -> None:
        report.__dict__.pop("wasxfail", None)
        report.outcome, report.longrepr, report.duration = "passed", None, verdict.seconds
        item.user_properties.extend((*verdict.properties.items(), *memory.as_properties(verdict.memory)))
        self._record_for_suite(verdict, item.config)
        self._warnings.update(
            dict.fromkeys((*(job.offered.warnings if job.offered else ()), *verdict.warnings))
        )
        if verdict.outcome.is_bad:
            _fail(report, [verdict], job)
        elif verdict.outcome is Outcome.PASSED:
            _add_output(report, verdict, job)
        else:
            report.outcome = "skipped"
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, verdict.message)
            if verdict.outcome is Outcome.XFAILED:
                report.wasxfail = verdict.message

    def _record_for_suite(self, verdict: Verdict, config: pytest.Config) -> None:
        junit = config.stash.get(xml_key, None)
        for pair in verdict.suite_properties:
            if junit and pair not in self._suite_properties:
                self._suite_properties.add(pair)
                junit.add_global_property(*pair)


def _is_xdist_worker(item: pytest.Item) -> bool:
    """It does not know which other tests will be its own, so each has a job to itself."""
    return hasattr(item.config, "workerinput")


def _fail(report: Any, verdicts: Sequence[Verdict], job: RanksJob) -> None:
    report.__dict__.pop("wasxfail", None)
    report.outcome = "failed"
    report.longrepr = printable("\n\n".join(account(verdict, job.record) for verdict in verdicts))
    for verdict in verdicts:
        _add_output(report, verdict, job)


def _add_output(report: Any, verdict: Verdict, job: RanksJob) -> None:
    """pytest's --show-capture goes by the words in the title."""
    if verdict.ranks and (output := outputs(verdict, job.folder)):
        report.sections.append(("Output of the ranks (stdout and stderr)", printable(output)))
