"""What the CI service that runs us says through environment variables. No other file reads them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

GITLAB, GITHUB = "gitlab", "github"
LABELS_VARIABLE = "CI_LIB_LABELS"  # GitHub has none of its own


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


def ci_job(environ: Mapping[str, str]) -> CiJob:
    return _github(environ) if environ.get("GITHUB_ACTIONS") else _gitlab(environ)


def _gitlab(environ: Mapping[str, str]) -> CiJob:
    source = environ.get("CI_PIPELINE_SOURCE")
    labels = tuple(environ.get("CI_MERGE_REQUEST_LABELS", "").split(","))
    return CiJob(
        platform=GITLAB if environ.get("GITLAB_CI") else "",
        pipeline_id=environ.get("CI_PIPELINE_ID", ""),
        project_folder=environ.get("CI_PROJECT_DIR", ""),
        has_diff=source in ("push", "merge_request_event") and not environ.get("CI_COMMIT_TAG"),
        labels=labels if source == "merge_request_event" else None,
        commit=environ.get("CI_COMMIT_SHA", ""),
        runner=environ.get("CI_RUNNER_DESCRIPTION", ""),
    )


def _github(environ: Mapping[str, str]) -> CiJob:
    event = environ.get("GITHUB_EVENT_NAME")
    return CiJob(
        platform=GITHUB,
        pipeline_id=environ.get("GITHUB_RUN_ID", ""),
        has_diff=event in ("push", "pull_request") and environ.get("GITHUB_REF_TYPE") != "tag",
        labels=tuple(environ.get(LABELS_VARIABLE, "").split(",")) if event == "pull_request" else None,
        commit=environ.get("GITHUB_SHA", ""),
        runner=environ.get("RUNNER_NAME", ""),
        summary_file=environ.get("GITHUB_STEP_SUMMARY", ""),
    )
