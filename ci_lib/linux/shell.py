"""The shell for a suite's commands and a workflow's steps."""

from __future__ import annotations

import shutil


def strict_shell(script: str) -> list[str]:
    """As on GitLab, it ends at the first command that fails, also inside a pipe. `sh` cannot see into pipes."""
    bash = shutil.which("bash") or shutil.which("/bin/bash")
    return [bash, "-eo", "pipefail", "-c", script] if bash else ["/bin/sh", "-ec", script]
