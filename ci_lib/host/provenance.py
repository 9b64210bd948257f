"""Where a job runs, and on which commit."""

from __future__ import annotations

import contextlib
import functools
import os
from dataclasses import replace
from pathlib import Path

from ci_lib.host.git import QUICK, GitError, git
from ci_lib.model.events import JobStarted
from ci_lib.platforms.variables import ci_job

HOST_VARIABLE = "CI_LIB_HOST"


def added_to(header: JobStarted, root: Path) -> JobStarted:
    # A job's container has a new name each time, so there the runner's stands for the machine.
    host = os.environ.get(HOST_VARIABLE) or ci_job(os.environ).runner or os.uname().nodename
    return replace(header, host=host, commit=commit_of(root))


@functools.cache
def commit_of(root: Path) -> str:
    if any((folder / ".git").exists() for folder in (root, *root.parents)):
        with contextlib.suppress(GitError):
            return git(root, "rev-parse", "--verify", "--quiet", "HEAD", timeout=QUICK)
    return ci_job(os.environ).commit  # a job's image may have no git
