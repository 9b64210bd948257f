"""From the stages of a workflow to its steps, in an order that they can run in."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from ci_lib.model.errors import suggest
from ci_lib.model.hardware.emulation import EMULATED
from ci_lib.model.pipeline import HostedSuite, Matrix, Step, Workflow
from ci_lib.model.plan import PlannedJob
from ci_lib.model.suite import MAX_RANKS
from ci_lib.pipeline import emulation
from ci_lib.pipeline.problems import Key, Place, Problems
from ci_lib.pipeline.schema import Values

Locator = Callable[[tuple[Key, ...]], Place]


def workflow(
    name: str,
    values: Values,
    matrices: Mapping[str, Matrix],
    suites: Mapping[str, HostedSuite],
    at: Locator,
    problems: Problems,
) -> Workflow:
    written = values.pop("steps")
    declared = Workflow(name, **values)
    steps: dict[str, Step] = {}
    paths: dict[str, tuple[Key, ...]] = {}
    for step, path in _steps(written):
        if not step.name:
            if step.run:  # With neither that nor a suite, it was complained about already.
                problems.error(at(path), "This step has no name. Add one, like `name: lint`.")
        elif step.name in steps:
            first = at(paths[step.name]).line
            problems.error(at(path), f"The step {step.name!r} is already on line {first}. Give it a `name`.")
        else:
            steps[step.name], paths[step.name] = step, path
    if not any(written.values()):
        problems.error(at(("stages",)), "This workflow has no steps. Add one, like `test: [{suite: NAME}]`.")

    stages = {stage: number for number, stage in enumerate(written)}
    for step in steps.values():
        for index, need in enumerate(step.needs):
            place = (*paths[step.name], "needs", index)
            if need not in steps:
                problems.error(at(place), f"Unknown step {need!r}. {suggest(need, steps)}")
            elif stages[steps[need].stage] > stages[step.stage]:
                remedy = "Move one of them, or drop the need."
                problems.error(at(place), f"{step.name!r} needs {need!r}, of a later stage. {remedy}")
            elif steps[need].when == "failure" and step.when == "success":
                remedy = "Drop the need, or give this step `when: always`."
                problems.error(
                    at(place), f"{need!r} runs only after a failure, and then this does not. {remedy}"
                )
        for key, complaint in _conflicts(step, matrices.get(step.matrix), suites.get(step.suite)):
            problems.error(at((*paths[step.name], key)), complaint)
    for step, complaint in _repeats(steps, matrices, suites):
        problems.error(at(paths[step.name]), complaint)

    try:
        depths = _depths(steps)
    except CycleError as error:
        cycle = error.args[1][::-1]
        chain = " needs ".join(map(repr, cycle))
        problems.error(at((*paths[cycle[0]], "needs")), f"There is a cycle: {chain}. Drop one of the needs.")
        return declared
    order = sorted(steps.values(), key=lambda step: (stages[step.stage], depths[step.name]))
    return replace(declared, when=tuple(dict.fromkeys(declared.when)), steps=tuple(order))


def _steps(stages: Mapping[str, tuple[Values, ...]]) -> Iterator[tuple[Step, tuple[Key, ...]]]:
    """Yield each step with its name and its needs filled in, and its path in the workflow."""
    unnamed = (values for stage in stages.values() for values in stage if "name" not in values)
    uses = Counter((values.get("suite"), bool(values.get("emulate"))) for values in unnamed)
    earlier: list[str] = []
    for stage, entries in stages.items():
        default_needs = tuple(earlier)
        for index, values in enumerate(entries):
            step = Step(stage=stage, **values)
            is_shared = step.matrix and uses[step.suite, step.emulate] > 1
            default_name = f"{step.suite}-{step.matrix}" if is_shared else step.suite
            if step.suite and step.emulate:
                default_name += f"-{EMULATED}"
            needs = tuple(dict.fromkeys(step.needs)) if "needs" in values else default_needs
            step = replace(step, name=step.name or default_name, needs=needs)
            if step.name and step.when != "failure":
                earlier.append(step.name)
            yield step, ("stages", stage, index)


def _conflicts(step: Step, matrix: Matrix | None, hosted: HostedSuite | None) -> Iterator[tuple[str, str]]:
    """Yield each complaint about the step, after the key to blame."""
    if step.when == "failure" and not step.needs:
        yield "when", "This step needs no other, so it would never run. Move it to a later stage."
    if step.image and matrix and matrix.image:
        yield "image", f"The commands run in the image of the matrix {matrix.name!r}. Remove `image`."
    if step.emulate and hosted and (matrix or not step.matrix):
        jobs = _emulated_jobs(hosted, matrix)
        if hosted.suite.nodes > 1:
            yield (
                "emulate",
                f"{hosted.name!r} has several `nodes`, and emulated chips are on one. Remove this.",
            )
        elif jobs and not any(job.emulated for job in jobs):
            why = emulation.why_not_ascend(hosted.suite, jobs[0].axes.get("device", ""))
            yield "emulate", f"This step has no Ascend cell to emulate: {why}. Remove this."
    if hosted and hosted.ranks_axis and (matrix or not step.matrix):
        values = [cell.axes.get(hosted.ranks_axis, "") for cell in matrix.cells] if matrix else [""]
        if not all(re.fullmatch("[0-9]{1,3}", value) and 1 <= int(value) <= MAX_RANKS for value in values):
            remedy = f"Give the step a matrix in whose every cell that is a number from 1 to {MAX_RANKS}."
            yield "matrix", f"The ranks of {hosted.name!r} follow the axis {hosted.ranks_axis}. {remedy}"


def _emulated_jobs(hosted: HostedSuite, matrix: Matrix | None) -> list[PlannedJob]:
    return [emulation.emulated(PlannedJob(hosted, cell)) for cell in (matrix.cells if matrix else [None])]


def _depths(steps: Mapping[str, Step]) -> dict[str, int]:
    """Return for each step the longest chain of needs that leads to it within its own stage."""
    peers = {
        name: [need for need in step.needs if need in steps and steps[need].stage == step.stage]
        for name, step in steps.items()
    }
    depths: dict[str, int] = {}
    for name in TopologicalSorter(peers).static_order():
        depths[name] = max((depths[peer] + 1 for peer in peers[name]), default=0)
    return depths


def _repeats(
    steps: Mapping[str, Step], matrices: Mapping[str, Matrix], suites: Mapping[str, HostedSuite]
) -> Iterator[tuple[Step, str]]:
    """A job that ran twice in one run would have two results under one name."""
    owners: dict[tuple[str, str], str] = {}
    for step in steps.values():
        if not step.suite or (step.matrix and step.matrix not in matrices):
            continue
        hosted, matrix = suites.get(step.suite), matrices.get(step.matrix)
        cells = [cell.id for cell in matrix.cells] if matrix else [""]
        if hosted and step.emulate:
            cells = [job.cell_id for job in _emulated_jobs(hosted, matrix)]
        elif hosted and not matrix and EMULATED in hosted.suite.fallback:
            cells += (job.cell_id for job in _emulated_jobs(hosted, None))
        for cell in cells:
            owner = owners.setdefault((step.suite, cell), step.name)
            if owner != step.name:
                where = f"in cell {cell}" if cell else "with no cell"
                yield step, f"The step {owner!r} already runs {step.suite!r} {where}. Run it only once."
                break
