"""Which jobs GitLab can run, where, and in which pipelines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ci_lib.devices import families, names
from ci_lib.model.hardware.versions import COMPONENTS
from ci_lib.model.pipeline import Runner
from ci_lib.model.plan import Job
from ci_lib.platforms.variables import ci_job

# For a cell's id and an architecture, the built image's name:tag within the registry.
ImageTags = Mapping[tuple[str, str], str]

_TRIGGERS = {
    "merge_request": '$CI_PIPELINE_SOURCE == "merge_request_event"',
    # Schedules and manual pipelines have a branch or a tag too, hence the source.
    "default_branch": '($CI_PIPELINE_SOURCE == "push" && $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH)',
    "tag": '($CI_PIPELINE_SOURCE == "push" && $CI_COMMIT_TAG)',
    "schedule": '$CI_PIPELINE_SOURCE == "schedule"',
    "manual": '$CI_PIPELINE_SOURCE == "web"',
}


def arch_of(job: Job) -> str:
    return job.runner.arch if job.runner else Runner.arch


def is_built(job: Job) -> bool:
    return job.image is not None and not job.image.ready


def is_plain(job: Job) -> bool:
    """Whether nothing says where it runs, or on which versions. It then gets the suite's CPU environment."""
    return not (job.image or job.runner) and job.axes.keys().isdisjoint(COMPONENTS)


def obstacle(job: Job) -> str | None:
    """Why the generated pipeline leaves out a job whose gates are open. It would wait for ever, or fail."""
    suite = job.hosted.suite
    device = job.axes.get("device")
    if device and device != names.CPU:
        return None if job.runner else f"`runners` has no entry for {device}"
    wants_devices = (suite.backend and families.needs_devices(suite.backend)) or (
        suite.requires.device and not device
    )
    if wants_devices and (job.cell or not suite.fallback):
        return "it needs devices, and no matrix names one for it"
    return None


def excuse(job: Job, environ: Mapping[str, str]) -> str | None:
    """Why the GitLab pipeline with these variables may rightly have no result for a job."""
    if job.runner and job.runner.only_if and not environ.get(job.runner.only_if):
        return f"{job.runner.only_if} is not set"
    if job.hosted.changes and ci_job(environ).has_diff:
        return "it runs only for changes to " + ", ".join(job.hosted.changes)
    return obstacle(job)


def condition(when: Sequence[str], choosable_as: str = "") -> str:
    """True in the pipelines that run a workflow."""
    triggers = " || ".join(_TRIGGERS[trigger] for trigger in when)
    if not choosable_as:
        return triggers
    return f'({triggers}) && ($CI_LIB_WORKFLOW == null || $CI_LIB_WORKFLOW == "{choosable_as}")'


def rules(workflow: str, runners: Iterable[Runner | None] = (), changes: Sequence[str] = ()) -> list[object]:
    """Rules for a job that exists where the `workflow` condition holds and any of `runners` is there."""
    switches = dict.fromkeys(runner.only_if if runner else "" for runner in runners)
    rule: dict[str, object] = {"if": workflow}
    if switches and "" not in switches:
        rule["if"] = f"({' || '.join(f'${name}' for name in switches)}) && ({workflow})"
    if changes:
        rule["changes"] = tuple(glob for path in changes for glob in _globs(path))
    return [rule]


def _globs(path: str) -> tuple[str, ...]:
    if path == ".":
        return ("**/*",)
    if path.endswith("**"):  # which for GitLab does not descend
        return (f"{path}/*",)
    return (path,) if "*" in path else (path.rstrip("/"), f"{path.rstrip('/')}/**/*")
