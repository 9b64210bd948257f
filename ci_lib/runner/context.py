"""What every part of a running job shares."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ci_lib.model.devices import Machine
from ci_lib.model.events import Event, Note
from ci_lib.model.protocol import Collection
from ci_lib.model.suite import JobSpec, Suite
from ci_lib.runner.families import Family
from ci_lib.runner.port_leases import Ports


@dataclass
class Job:
    spec: JobSpec
    family: Family
    machine: Machine
    emit: Callable[[Event], None]
    scratch: Path
    ports: Ports
    cold: bool
    collection: Collection = field(default_factory=Collection)  # of the whole suite
    adopted: set[str] = field(default_factory=set)  # tests that only their own gang collected
    failures: int = 0
    numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))

    @property
    def suite(self) -> Suite:
        return self.spec.suite

    @property
    def preload(self) -> tuple[str, ...]:
        return () if self.suite.commands else (*self.family.modules, *self.suite.preload)

    @property
    def coverage_parts(self) -> Path:
        return self.scratch / "coverage"

    def warn(self, text: str) -> None:
        self.emit(Note(text, warning=True))
