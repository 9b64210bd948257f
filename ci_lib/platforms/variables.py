"""What the CI service that runs us says through environment variables. No other file reads them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

GITLAB, GITHUB = "gitlab", "github"
LABELS_VARIABLE = "CI_LIB_LABELS"  # GitHub has none of its own
TOKEN_VARIABLE = "CI_LIB_GITHUB_TOKEN"
# What starts a pipeline that runs a branch's own code, with its own variables.
BRANCH_EVENTS = ("push", "schedule", "web", "workflow_dispatch")


@dataclass(frozen=True)
class CiJob:
    """All fields are empty outside CI."""

    platform: str = ""
    pipeline_id: str = ""  # the jobs of one pipeline are one run
    project_folder: str = ""  # from which the service finds attachments
    has_diff: bool = False  # jobs that run only for certain changes may be left out
    labels: tuple[str, ...] | None = None  # of the merge request, if it is for one
    commit: str = ""
    runner: str = ""  # its name
    summary_file: str = ""  # for Markdown that the service shows
    output_file: str = ""  # for values that later steps read
    attempt: int = 1  # GitHub counts them, and GitLab gives each a new `job_id`
    job_id: str = ""
    branch: str = ""  # whose history it reads: its own, or the one that it is to be merged into
    is_of_branch: bool = False  # it runs that branch's own code, so it may add to its history

    @property
    def is_merge_request(self) -> bool:
        return self.labels is not None


@dataclass(frozen=True)
class Api:
    """How a job reaches its project in the service's REST API."""

    url: str
    project_id: str
    token: str = field(repr=False)
    ca_file: str = ""


def ci_job(environ: Mapping[str, str]) -> CiJob:
    return _github(environ) if environ.get("GITHUB_ACTIONS") else _gitlab(environ)


def api_of(environ: Mapping[str, str]) -> Api:
    if ci_job(environ).platform == GITHUB:
        url = f"{environ.get('GITHUB_API_URL', '')}/repos/{environ.get('GITHUB_REPOSITORY', '')}"
        return Api(url, environ.get("GITHUB_REPOSITORY_ID", ""), environ.get(TOKEN_VARIABLE, ""))
    project = environ.get("CI_PROJECT_ID", "")
    url = f"{environ.get('CI_API_V4_URL', '')}/projects/{project}"
    return Api(url, project, environ.get("CI_JOB_TOKEN", ""), environ.get("CI_SERVER_TLS_CA_FILE", ""))


def is_from_fork(environ: Mapping[str, str]) -> bool:
    """Say whether this is a fork's merge request, which runs without the project's variables and secrets."""
    job = ci_job(environ)
    if not job.is_merge_request:
        return False
    if job.platform != GITHUB:  # a member may run it in the project itself, and then it has them
        return environ.get("CI_MERGE_REQUEST_PROJECT_ID") != environ.get("CI_PROJECT_ID")
    event = environ.get("GITHUB_EVENT_PATH")
    request = json.loads(Path(event).read_bytes()).get("pull_request", {}) if event else {}
    head, base = (request.get(end, {}).get("repo") or {} for end in ("head", "base"))
    return bool(head.get("id") != base.get("id"))


def registry_logins(environ: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """Return the Docker configuration that the job was given, and `USER:PASSWORD` for the project's registry."""
    login = f"{environ.get('CI_REGISTRY_USER', '')}:{environ.get('CI_REGISTRY_PASSWORD', '')}"
    logins = {environ.get("CI_REGISTRY", ""): login} if environ.get("CI_REGISTRY_PASSWORD") else {}
    return environ.get("DOCKER_AUTH_CONFIG") or "{}", logins


def _gitlab(environ: Mapping[str, str]) -> CiJob:
    source, branch = environ.get("CI_PIPELINE_SOURCE"), environ.get("CI_COMMIT_BRANCH", "")
    labels = tuple(environ.get("CI_MERGE_REQUEST_LABELS", "").split(","))
    return CiJob(
        platform=GITLAB if environ.get("GITLAB_CI") else "",
        pipeline_id=environ.get("CI_PIPELINE_ID", ""),
        project_folder=environ.get("CI_PROJECT_DIR", ""),
        has_diff=source in ("push", "merge_request_event") and not environ.get("CI_COMMIT_TAG"),
        labels=labels if source == "merge_request_event" else None,
        commit=environ.get("CI_COMMIT_SHA", ""),
        runner=environ.get("CI_RUNNER_DESCRIPTION", ""),
        job_id=environ.get("CI_JOB_ID", ""),
        branch=environ.get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME")
        or branch
        or environ.get("CI_DEFAULT_BRANCH", ""),
        is_of_branch=bool(branch) and source in BRANCH_EVENTS,
    )


def _github(environ: Mapping[str, str]) -> CiJob:
    event, is_tag = environ.get("GITHUB_EVENT_NAME"), environ.get("GITHUB_REF_TYPE") == "tag"
    # A merge queue runs on a branch of its own, which is named after the one that it merges into.
    branch = re.sub(r"^gh-readonly-queue/(.+)/[^/]+$", r"\1", environ.get("GITHUB_REF_NAME", ""))
    return CiJob(
        platform=GITHUB,
        pipeline_id=environ.get("GITHUB_RUN_ID", ""),
        has_diff=event in ("push", "pull_request") and not is_tag,
        labels=tuple(environ.get(LABELS_VARIABLE, "").split(",")) if event == "pull_request" else None,
        commit=environ.get("GITHUB_SHA", ""),
        runner=environ.get("RUNNER_NAME", ""),
        summary_file=environ.get("GITHUB_STEP_SUMMARY", ""),
        output_file=environ.get("GITHUB_OUTPUT", ""),
        attempt=int(environ.get("GITHUB_RUN_ATTEMPT") or 1),
        branch=environ.get("GITHUB_BASE_REF") or branch,
        is_of_branch=event in BRANCH_EVENTS and not is_tag,
    )
