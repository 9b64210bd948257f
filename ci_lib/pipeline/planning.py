"""From a pipeline and a request to jobs. Nothing here looks at the machine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ci_lib.devices import families, names
from ci_lib.devices.gates import cell_refusal
from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.gates import Gate
from ci_lib.model.pipeline import HostedSuite, Image, Pipeline, Runner, Step
from ci_lib.model.plan import Job, Plan, PlannedStep
from ci_lib.model.suite import Cell
from ci_lib.model.workflows import with_needed_commands
from ci_lib.pipeline import axes

MAX_JOBS = 20_000


def plan(
    pipeline: Pipeline, name: str | None = None, matrix: str | None = None, cells: Sequence[str] = ()
) -> Plan:
    """The jobs of a suite or a workflow; without a name, of every suite.

    `matrix` gives a suite its cells, and narrows a workflow. Each of `cells` is an id or a choice such as
    `cann=9.0.0,device=A2`, and a job stays if any of them takes its cell.
    """
    if matrix is not None and matrix not in pipeline.matrices:
        raise UsageError(f"Unknown matrix {matrix!r}. {suggest(matrix, pipeline.matrices)}")
    steps = _steps(pipeline, name, matrix, any_matrix=bool(cells))
    total = sum(len(pipeline.matrices[step.matrix].cells) if step.matrix else 1 for step in steps)
    if total > MAX_JOBS:
        raise UsageError(
            f"This plan has {total:,} jobs, and the limit is {MAX_JOBS:,}. Use smaller matrices."
        )
    chosen = _chosen(pipeline, steps, cells) if cells else None
    planned = list(_planned(pipeline, steps, chosen))
    if name in pipeline.workflows and (matrix or cells):
        planned = _narrowed(planned, matrix)
    workflow = name if name in pipeline.workflows else ""
    return Plan(tuple(planned), workflow or "", (*pipeline.warnings, *_warnings(planned)))


def default_job(pipeline: Pipeline, suite: str, device: str) -> Job:
    """The job of a suite that has a `default`, on a machine with this device."""
    hosted = pipeline.suites[suite]
    assert hosted.default is not None
    point = axes.completed({**hosted.default.axes, "device": device})
    return _job(hosted, Cell(axes.cell_id(point), point), "", hosted.default.image, runner=None)


def _steps(pipeline: Pipeline, name: str | None, matrix: str | None, any_matrix: bool) -> list[Step]:
    if name in pipeline.workflows:
        return list(pipeline.workflows[name].steps)
    if name is not None and name not in pipeline.suites:
        known = [*pipeline.suites, *pipeline.workflows]
        raise UsageError(f"Unknown suite or workflow {name!r}. {suggest(name, known)}")
    used: dict[str, list[str]] = {}
    for workflow in pipeline.workflows.values():
        for step in workflow.steps:
            used.setdefault(step.suite, []).append(step.matrix)

    def matrices(suite: str) -> list[str]:
        if matrix:
            return [matrix]
        if any_matrix:
            return list(pipeline.matrices)
        return [""] if name else list(dict.fromkeys(used.get(suite, [""])))

    suites = [name] if name else pipeline.suites
    return [Step(suite, suite=suite, matrix=one) for suite in suites for one in matrices(suite)]


def _chosen(pipeline: Pipeline, steps: Sequence[Step], requests: Sequence[str]) -> set[str]:
    names = dict.fromkeys(step.matrix for step in steps if step.matrix)
    cells = {cell.id: cell.axes for name in names for cell in pipeline.matrices[name].cells}
    if not cells:
        raise UsageError("There are no cells to choose from, since no matrix applies. Drop --cell.")
    chosen = set()
    for request in requests:
        if "=" in request:
            chosen |= _chosen_by_axis(request, cells)
        elif request in cells:
            chosen.add(request)
        else:
            raise UsageError(f"Unknown cell {request!r}. {suggest(request, list(cells)[:500])}")
    return chosen


def _chosen_by_axis(request: str, cells: dict[str, dict[str, str]]) -> set[str]:
    choices: dict[str, list[str]] = {}
    for term in request.split(","):
        axis, equals, value = (part.strip() for part in term.partition("="))
        values = {point[axis] for point in cells.values() if axis in point}
        if not equals:
            raise UsageError(f"Cannot read {term!r}. Choose cells like cann=9.0.0,device=A2.")
        if not values:
            known = {known for point in cells.values() for known in point}
            raise UsageError(f"No cell has the axis {axis!r}. {suggest(axis, known)}")
        wanted = axes.spell(axis, value)
        if not any(axes.covers(axis, wanted, one) for one in values):
            raise UsageError(f"No cell has {axis}={value}. Choose from: {', '.join(sorted(values))}.")
        choices.setdefault(axis, []).append(wanted)
    chosen = {name for name, point in cells.items() if axes.among(choices, point)}
    if not chosen:
        raise UsageError(f"No cell has all of {request}. `ci-lib plan` shows the cells that there are.")
    return chosen


def _planned(pipeline: Pipeline, steps: Sequence[Step], chosen: set[str] | None) -> Iterator[PlannedStep]:
    devices = {cell.axes.get("device") for matrix in pipeline.matrices.values() for cell in matrix.cells}
    runners = {device: _runner_for(device or names.CPU, pipeline.runners) for device in devices}
    seen: set[tuple[str, str]] = set()  # A cell may be in several matrices.
    for step in steps:
        if not step.matrix:
            yield PlannedStep(step, (Job(pipeline.suites[step.suite]),) if step.suite else ())
            continue
        hosted, matrix = pipeline.suites[step.suite], pipeline.matrices[step.matrix]
        cells = [cell for cell in matrix.cells if chosen is None or cell.id in chosen]
        jobs = tuple(
            _job(hosted, cell, matrix.name, matrix.image, runners[cell.axes.get("device")])
            for cell in cells
            if (step.suite, cell.id) not in seen
        )
        seen.update((step.suite, cell.id) for cell in cells)
        if jobs or step.stage:
            yield PlannedStep(step, jobs)


def _narrowed(planned: Sequence[PlannedStep], matrix: str | None) -> list[PlannedStep]:
    """The chosen jobs of a workflow, and the commands that they wait for, which may make their inputs."""
    kept = {
        one.step.name for one in planned if one.jobs and one.step.matrix and matrix in (None, one.step.matrix)
    }
    if not kept:
        raise UsageError(f"The workflow has no such cells in the matrix {matrix!r}. Drop --matrix.")
    kept = with_needed_commands([one.step for one in planned], kept)
    return [
        PlannedStep(replace(one.step, needs=tuple(need for need in one.step.needs if need in kept)), one.jobs)
        for one in planned
        if one.step.name in kept
    ]


def _job(hosted: HostedSuite, cell: Cell, matrix: str, image: Image | None, runner: Runner | None) -> Job:
    suite = hosted.suite
    count = runner.count if runner else None
    implied = Gate(devices=suite.ranks or 0, backend=(suite.backend,) if suite.backend else ())
    if suite.backend and not families.needs_devices(
        suite.backend
    ):  # it runs beside any device, and takes none
        implied = Gate()
    reason = cell_refusal(suite.requires, cell.axes, count) or cell_refusal(implied, cell.axes, count)
    if image:
        args = {name: axes.fill(value, cell.axes) for name, value in image.args.items()}
        image = replace(image, args=args, ready=axes.fill(image.ready, cell.axes))
    return Job(hosted, cell, matrix, image, runner, reason or "")


def _runner_for(device: str, runners: Sequence[Runner]) -> Runner | None:
    exact = [runner for runner in runners if runner.device == device]
    return next(iter(exact or [one for one in runners if names.overlap(one.device, device)]), None)


def _warnings(planned: Sequence[PlannedStep]) -> Iterator[str]:
    jobs: dict[str, list[Job]] = {}
    for one in planned:
        for job in one.jobs:
            jobs.setdefault(job.suite, []).append(job)
    for suite, its in jobs.items():
        if not any(job.runs for job in its):
            yield f"No cell can run the suite {suite!r}. In {its[0].cell_id} it {its[0].reason}."
