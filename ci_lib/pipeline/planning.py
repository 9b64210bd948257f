"""From a pipeline and a request to jobs. Nothing here looks at the machine."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from ci_lib.devices import names
from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.hardware.emulation import EMULATED
from ci_lib.model.pipeline import Cluster, HostedSuite, Image, Pipeline, Runner, Step, Workflow
from ci_lib.model.plan import Plan, PlannedJob, PlannedStep
from ci_lib.model.suite import MAX_RANKS, Cell, Suite
from ci_lib.model.workflows import suite_of, with_needed_commands
from ci_lib.pipeline import axes, emulation, runners

MAX_JOBS = 20_000


def plan(
    pipeline: Pipeline,
    name: str | None = None,
    matrix: str | None = None,
    cells: Sequence[str] = (),
    chip: str | None = None,
) -> Plan:
    """Return the jobs of a suite or a workflow, or of every suite if there is no name.

    `matrix` gives a suite its cells, and narrows a workflow. Each of `cells` is an id or a choice such as
    `cann=9.0.0,device=A2`, and a job stays if any of them takes its cell. With `chip`, every job for Ascend
    chips runs on emulated ones of that kind.
    """
    if matrix is not None and matrix not in pipeline.matrices:
        raise UsageError(f"Unknown matrix {matrix!r}. {suggest(matrix, pipeline.matrices)}")
    steps = _steps(pipeline, name, matrix, any_matrix=bool(cells))
    total = sum(len(pipeline.matrices[step.matrix].cells) if step.matrix else 1 for step in steps)
    if total > MAX_JOBS:
        raise UsageError(
            f"This plan has {total:,} jobs, and the limit is {MAX_JOBS:,}. Use smaller matrices."
        )
    chosen = _chosen(pipeline, steps, cells, chip or "") if cells else None
    planned = list(_planned(pipeline, steps, chosen, chip or ""))
    if name in pipeline.workflows and (matrix or cells):
        planned = _narrowed(planned, matrix, chosen)
    if chip:
        emulation.check([job for entry in planned for job in entry.jobs])
    workflow = pipeline.workflows.get(name or "", Workflow("", (), ()))
    return Plan(
        tuple(planned), workflow.name, workflow.allow_empty, (*pipeline.warnings, *_warnings(planned))
    )


def default_job(pipeline: Pipeline, suite: str, device: str) -> PlannedJob:
    """Return the job of a suite that has a `default`, on a machine with this device."""
    hosted = pipeline.suites[suite]
    assert hosted.default is not None
    point = axes.completed({**hosted.default.axes, "device": device})
    return _job(hosted, Cell(axes.cell_id(point), point), "", hosted.default.image, ())


def in_default_cell(pipeline: Pipeline, job: PlannedJob) -> PlannedJob:
    """Put the job in its suite's `default`, if its cluster names a device and runs images."""
    cluster = job.cluster
    if job.cell or not job.hosted.default or not cluster or not (cluster.device and cluster.uses_images):
        return job
    default = default_job(pipeline, job.suite, cluster.device)
    return replace(default, cluster=cluster) if default.runs else job


def with_nodes(pipeline: Pipeline, count: int) -> Pipeline:
    """Give every suite the nodes that the command has already."""
    suites = {
        name: replace(hosted, suite=replace(hosted.suite, nodes=count))
        for name, hosted in pipeline.suites.items()
    }
    return replace(pipeline, suites=suites, clusters=(Cluster(""),))


def on_runners(pipeline: Pipeline, planned: Plan) -> Plan:
    """Return the plan as a CI service runs it.

    A job that needs devices gets a runner that has them, or else a reason.
    """

    def placed(job: PlannedJob) -> PlannedJob:
        if job.cluster:
            return in_default_cell(pipeline, job)
        if not job.runs or not runners.needs_devices(job):
            return job
        if device := job.axes.get("device"):
            return job if job.runner else replace(job, reason=f"`runners` has no entry for {device}")
        runner = runners.for_any_device(job.hosted.suite, job.axes, pipeline.runners)
        if runner is None:
            return replace(job, reason="it needs devices, and `runners` has no entry that fits it")
        if job.cell is None and job.hosted.default:
            job = default_job(pipeline, job.suite, runner.device)
        return replace(job, runner=runner)

    return replace(
        planned, steps=tuple(replace(step, jobs=tuple(map(placed, step.jobs))) for step in planned.steps)
    )


