"""What is known about a job. It is never changed: a step that learns more returns a new `Job`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ci_lib.devices.family import Family
from ci_lib.model.events import Note, Printed
from ci_lib.model.handover import Settled
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.ipc.protocol import Collection
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.results.records import Verdict
from ci_lib.model.suite import Suite
from ci_lib.warm.history import ImportHistory


@dataclass(frozen=True)
class Job:
    spec: JobSpec
    family: Family
    machine: Machine
    scratch: Path
    emit: Callable[[Note | Printed | Settled], None]  # only the dispatcher gives verdicts
    import_history: ImportHistory
    why_cold: str = ""  # if set, every process is a new interpreter
    # The rest is known once the tests have been collected.
    collection: Collection = field(default_factory=Collection)  # of the whole suite
    uncollected: Mapping[str, Verdict] = field(default_factory=dict)  # by file or folder
    ignored: tuple[str, ...] = ()  # files that crash or hang on import
    clashing: frozenset[str] = frozenset()  # files that can be imported only without the others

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
        """Name the modules that every test process has. On the CPU, tests that need torch import it."""
        backend = ("torch", *self.family.plugins) if self.machine.devices else ()
        return () if self.suite.commands else (*backend, *self.suite.preload)

    @property
    def why_children_start_cold(self) -> str:
        measuring = "pytest-cov follows a child only if that starts an interpreter"
        return self.why_cold or (measuring if self.collection.coverage else "")

    @property
    def coverage_parts(self) -> Path:
        return self.scratch / "coverage"

    def warn(self, text: str) -> None:
        """Warn the user. The same text is shown only once."""
        self.emit(Note(text, warning=True))
