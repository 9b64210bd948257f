"""What every part of a running job shares."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ci_lib.devices.family import Family
from ci_lib.model.events import Collected, Event, Note, SetAside
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.ipc.protocol import Collection
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Verdict
from ci_lib.model.scheduling import batches
from ci_lib.model.suite import JobSpec, Suite
from ci_lib.ports.leases import Ports
from ci_lib.warm.learning import Learning

if TYPE_CHECKING:
    from ci_lib.supervisor.nodes.peers import Peers


@dataclass
class JobContext:
    spec: JobSpec
    family: Family
    machine: Machine
    emit: Callable[[Event], None]
    scratch: Path
    ports: Ports
    learning: Learning
    why_cold: str  # if set, every process is a new interpreter
    collection: Collection = field(default_factory=Collection)  # of the whole suite
    ignored: tuple[str, ...] = ()  # files that crash or hang on import
    clashing: set[str] = field(default_factory=set)  # files that can be imported only without the others
    adopted: set[str] = field(default_factory=set)  # tests that only their own gang collected
    verdicts: dict[str, Verdict] = field(default_factory=dict)  # the last one on each test
    retrying: dict[str, Verdict] = field(default_factory=dict)  # failures that may yet be replaced
    reasons: dict[str, str] = field(default_factory=dict)  # why a test's next attempt takes place
    retries_used: Counter[str] = field(default_factory=Counter)
    failures: int = 0
    stop: str = ""  # why no further test is to start
    seconds_by_file: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    collection_seconds: list[float] = field(default_factory=list)  # of each session but the first
    worker_outputs: list[str] = field(default_factory=list)  # of xdist's workers, as JSON
    changed_state: set[str] = field(default_factory=set)  # of the project's plugins
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    peers: Peers | None = None  # the other nodes, if this is node 0 of several
    _warned: set[str] = field(default_factory=set)

    @property
    def suite(self) -> Suite:
        return self.spec.suite

    @property
    def cwd(self) -> str:
        return os.path.realpath(os.path.join(self.spec.root, self.suite.cwd))

    @property
    def node(self) -> int:
        return self.spec.nodes.index if self.spec.nodes else 0

    @property
    def required(self) -> tuple[str, ...]:
        """The modules that every test process has. On the CPU, tests that need torch import it."""
        backend = ("torch", *self.family.plugins) if self.machine.devices else ()
        return () if self.suite.commands else (*backend, *self.suite.preload)

    @property
    def why_children_start_cold(self) -> str:
        measuring = "pytest-cov follows a child only if that starts an interpreter"
        return self.why_cold or (measuring if self.collection.coverage else "")

    @property
    def why_stopped(self) -> str:
        return self.stop or ("--maxfail" if 0 < self.collection.maxfail <= self.failures else "")

    @property
    def coverage_parts(self) -> Path:
        return self.scratch / "coverage"

    def give(self, verdict: Verdict) -> Verdict:
        """It follows a failure as the next attempt, and corrects any other verdict. Returns what counts."""
        last = self.verdicts.get(verdict.test)
        verdict = replace(verdict, reason=self.reasons.pop(verdict.test, last.reason if last else ""))
        if last:
            verdict = replace(verdict, attempt=last.attempt + last.outcome.is_bad)
            verdict = verdicts.after(self.retrying.pop(verdict.test, None), verdict)
        self.verdicts[verdict.test] = verdicts.brief(verdict)
        why = self._quarantine_of(verdict.test)
        self.emit(verdicts.quarantined(verdict, why) if why else verdict)
        return verdict

    def set_aside(self, verdict: Verdict, why: str) -> None:
        """Records an attempt that does not count, and why the test runs again."""
        self.emit(SetAside(replace(verdict, reason=self.reasons.get(verdict.test, verdict.reason)), why))
        self.reasons[verdict.test] = why

    def _quarantine_of(self, test: str) -> str:
        for override in (
            one for one in self.suite.overrides if one.quarantine and batches.matches(one, test)
        ):
            if time.strftime("%Y-%m-%d", time.gmtime()) <= override.until:
                return f"until {override.until} ({override.quarantine})"
            self.warn(
                f"the quarantine of {override.pattern!r} ended on {override.until}, so its failures count"
            )
        return ""

    def takes_retry(self, failure: Verdict, allowed: int) -> bool:
        """For a failure that has just been given. If it is not to be retried, it counts for `--maxfail`."""
        if self.stop or self.retries_used[failure.test] >= allowed:
            self.failures += not self._quarantine_of(failure.test)
            return False
        self.retries_used[failure.test] += 1
        self.retrying[failure.test] = failure
        self.reasons[failure.test] = f"retry {self.retries_used[failure.test]} of {allowed}"
        return True

    def add_case(self, verdict: Verdict) -> None:
        """For what went wrong outside the tests."""
        self.emit(Collected((verdict.test,)))
        self.emit(verdict)

    def call_off(self, test: str) -> None:
        if test not in self.verdicts:  # or else only its retry is called off
            self.emit(Collected((test,), left_out=(test,)))
            self.emit(verdicts.skipped(test, f"not run, because of {self.why_stopped}"))

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.emit(Note(text, warning=True))
