"""What decides whether a workflow's run has a job at all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ci_lib.model.pipeline import Step
from ci_lib.model.plan import Job
from ci_lib.platforms.variables import GITLAB, ci_job


@dataclass(frozen=True)
class Condition:
    switches: tuple[str, ...] = ()  # CI variables, of which one must be set
    label: str = ""
    changes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self != Condition()


def of_job(step: Step, job: Job) -> Condition:
    switch = job.runner.only_if if job.runner else ""
    return Condition((switch,) if switch else (), step.label, job.hosted.changes)


def for_any(conditions: Sequence[Condition]) -> Condition:
    """Return a condition that holds wherever one of these does."""
    switches: tuple[str, ...] = ()
    if all(condition.switches for condition in conditions):
        switches = tuple(dict.fromkeys(name for condition in conditions for name in condition.switches))
    labels = {condition.label for condition in conditions}
    return Condition(switches, labels.pop() if len(labels) == 1 else "")


def excuse(step: Step, job: Job, environ: Mapping[str, str]) -> str:
    """Why the CI run with these variables may rightly have no result for a job."""
    condition, run = of_job(step, job), ci_job(environ)
    for name in (name for name in condition.switches if not environ.get(name)):
        is_hidden = run.platform == GITLAB and run.labels is not None
        return f"{name} is not set" + " (a merge request does not get a protected variable)" * is_hidden
    if condition.label and run.labels is not None and condition.label not in run.labels:
        return f"it waits for the label {condition.label}"
    if condition.changes and run.has_diff:
        return "it runs only for changes to " + ", ".join(condition.changes)
    return "it runs only after a failure" if step.when == "failure" else ""


def globs(changes: Sequence[str]) -> tuple[str, ...]:
    return tuple(glob for path in changes for glob in _globs(path))


def _globs(path: str) -> tuple[str, ...]:
    if path == ".":
        return ("**/*",)
    if path.endswith("**"):  # which for GitLab does not descend
        return (f"{path}/*",)
    return (path,) if "*" in path else (path.rstrip("/"), f"{path.rstrip('/')}/**/*")