def _steps(pipeline: Pipeline, name: str | None, matrix: str | None, any_matrix: bool) -> list[Step]:
    if name in pipeline.workflows:
        return list(pipeline.workflows[name].steps)
    if name is not None and name not in pipeline.suites:
        known = [*pipeline.suites, *pipeline.workflows]
        raise UsageError(f"Unknown suite or workflow {name!r}. {suggest(name, known)}")
    used: dict[str, list[Step]] = {}
    for workflow in pipeline.workflows.values():
        for step in workflow.steps:
            plain = Step(step.suite, suite=step.suite, matrix=step.matrix, emulate=step.emulate)
            used.setdefault(step.suite, []).append(plain)

    def steps_of(suite: str) -> list[Step]:
        if not (name or matrix or any_matrix) and suite in used:
            return list({(step.matrix, step.emulate): step for step in used[suite]}.values())
        matrices = [matrix] if matrix else list(pipeline.matrices) if any_matrix else [""]
        return [Step(suite, suite=suite, matrix=matrix_name) for matrix_name in matrices]

    return [step for suite in ([name] if name else pipeline.suites) for step in steps_of(suite)]


def _chosen(pipeline: Pipeline, steps: Sequence[Step], requests: Sequence[str], chip: str) -> set[str]:
    names = dict.fromkeys(step.matrix for step in steps if step.matrix)
    cells = {cell.id: cell.axes for name in names for cell in pipeline.matrices[name].cells}
    if not cells:
        raise UsageError("There are no cells to choose from, since no matrix applies. Drop --cell.")
    chosen, twins = set(), cache(lambda: _emulated_ids(pipeline, steps, chip))
    for request in requests:
        if "=" in request:
            chosen |= _chosen_by_axis(request, cells)
        elif request in cells or request in twins():
            chosen.add(request)
        else:
            known = [*cells, *twins()] if EMULATED in request else list(cells)
            raise UsageError(f"Unknown cell {request!r}. {suggest(request, known[:500])}")
    return chosen


def _emulated_ids(pipeline: Pipeline, steps: Sequence[Step], chip: str) -> set[str]:
    """Outside a workflow, such an id is enough to have a cell emulated."""
    may_be = [
        replace(step, emulate=True)
        for step in steps
        if step.suite and (step.emulate or chip or not step.stage)
    ]
    planned = _planned(pipeline, may_be, None, chip)
    return {job.cell_id for entry in planned for job in entry.jobs if job.emulated and job.cell}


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
        if not any(axes.covers(axis, wanted, known_value) for known_value in values):
            raise UsageError(f"No cell has {axis}={value}. Choose from: {', '.join(sorted(values))}.")
        choices.setdefault(axis, []).append(wanted)
    chosen = {name for name, point in cells.items() if axes.matches(choices, point)}
    if not chosen:
        raise UsageError(f"No cell has all of {request}. `ci-lib plan` shows the cells that there are.")
    return chosen


def _planned(
    pipeline: Pipeline, steps: Sequence[Step], chosen: set[str] | None, chip: str
) -> Iterator[PlannedStep]:
    sizes = cache(lambda device: runners.for_device(device or names.CPU, pipeline.runners))
    seen: set[tuple[str, str]] = set()  # A cell may be in several matrices.
    for step in steps:
        hosted = pipeline.suites[step.suite] if step.suite else HostedSuite(Suite(suite_of(step)))
        hosted = replace(hosted, artifacts=(*hosted.artifacts, *step.artifacts))
        written = [PlannedJob(hosted)]
        if matrix := pipeline.matrices.get(step.matrix):
            written = [
                _job(hosted, cell, matrix.name, matrix.image, sizes(cell.axes.get("device")))
                for cell in matrix.cells
            ]
        jobs = []
        for job in filter(None, (_as_chosen(job, step, chosen, chip) for job in written)):
            if not job.cell_id or (job.suite, job.cell_id) not in seen:
                seen.add((job.suite, job.cell_id))
                jobs.append(_on_cluster(job, pipeline.clusters))
        if step.run:
            yield PlannedStep(step, commands=tuple(jobs))
        elif jobs or step.stage:
            yield PlannedStep(step, tuple(jobs))


