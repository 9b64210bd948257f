"""From the stages of a workflow to its steps, in an order that they can run in."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from ci_lib.model.errors import suggest
from ci_lib.model.pipeline import Matrix, Step, Workflow
from ci_lib.pipeline.problems import Key, Place, Problems
from ci_lib.pipeline.schema import WorkflowKeys

Locator = Callable[[tuple[Key, ...]], Place]


def workflow(
    name: str, keys: WorkflowKeys, matrices: Mapping[str, Matrix], at: Locator, problems: Problems
) -> Workflow:
    steps: dict[str, Step] = {}
    paths: dict[str, tuple[Key, ...]] = {}
    for step, path in _steps(keys):
        if not step.name:
            if step.run:  # With neither that nor a suite, it was complained about already.
                problems.error(at(path), "This step has no name. Add one, like `name: lint`.")
        elif step.name in steps:
            first = at(paths[step.name]).line
            problems.error(at(path), f"The step {step.name!r} is already on line {first}. Give it a `name`.")
        else:
            steps[step.name], paths[step.name] = step, path
    if not any(keys.stages.values()):
        problems.error(at(("stages",)), "This workflow has no steps. Add one, like `test: [{suite: NAME}]`.")

    stages = {stage: number for number, stage in enumerate(keys.stages)}
    for step in steps.values():
        for index, need in enumerate(step.needs):
            place = (*paths[step.name], "needs", index)
            if need not in steps:
                problems.error(at(place), f"Unknown step {need!r}. {suggest(need, steps)}")
            elif stages[steps[need].stage] > stages[step.stage]:
                remedy = "Move one of them, or drop the need."
                problems.error(at(place), f"{step.name!r} needs {need!r}, of a later stage. {remedy}")
    for step, complaint in _repeats(steps, matrices):
        problems.error(at(paths[step.name]), complaint)

    try:
        depths = _depths(steps)
    except CycleError as error:
        cycle = error.args[1][::-1]
        chain = " needs ".join(map(repr, cycle))
        problems.error(at((*paths[cycle[0]], "needs")), f"There is a cycle: {chain}. Drop one of the needs.")
        return Workflow(name, keys.when, ())
    order = sorted(steps.values(), key=lambda step: (stages[step.stage], depths[step.name]))
    return Workflow(name, tuple(dict.fromkeys(keys.when)), tuple(order))


def _steps(keys: WorkflowKeys) -> Iterator[tuple[Step, tuple[Key, ...]]]:
    uses = Counter(step.suite for steps in keys.stages.values() for step in steps if not step.name)
    earlier: tuple[str, ...] = ()
    for stage, steps in keys.stages.items():
        names = [
            step.name
            or (f"{step.suite}-{step.matrix}" if step.matrix and uses[step.suite] > 1 else step.suite)
            for step in steps
        ]
        for index, (name, step) in enumerate(zip(names, steps)):
            needs = earlier if step.needs is None else tuple(dict.fromkeys(step.needs))
            yield Step(**{**dict(step), "name": name, "needs": needs}, stage=stage), ("stages", stage, index)
        earlier += tuple(filter(None, names))


def _depths(steps: Mapping[str, Step]) -> dict[str, int]:
    """For each step, the longest chain of needs that leads to it within its own stage."""
    peers = {
        name: [need for need in step.needs if need in steps and steps[need].stage == step.stage]
        for name, step in steps.items()
    }
    depths: dict[str, int] = {}
    for name in TopologicalSorter(peers).static_order():
        depths[name] = max((depths[peer] + 1 for peer in peers[name]), default=0)
    return depths


def _repeats(steps: Mapping[str, Step], matrices: Mapping[str, Matrix]) -> Iterator[tuple[Step, str]]:
    """A job that ran twice in one run would have two results under one name."""
    owners: dict[tuple[str, str], str] = {}
    for step in steps.values():
        if not step.suite or (step.matrix and step.matrix not in matrices):
            continue
        for cell in [cell.id for cell in matrices[step.matrix].cells] if step.matrix else [""]:
            owner = owners.setdefault((step.suite, cell), step.name)
            if owner != step.name:
                where = f"in cell {cell}" if cell else "with no cell"
                yield step, f"The step {owner!r} already runs {step.suite!r} {where}. Run it only once."
                break
