"""The rules of a workflow, the same for a run on this machine and for the report of a fleet."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ci_lib.model.errors import Exit, worst_exit
from ci_lib.model.events import JobStarted
from ci_lib.model.ipc.gang_files import CELL_VARIABLE
from ci_lib.model.job_record import JobRecord
from ci_lib.model.pipeline import Step
from ci_lib.model.suite import CLAIMED_AXES, Cell

_COMMANDS = "step "
# CI_LIB_PYTHON names an interpreter.
_VARIABLES = {**{axis: f"CI_LIB_{axis.upper()}" for axis in CLAIMED_AXES}, "python": "CI_LIB_PYTHON_VERSION"}


@dataclass(frozen=True)
class JobStatus:
    exit_code: int
    may_fail: bool = False
    is_step: bool = False  # it ran a step's commands, and no suite

    @property
    def counts_as(self) -> int:
        """A signal is for the whole command, whichever job it finds."""
        is_forgiven = self.may_fail and self.exit_code != Exit.NOTHING_RAN and self.exit_code <= 128
        return Exit.PASSED if is_forgiven else self.exit_code

    @property
    def is_failure(self) -> bool:
        return self.counts_as not in (Exit.PASSED, Exit.NOTHING_RAN)


def suite_of(step: Step) -> str:
    """In results, a step's commands are a suite with one case."""
    return step.suite or _COMMANDS + step.name


def is_step(header: JobStarted) -> bool:
    """Journals from before `is_step` was recorded show it only by the name."""
    return header.suite.startswith(_COMMANDS) if header.is_step is None else header.is_step


def why_not_run(job: JobRecord) -> str:
    """A job that is refused as a whole has one skipped case, which has the name of its suite."""
    is_refused = list(job.attempts) == [job.header.suite] and job.exit_code() == Exit.NOTHING_RAN
    return job.verdicts()[0].message if is_refused else ""


def exit_code(endings: Sequence[JobStatus], allow_empty: bool = False) -> int:
    """Commands that passed do not make up for suites of which none ran."""
    code = worst_exit(ending.counts_as for ending in endings)
    suites = {ending.exit_code for ending in endings if not ending.is_step}
    if code == Exit.NOTHING_RAN or (code == Exit.PASSED and suites == {Exit.NOTHING_RAN}):
        return int(Exit.PASSED if allow_empty else Exit.NOTHING_RAN)
    return int(code)


def why_held_up(step: Step, culprit: str) -> str:
    """Return why the step does not run, or nothing.

    `culprit` is a failed step among those that it needs, directly or not.
    """
    if step.when == "failure":
        return "" if culprit else "it runs only after a failure"
    return f"it waits for {culprit}, which failed" if culprit and step.when == "success" else ""


def variables_of(cell: Cell | None) -> dict[str, str]:
    """Return the variables that tell a step's commands their cell."""
    if cell is None:
        return {}
    axes = {_VARIABLES.get(axis, axis): text for axis, text in cell.axes.items()}
    return {CELL_VARIABLE: cell.id, **axes}


def with_needed_commands(steps: Sequence[Step], names: Collection[str]) -> set[str]:
    """Return these steps, and the commands that they wait for, which may make their inputs."""
    needed = set(names)
    for step in reversed(steps):
        if step.name in needed:
            needed.update(step.needs)
    return {*names, *(step.name for step in steps if step.run and step.name in needed)}
