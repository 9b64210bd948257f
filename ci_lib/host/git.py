"""Runs git."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from ci_lib.execution.redaction import without_logins
from ci_lib.model.errors import UsageError
from ci_lib.model.text import clip

QUICK = 10  # seconds, for a question whose answer we can do without
# These would turn a command on another repository than the folder's. git sets some of them for its hooks.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")


class GitError(UsageError):
    """git is missing, has failed, or has run out of time."""


def git(folder: Path, *words: str, timeout: float | None = None) -> str:
    """Run a git command in the folder's repository, and return its output."""
    env = {name: value for name, value in os.environ.items() if name not in _LOCATION_VARIABLES}
    try:
        done = subprocess.run(
            ["git", "-C", folder, *words], env=env, capture_output=True, timeout=timeout, check=False
        )
    except OSError as error:
        raise GitError(f"Cannot start git: {error.strerror}. Install it.") from None
    except subprocess.TimeoutExpired:
        raise GitError(f"`git {words[0]}` gave no answer in {timeout} s.") from None
    if done.returncode:
        complaint = without_logins(" ".join(done.stderr.decode(errors="replace").split()))
        raise GitError(f"`git {words[0]}` failed: {clip(complaint, 1000)}")
    return os.fsdecode(done.stdout).strip()
