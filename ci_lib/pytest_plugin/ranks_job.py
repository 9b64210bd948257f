"""The job that runs the marked tests of a plain pytest session. It goes on only while the session asks for events."""

from __future__ import annotations

import contextlib
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ci_lib.execution import local
from ci_lib.execution.cancellation import Cancellation
from ci_lib.linux import atomic
from ci_lib.model.errors import CiLibError
from ci_lib.model.events import FORMAT, Collected, Event, Fault, JobFinished, JobStarted, Printed
from ci_lib.model.handover import Handover, Offered, Settled
from ci_lib.model.hardware import emulation
from ci_lib.model.job_record import JobRecord
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.results.records import Verdict
from ci_lib.model.suite import ANY_RANK, Debug, Suite
from ci_lib.reports.failure_text import printable
from ci_lib.worker.plugins import coverage


class RanksJob:
    def __init__(self, config: pytest.Config, options: Any) -> None:
        """`options` are pytest's, as far as they are known. Call `offer` or `run` next."""
        self._config, self._scratch = config, Path(tempfile.mkdtemp(prefix="ci-lib-ranks-"))
        self._folder: Path | None = None
        self._descriptors: list[int] = []
        seed, chip = random.SystemRandom().randrange(1, 1_000_000), os.environ.get(emulation.VARIABLE, "")
        suite = Suite("pytest", pytest_args=_arguments(config), emulate=chip or None)
        spec = JobSpec(
            suite, str(config.invocation_params.dir), str(self._scratch), seed, says_when_settled=True
        )
        self._spec = self._with_terminal(spec, options)
        rerun = ("ci-lib", "test", "{path}", "--seed", str(seed), *(("--emulate", chip) if chip else ()))
        header = JobStarted(FORMAT, "", suite.name, time.time(), seed=seed, rerun=rerun, emulated=chip)
        self.record = JobRecord(header)
        self.offered: Offered | None = None
        self._events: Generator[Event, None, None] | None = None
        self._settled: set[str] = set()  # files
        self._final: dict[str, Verdict] | None = None
        self._tests: set[str] = set()
        config.add_cleanup(self.close)

    @property
    def has_tests(self) -> bool:
        return bool(self._tests)

    @property
    def folder(self) -> str:
        """Return where the logs are once the job has ended. pytest keeps that folder for a few sessions."""
        if self._folder is None:
            factory = getattr(self._config, "_tmp_path_factory", None)
            self._folder = factory.mktemp("ranks") if factory else self._scratch
        return str(self._folder)

    def offer(self, paths: Sequence[str]) -> Offered | None:
        """Let the job collect. Return nothing if it cannot; pytest will then say why in its own way."""
        handover = Handover(tuple(paths), str(self._scratch / "choice"))
        self._events = self._follow(replace(self._spec, handover=handover))
        self.offered = next((event for event in self._events if isinstance(event, Offered)), None)
        return self.offered

    def run(self, tests: Sequence[str], files: Sequence[str]) -> None:
        self._tests = set(tests)
        self.record.record(Collected(tuple(tests)))
        if self.offered:
            with atomic.replacing(self._scratch / "choice", is_only_writer=True) as draft:
                draft.write(json.dumps(list(tests)).encode())
        else:
            self._events = self._follow(replace(self._spec, only=tuple(tests), files=tuple(files)))

    def verdict_of(self, test: str, file: str) -> Verdict:
        """Wait until the verdict is final. A child that dies late, or a second attempt, may change an earlier one."""
        assert self._events
        while self._final is None:
            if file in self._settled and (attempts := self.record.attempts.get(test)):
                return attempts[-1]
            if next(self._events, None) is None:
                self.finish()
        return self._final[test]

    def finish(self) -> list[Verdict]:
        """Wait for the job's end, and return what has gone wrong outside its tests."""
        if self._final is None:
            for _ in self._events or ():
                pass
            self.record.record(JobFinished(0.0))
            self._final = {verdict.test: verdict for verdict in self.record.verdicts()}
            self.close()
        strays = (verdict for test, verdict in self._final.items() if test not in self._tests)
        return [verdict for verdict in strays if verdict.outcome.is_bad]

    def close(self) -> None:
        """End the job, in whatever state it is."""
        if self._events:
            self._events.close()
        while self._descriptors:
            os.close(self._descriptors.pop())
        if self._scratch.exists() and not (self._tests and self.folder == str(self._scratch)):
            for entry in self._scratch.iterdir() if self._tests else ():
                shutil.move(str(entry), self.folder)
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _follow(self, spec: JobSpec) -> Generator[Event, None, None]:
        try:
            events: Any = local.run_here(sys.executable, spec, Cancellation())
            with contextlib.closing(events):
                for event in events:
                    self._take(event)
                    yield event
        except CiLibError as error:
            self.record.record(Fault(str(error), error.exit_code))

    def _take(self, event: Event) -> None:
        if isinstance(event, Settled):
            self._settled.add(event.file)
        elif isinstance(event, Printed):
            self._show(event)
        else:
            self.record.record(event)

    def _show(self, printed: Printed) -> None:
        """A file's tests are reported together, after they have all run, so each line says whose it is."""
        who = f"{printed.test.rpartition('::')[2] or 'import'}, rank {printed.rank or 0}"
        with _uncaptured(self._config):
            reporter: Any = self._config.pluginmanager.get_plugin("terminalreporter")
            for line in printable(printed.text).splitlines() if reporter else ():
                reporter.write_line(f"[{who}] {line}")
            sys.stdout.flush()

    def _with_terminal(self, spec: JobSpec, options: Any) -> JobSpec:
        is_post_mortem = getattr(options, "usepdb", False)
        is_asked = is_post_mortem or getattr(options, "trace", False)
        with _uncaptured(self._config):
            if not (is_asked or os.isatty(0)):
                return spec
            self._descriptors += (os.dup(0), os.dup(1))
        stdin, stdout = (f"/proc/{os.getpid()}/fd/{fd}" for fd in self._descriptors)
        lent = Debug(ANY_RANK, stdin, stdout, is_post_mortem)
        return replace(spec, debug=lent) if is_asked else replace(spec, terminal=lent)


@contextlib.contextmanager
def _uncaptured(config: pytest.Config) -> Iterator[None]:
    """Give this process its real streams. pytest captures them in a test, and while it loads conftests."""
    manager: Any = config.pluginmanager.get_plugin("capturemanager")
    was_capturing = getattr(manager, "_global_capturing", None) and manager._global_capturing.is_started()
    if manager:
        manager.suspend_global_capture(in_=True)
    try:
        yield
    finally:
        if manager:
            manager.resume_global_capture()
            if not was_capturing:
                manager.suspend_global_capture()


def _arguments(config: pytest.Config) -> tuple[str, ...]:
    """Return this session's command line, without what only this process should do."""
    words = list(config.invocation_params.args)
    words = ["no:vscode_pytest" if word == "vscode_pytest" else str(word) for word in words]
    ini = ["-c", str(config.inipath)] if config.inipath else []
    no_coverage = ["--no-cov"] if coverage.is_measuring(config) else []
    return (*words, "--rootdir", str(config.rootpath), *ini, *no_coverage)
