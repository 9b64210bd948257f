"""What decides whether a workflow's run has a job at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ci_lib.model.pipeline import Step
from ci_lib.model.plan import PlannedJob
from ci_lib.platforms.variables import GITHUB, GITLAB, ci_job, is_from_fork


@dataclass(frozen=True)
class Condition:
    switches: tuple[str, ...] = ()  # CI variables, of which one must be set
    label: str = ""
    changes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self != Condition()


def of_job(step: Step, job: PlannedJob) -> Condition:
    switch = job.runner.only_if if job.runner else ""
    return Condition((switch,) if switch else (), step.label, job.hosted.changes)


def for_any(conditions: Sequence[Condition]) -> Condition:
    """Return a condition that holds wherever one of these does."""
    switches: tuple[str, ...] = ()
    if all(condition.switches for condition in conditions):
        switches = tuple(dict.fromkeys(name for condition in conditions for name in condition.switches))
    labels = {condition.label for condition in conditions}
    return Condition(switches, labels.pop() if len(labels) == 1 else "")


def excuse(step: Step, job: PlannedJob, environ: Mapping[str, str]) -> str:
    """Return why the CI run with these variables may rightly have no result for a job."""
    condition, run = of_job(step, job), ci_job(environ)
    unset = [name for name in condition.switches if not environ.get(name)]
    # A fork sees no variable, so an empty one does not show that the project lacks those runners.
    is_hidden = bool(unset) and is_from_fork(environ)
    if unset and not is_hidden:
        may_be_protected = run.platform == GITLAB and run.is_merge_request
        hint = " (a merge request does not get a protected variable)" if may_be_protected else ""
        return f"{unset[0]} is not set{hint}"
    if condition.label and run.labels is not None and condition.label not in run.labels:
        return f"it waits for the label {condition.label}"
    was_left_out = is_hidden and not (condition.label and run.platform == GITHUB)
    if condition.changes and run.has_diff and not was_left_out:
        return "it runs only for changes to " + ", ".join(condition.changes)
    return "it runs only after a failure" if step.when == "failure" else ""


def advice_for_fork(missing: Sequence[PlannedJob], environ: Mapping[str, str]) -> str:
    """Explain why these jobs may have sent no result for a fork's merge request."""
    switches = dict.fromkeys(job.runner.only_if for job in missing if job.runner and job.runner.only_if)
    such_as = f", such as {' and '.join(switches)}" if switches else ""
    cause = f"This run is for a fork, so it gets none of the project's variables and secrets{such_as}."
    if ci_job(environ).platform != GITHUB:
        return f"{cause} To run the missing jobs, a member of the project can press Run pipeline."
    remedy = "To run the missing jobs, push its commits to a branch of this repository."
    label = (
        " A step with a `label` also runs for a fork, once the request has that label." if switches else ""
    )
    return f"{cause} {remedy}{label}"


def globs(changes: Sequence[str]) -> tuple[str, ...]:
    return tuple(glob for path in changes for glob in _globs(path))


def _globs(path: str) -> tuple[str, ...]:
    if path == ".":
        return ("**/*",)
    if path.endswith("**"):  # which for GitLab does not descend
        return (f"{path}/*",)
    return (path,) if "*" in path else (path.rstrip("/"), f"{path.rstrip('/')}/**/*")
