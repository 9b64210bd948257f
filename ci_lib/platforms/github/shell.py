"""The shell functions that a workflow's jobs share. They stand once in the file, in a variable that steps evaluate."""

from __future__ import annotations

import re
import textwrap

from ci_lib.model import references
from ci_lib.platforms import scripts
from ci_lib.platforms.github import text

VARIABLE = "CI_LIB_SHELL"
LOAD = f'eval "${VARIABLE}"'
TRANSFER = "ci-lib-transfer"  # the folder through which artifacts come and go

# The runner signals only a step's own process, so ci-lib takes the place of the shell.
# In a job container no signal arrives at all, and a later step sends it. The lock shows that the id is still ours.
_STOPPING = """\
exec_ci_lib() { exec "$ci_lib_home/bin/python" -I -m ci_lib "$@"; }
allow_stop() { exec 9> "$RUNNER_TEMP/ci-lib.pid"; flock 9 || true; echo $$ >&9; }
ci_lib_stop() {
  flock -n "$RUNNER_TEMP/ci-lib.pid" true || kill "$(cat "$RUNNER_TEMP/ci-lib.pid")" || true
  flock "$RUNNER_TEMP/ci-lib.pid" true
}
"""

# An upload refuses some characters in a file's name, and loses permissions. So files travel in an archive.
_ARCHIVES = f"""\
ci_lib_pack() {{
  mkdir -p {TRANSFER}; found=()
  for path in "$@"; do [ ! -e "$path" ] || found+=("$path"); done
  tar -cf "{TRANSFER}/$NAME.tar" -T /dev/null -- "${{found[@]}}"
}}
ci_lib_unpack() {{
  for archive in {TRANSFER}/*.tar; do [ ! -e "$archive" ] || tar -xf "$archive"; done
  rm -rf {TRANSFER}
}}
"""

# In a container, the checkout belongs to another user.
_TRUST = 'trust_checkout() { git config --global --add safe.directory "$PWD" 2>/dev/null || true; }\n'


def functions(source: str, uses_cann: bool) -> str:
    """Return the variable's value. `source` is what ci-lib is installed from, and may refer to secrets."""
    default = text.command(
        f'[ -n "$CI_LIB_SOURCE" ] || CI_LIB_SOURCE={references.as_word(_as_references(source))}'
    )
    body = f"{default}\n{textwrap.indent(scripts.INSTALL, '  ')}"
    install = f"install_ci_lib() {{\n  {body}}}\n"
    return "".join(
        [install, _TRUST, scripts.DEADLINE, _STOPPING, _ARCHIVES, scripts.USE_CANN if uses_cann else ""]
    )


def names_in(source: str) -> list[str]:
    """Return the variables that the source of ci-lib refers to."""
    return list(references.names_in([_as_references(source)]))


def _as_references(source: str) -> str:
    return re.sub(r"\$(?:\{(\w+)\}|(\w+))", lambda found: f"{{env:{found[1] or found[2]}}}", source)
