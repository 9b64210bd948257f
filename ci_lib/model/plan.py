"""What a pipeline would run, and why the rest would not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ci_lib.model.hardware import emulation
from ci_lib.model.pipeline import Cluster, HostedSuite, Image, Runner, Step
from ci_lib.model.suite import Cell


@dataclass(frozen=True)
class PlannedJob:
    """One suite in one cell, or with no cell named."""

    hosted: HostedSuite
    cell: Cell | None = None
    matrix: str = ""
    image: Image | None = None  # with the cell's axes in place of its placeholders
    runner: Runner | None = None  # the smallest that fits
    reason: str = ""  # why it does not run, as when the suite's gates are shut in this cell
    cluster: Cluster | None = None  # of a suite with several nodes

    @property
    def suite(self) -> str:
        return self.hosted.name

    @property
    def runs(self) -> bool:
        return not self.reason

    @property
    def cell_id(self) -> str:
        if self.cell:
            return self.cell.id
        return emulation.cell_id(self.emulated) if self.emulated else ""

    @property
    def emulated(self) -> str:
        """Return the kind of its chips, if they are emulated."""
        return self.hosted.suite.emulate or ""

    @property
    def axes(self) -> dict[str, str]:
        return self.cell.axes if self.cell else {}


@dataclass(frozen=True)
class PlannedStep:
    step: Step
    jobs: tuple[PlannedJob, ...] = ()  # of its suite
    commands: tuple[PlannedJob, ...] = ()  # its commands count as a suite, with a job in each cell

    @property
    def all_jobs(self) -> tuple[PlannedJob, ...]:
        return (*self.jobs, *self.commands)

    def awaited_by(self, job: PlannedJob) -> tuple[PlannedJob, ...]:
        """Return the jobs of this step that `job` waits for.

        A test in `cann=9, device=A2` waits only for the commands of `cann=9`. If no cell matches, it waits for all.
        """
        own = tuple(other for other in self.commands if other.axes.items() <= job.axes.items())
        return own or self.all_jobs


@dataclass(frozen=True)
class Plan:
    """Steps in an order that they can run in. Outside a workflow, each suite and matrix is a step."""

    steps: tuple[PlannedStep, ...]
    workflow: str = ""
    allow_empty: bool = False
    warnings: tuple[str, ...] = field(default=(), compare=False)  # the pipeline's own included

    @property
    def jobs(self) -> tuple[PlannedJob, ...]:
        return tuple(job for planned in self.steps for job in planned.jobs)

    @property
    def all_jobs(self) -> tuple[PlannedJob, ...]:
        return tuple(job for planned in self.steps for job in planned.all_jobs)

    def cells_named_by(self, choices: Sequence[str]) -> frozenset[str]:
        """Return the cells that `--cell` singles out: by their ids, or by axes that leave only one."""
        cells = frozenset(job.cell_id for job in self.jobs)
        return cells if choices and len(cells) == 1 else frozenset(choices)
