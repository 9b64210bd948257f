"""Hands marked tests to the supervisor, a file at a time, and reports its verdicts as pytest's own."""

from __future__ import annotations

import random
import sys
import tempfile
import time
from collections.abc import Generator, Mapping
from dataclasses import replace
from typing import Any

import pytest
from _pytest.junitxml import xml_key

from ci_lib.execution import local
from ci_lib.execution.cancellation import Cancellation
from ci_lib.model.errors import CiLibError
from ci_lib.model.events import FORMAT, Collected, Fault, JobFinished, JobStarted
from ci_lib.model.ipc.protocol import Test
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.suite import JobSpec, Suite
from ci_lib.reports.failure_text import account, outputs, printable
from ci_lib.worker.plugins import coverage


class Delegate:
    def __init__(self, tests: Mapping[pytest.Item, Test]) -> None:
        self._marked = {item: test for item, test in tests.items() if test.ranks is not None}
        self._verdicts: dict[str, tuple[Verdict, JobRecord, str]] = {}
        self._suite_properties: set[tuple[str, ...]] = set()
        for item in self._marked:
            # The ranks run the test and its fixtures; this process must run neither.
            item.setup = item.teardown = item.runtest = lambda: None  # type: ignore[method-assign]

    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if item in self._marked and item.nodeid not in self._verdicts:
            # An xdist worker does not know which other tests will be its own.
            alone = hasattr(item.config, "workerinput")
            same_file = (other for other in self._marked if other.path == item.path and not alone)
            self._run(item, [item.nodeid, *(other.nodeid for other in same_file if other is not item)])

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        """This hook is outermost, so that it overrules pytest's own reading of `xfail`, which would cover a crash."""
        report = (yield).get_result()
        if report.when != "call" or item.nodeid not in self._verdicts:
            return
        verdict, job, folder = self._verdicts.pop(item.nodeid)
        report.__dict__.pop("wasxfail", None)
        report.outcome, report.longrepr, report.duration = "passed", None, verdict.seconds
        item.user_properties.extend(verdict.properties.items())
        self._record_for_suite(verdict, item.config)
        if verdict.outcome.is_bad:
            report.outcome, report.longrepr = "failed", printable(account(verdict, job))
            if output := outputs(verdict, folder):
                report.sections.append(("Output of the ranks", printable(output)))
        elif verdict.outcome is not Outcome.PASSED:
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

    def _run(self, item: pytest.Item, tests: list[str]) -> None:
        config, seed = item.config, random.SystemRandom().randrange(1, 1_000_000)
        factory = getattr(config, "_tmp_path_factory", None)
        folder = str(factory.mktemp("ranks")) if factory else tempfile.mkdtemp()
        suite = Suite("pytest", pytest_args=_options(config))
        root, files = str(config.invocation_params.dir), (str(item.path),)
        spec = JobSpec(suite, root, folder, seed, only=tuple(tests), files=files)
        rerun = ("ci-lib", "test", "{path}", "--seed", str(seed))
        job = JobRecord(JobStarted(FORMAT, "", suite.name, time.time(), seed=seed, rerun=rerun))
        job.record(Collected(tuple(tests)))
        try:
            for event in local.run_here(sys.executable, spec, Cancellation()):
                job.record(event)
        except CiLibError as error:
            job.record(Fault(str(error), error.exit_code))
        job.record(JobFinished(0.0))
        verdicts = {verdict.test: verdict for verdict in job.verdicts()}
        self._verdicts.update({test: (verdicts.pop(test), job, folder) for test in tests})
        # What went wrong outside any test still has to fail one.
        for stray in (verdict for verdict in verdicts.values() if verdict.outcome.is_bad):
            self._verdicts[item.nodeid] = (
                replace(stray, message=f"{stray.test}: {stray.message}"),
                job,
                folder,
            )


def _options(config: pytest.Config) -> tuple[str, ...]:
    """Return this session's command line, without what only this process should do."""
    words = list(config.invocation_params.args)
    words = ["no:vscode_pytest" if word == "vscode_pytest" else word for word in words]
    ini = ["-c", str(config.inipath)] if config.inipath else []
    no_coverage = ["--no-cov"] if coverage.is_measuring(config) else []
    return (*words, "--rootdir", str(config.rootpath), *ini, *no_coverage)
