"""The shell for a suite's commands and a workflow's steps."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Mapping

# An `sh` without `pipefail` would pass a pipe whose first command has failed, so it gets no script with a pipe.
_WITHOUT_BASH = """
(set -o pipefail) 2>/dev/null && exec /bin/sh -eo pipefail -c "$0"
case "$0" in *[!\\|]\\|[!\\|]*)
  echo "ci-lib: this sh cannot see a failure before a |. Install bash, or write the command without a pipe." >&2
  exit 2
esac
exec /bin/sh -ec "$0"
"""
# The same choice, made by `sh` in a place that we cannot look into. The script follows.
STRICT_SHELL_THERE = (
    "sh",
    "-c",
    f'command -v bash >/dev/null && exec bash -eo pipefail -c "$0"{_WITHOUT_BASH}',
)


def strict_shell(script: str) -> list[str]:
    """Return a shell that, as on GitLab, ends at the first command that fails, also inside a pipe."""
    bash = shutil.which("bash") or shutil.which("/bin/bash")
    return [bash, "-eo", "pipefail", "-c", script] if bash else ["/bin/sh", "-c", _WITHOUT_BASH, script]


def exports(variables: Mapping[str, str]) -> list[str]:
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
