"""What the CI service that runs us says through environment variables. No other file reads them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class CiJob:
    """All fields are empty outside CI."""

    is_gitlab: bool
    pipeline_id: str  # the jobs of one pipeline are one run
    project_folder: str  # from which the service finds attachments
    has_diff: bool  # jobs that run only for certain changes may be left out
    commit: str
    runner: str  # its name


def ci_job(environ: Mapping[str, str]) -> CiJob:
    is_change = environ.get("CI_PIPELINE_SOURCE") in ("push", "merge_request_event")
    return CiJob(
        is_gitlab=bool(environ.get("GITLAB_CI")),
        pipeline_id=environ.get("CI_PIPELINE_ID", ""),
        project_folder=environ.get("CI_PROJECT_DIR", ""),
        has_diff=is_change and not environ.get("CI_COMMIT_TAG"),
        commit=environ.get("CI_COMMIT_SHA", ""),
        runner=environ.get("CI_RUNNER_DESCRIPTION", ""),
    )
