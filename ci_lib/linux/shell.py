"""The shell for a suite's commands and a workflow's steps."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Mapping

# The same choice, made by `sh` in a place that we cannot look into. The script follows.
STRICT_SHELL_THERE = (
    "sh",
    "-c",
    'command -v bash >/dev/null && exec bash -eo pipefail -c "$0"; exec sh -ec "$0"',
)


def strict_shell(script: str) -> list[str]:
    """As on GitLab, it ends at the first command that fails, also inside a pipe. `sh` cannot see into pipes."""
    bash = shutil.which("bash") or shutil.which("/bin/bash")
    return [bash, "-eo", "pipefail", "-c", script] if bash else ["/bin/sh", "-ec", script]


def exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