def _as_chosen(job: PlannedJob, step: Step, chosen: set[str] | None, chip: str) -> PlannedJob | None:
    """Return the job, on emulated chips if that is asked for, or nothing if its cell is not chosen."""
    if step.run:
        return job
    is_emulated = step.emulate or bool(chip)
    if chosen is None or not job.cell or job.cell_id in chosen:
        return emulation.emulated(job, chip) if is_emulated else job
    if (is_emulated or not step.stage) and any(name.endswith(EMULATED) for name in chosen):
        twin = emulation.emulated(job, chip)
        return twin if twin.cell_id in chosen else None
    return None


def _narrowed(
    planned: Sequence[PlannedStep], matrix: str | None, chosen: set[str] | None
) -> list[PlannedStep]:
    """Keep the chosen jobs of a workflow, and the commands that they wait for, which may make their inputs."""
    jobs = {
        entry.step.name: [
            *entry.jobs,
            *(job for job in entry.commands if chosen is None or job.cell_id in chosen),
        ]
        for entry in planned
        if entry.step.matrix and matrix in (None, entry.step.matrix)
    }
    if not any(jobs.values()):
        raise UsageError(f"The workflow has no such cells in the matrix {matrix!r}. Drop --matrix.")
    kept = with_needed_commands(
        [entry.step for entry in planned], [name for name, step_jobs in jobs.items() if step_jobs]
    )
    wanted = [job for step_jobs in jobs.values() for job in step_jobs]

    def narrowed(entry: PlannedStep) -> PlannedStep:
        awaited = (
            {other.cell_id for job in wanted for other in entry.awaited_by(job)} if entry.commands else ()
        )
        step = replace(entry.step, needs=tuple(need for need in entry.step.needs if need in kept))
        return PlannedStep(step, entry.jobs, tuple(job for job in entry.commands if job.cell_id in awaited))

    return [narrowed(entry) for entry in planned if entry.step.name in kept]


def _job(
    hosted: HostedSuite, cell: Cell, matrix: str, image: Image | None, sizes: Sequence[Runner]
) -> PlannedJob:
    if image:
        args = {name: axes.fill(value, cell.axes) for name, value in image.args.items()}
        image = replace(image, args=args, ready=axes.fill(image.ready, cell.axes))
    if hosted.ranks_axis and matrix:
        ranks = cell.axes.get(hosted.ranks_axis, "")
        if not re.fullmatch("[0-9]{1,3}", ranks) or not 1 <= int(ranks) <= MAX_RANKS:
            return PlannedJob(
                hosted, cell, matrix, image, reason=f"needs a number of ranks in the axis {hosted.ranks_axis}"
            )
        hosted = replace(hosted, suite=replace(hosted.suite, ranks=int(ranks)))
    runner = runners.smallest(hosted.suite, sizes) if hosted.suite.nodes == 1 else None
    return PlannedJob(hosted, cell, matrix, image, runner, runners.refusal(hosted.suite, cell.axes, runner))


def _on_cluster(job: PlannedJob, clusters: Sequence[Cluster]) -> PlannedJob:
    suite = job.hosted.suite
    if suite.nodes == 1 or not job.runs:
        return job
    if cluster := runners.cluster_for(suite, job.axes, clusters):
        return replace(job, cluster=cluster)
    lack = "`clusters` has no entry with its device" if clusters else "no cluster is set up in `clusters`"
    return replace(job, reason=f"needs {suite.nodes} nodes, and {lack}")


def _warnings(planned: Sequence[PlannedStep]) -> Iterator[str]:
    jobs: dict[str, list[PlannedJob]] = {}
    for entry in planned:
        for job in entry.jobs:
            jobs.setdefault(job.suite, []).append(job)
    for suite, suite_jobs in jobs.items():
        if not any(job.runs for job in suite_jobs):
            first = suite_jobs[0]
            yield (
                f"No cell can run the suite {suite!r}. In {first.cell_id} it {first.reason}."
                if first.cell
                else f"The suite {suite!r} {first.reason}. Add one, or give `ci-lib run` --nnodes."
            )
