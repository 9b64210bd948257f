"""The shell functions that generated jobs define, and the folders through which they pass things on."""

from __future__ import annotations

from ci_lib.model.errors import Exit
from ci_lib.model.passes import PASSES

RESULTS, PREVIOUS, REPORT = "ci-results", "ci-previous", "ci-report"
# What the cache holds. GitHub finds an entry only by the very list of paths that it was saved with.
CARRIED = (f"{REPORT}/report.json", f"{REPORT}/durations.json", f"{REPORT}/history.sqlite")
CARRIED_PASSES = f"{REPORT}/{PASSES}"
INCLUDES = "includes.json"  # beside the stores: the durable copies that each of them includes
PIP_CACHE = ".pip_cache"  # GitLab caches only what is in the project's folder

# A job that the service times out uploads nothing, so our deadline leaves this long to stop and to upload.
UPLOAD_SECONDS = 300

# -I keeps the tests' PYTHONPATH, and any ci_lib folder in the checkout, out of our own process.
# The source may hold a token, so pip does not get it on its command line.
# GitLab's runners up to 19.0 turn every exit code into 1, but for that of an `exit`.
INSTALL = f"""\
: "${{CI_LIB_SOURCE:?set it to the path or git URL of ci-lib. Forks get no CI variables, so they need the key install}}"
ci_lib_home=$(mktemp -d)
"${{CI_LIB_PYTHON:-python3}}" -I -m venv "$ci_lib_home"
printf '%s\\n' "$CI_LIB_SOURCE" | "$ci_lib_home/bin/python" -I -m pip install --quiet -r /dev/stdin || {{
  echo "Cannot install ci-lib. If its project is private, that must allow this project's token."
  exit {Exit.INFRASTRUCTURE:d}
}}
ci_lib() {{ "$ci_lib_home/bin/python" -I -m ci_lib "$@" || exit $?; }}
"""

# Kubernetes and GitHub skip the entry point that would do this.
USE_CANN = """\
use_cann() {
  for script in /usr/local/Ascend/ascend-toolkit/set_env.sh /usr/local/Ascend/cann/set_env.sh; do
    # shellcheck source=/dev/null
    if [ -f "$script" ]; then . "$script" || true; break; fi
  done
}
"""

# GitLab's clock also ran while the image was pulled, and a runner may cap the timeout that we ask for.
DEADLINE = f"""\
deadline() {{
  started=$(date -d "${{CI_JOB_STARTED_AT:-now}}" +%s 2>/dev/null || date +%s)
  left=$((${{CI_JOB_TIMEOUT:-$1 + {2 * UPLOAD_SECONDS}}} - {UPLOAD_SECONDS} - $(date +%s) + started))
  echo $((left > $1 ? $1 : left > 1 ? left : 1))
}}
"""

# A retry replaces the job's artifacts.
KEEP_ATTEMPT = f"""\
keep_attempt() {{
  code=$?
  [ "$code" = {Exit.NOTHING_RAN:d} ] || (ci_lib carry --failed-attempt) || true
  exit "$code"
}}
"""


def if_carried(flag: str, file: str) -> str:
    return f"$(test -f {PREVIOUS}/{file} && echo {flag} {PREVIOUS}/{file})"
