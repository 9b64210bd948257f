"""The steps that generated jobs are made of. They use GitHub's own actions alone."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence

from ci_lib.model import references
from ci_lib.model.pipeline import Cache
from ci_lib.model.slugs import digest, slug
from ci_lib.platforms.conditions import globs
from ci_lib.platforms.github import shell, text
from ci_lib.platforms.github.shell import TRANSFER
from ci_lib.platforms.github.text import expression
from ci_lib.platforms.scripts import CARRIED, CARRIED_PASSES, INCLUDES, PIP_CACHE, PREVIOUS, REPORT
from ci_lib.platforms.writing import Inline

Step = dict[str, object]

ATTEMPT = expression("github.run_attempt")
UNLESS_CANCELLED = expression("!cancelled()")
# A test may print a line that starts with `::`, which the runner would obey.
NO_COMMANDS = 'echo "::stop-commands::ci-lib-$RANDOM$RANDOM$RANDOM"'
# A container writes as root. The runner could not remove such files, and its next checkout would fail.
RETURN_FILES: Step = {
    "name": "Return the files",
    "if": "always()",
    "run": 'chown -R "$(stat -c %u:%g .)" . || true',
}
STOP: Step = {"name": "Stop the tests", "if": "cancelled()", "run": f"{shell.LOAD}; ci_lib_stop"}

_RUN = f"{expression('github.run_id')}-{ATTEMPT}"
_PREVIOUS_ARTIFACT = "ci-lib-previous"
_FIND_BASE = """\
base=HEAD^
if [ "$GITHUB_EVENT_NAME" = push ]; then base=$BEFORE; git fetch --quiet --depth=1 origin "$base" || true; fi"""


def run(
    name: str, lines: Iterable[str], env: Mapping[str, object] | None = None, when: str | None = None
) -> Step:
    first, *others = lines
    return {"name": name, "if": when, "env": env, "run": "\n".join([first, *others, ""]) if others else first}


def checkout(depth: int | None = None) -> Step:
    """It also empties the workspace, in which a self-hosted runner keeps the last job's files."""
    return {
        "uses": "actions/checkout@v5",
        "with": Inline({"fetch-depth": depth, "persist-credentials": bool(depth)}),
    }


def set_up_python(version: str) -> Step:
    return {"uses": "actions/setup-python@v6", "with": Inline({"python-version": version})}


def install_variables(source: str) -> dict[str, str]:
    """Return the variables that `install_ci_lib` reads."""
    return {"CI_LIB_SOURCE": expression("vars.CI_LIB_SOURCE"), **secrets(shell.names_in(source))}


def secrets(names: Iterable[str]) -> dict[str, str]:
    """Pass secrets under other names, since one that is not set must not hide the runner's own variable."""
    found = {
        name: f"secrets.{name}" if name == "GITHUB_TOKEN" else f"secrets.{name} || vars.{name}"
        for name in names
        if name == "GITHUB_TOKEN" or not name.upper().startswith("GITHUB_")
    }
    return {references.CALLERS_PREFIX + name: expression(source) for name, source in found.items()}


def upload(name: str, paths: Sequence[str], condition: str | None) -> list[Step]:
    pack = text.command(
        f"{shell.LOAD}; shopt -s globstar nullglob; ci_lib_pack {' '.join(map(text.glob, paths))}"
    )
    packing = run(f"Pack {name.rpartition('-')[2]}", [pack], Inline(NAME=name), condition)
    return [packing, upload_unpacked(name, f"{TRANSFER}/{name}.tar", condition)]


def upload_unpacked(name: str, path: str, condition: str | None = None) -> Step:
    settings = Inline({"name": name, "path": path, "overwrite": True, "if-no-files-found": "ignore"})
    return {
        "uses": "actions/upload-artifact@v7",
        "if": condition,
        "with": dict(settings) if "\n" in path else settings,
    }


def download(pattern: str) -> list[Step]:
    return [_download(pattern, TRANSFER), run("Unpack", [f"{shell.LOAD}; ci_lib_unpack"])]


def _download(pattern: str, path: str) -> Step:
    """Unlike a name, a pattern may match nothing."""
    settings = Inline({"pattern": pattern, "path": path, "merge-multiple": True})
    return {"uses": "actions/download-artifact@v8", "with": settings}


def cache(wanted: Cache, cell: str, number: int) -> list[Step]:
    prefix = f"{slug(wanted.paths[0], 40)}-{digest(repr(wanted.paths))}-{cell}-"
    paths = "\n".join(map(text.value, wanted.paths))
    if not wanted.key_files:  # an entry never changes, so each run saves a new one
        return [_cache({"path": paths, "key": prefix + _RUN, "restore-keys": prefix})]
    # `hashFiles` looks in the runner's own workspace, and under ARC the checkout may be in another pod.
    patterns = " ".join(map(text.glob, globs(wanted.key_files)))
    lines = [
        "LC_ALL=C; shopt -s globstar nullglob dotglob",
        text.command(f'sums=$(for path in {patterns}; do [ ! -f "$path" ] || sha256sum -- "$path"; done)'),
        'echo "hash=$(sha256sum <<< "$sums" | cut -c-64)" >> "$GITHUB_OUTPUT"',
    ]
    hashing = {**run("Hash the cache's key files", lines), "id": f"key{number}"}
    return [hashing, _cache({"path": paths, "key": prefix + expression(f"steps.key{number}.outputs.hash")})]


def pip_cache(key: str) -> Step:
    return _cache(Inline(path=PIP_CACHE, key=key))


def _cache(settings: dict[str, object]) -> Step:
    return {"uses": "actions/cache@v5", "with": settings}


def restore_carried(workflow: str, with_passes: bool) -> list[Step]:
    return [
        {"uses": "actions/cache/restore@v5", "with": {"path": path, "key": key + _RUN, "restore-keys": key}}
        for key, path in _carried(workflow, with_passes).items()
    ]


def upload_previous() -> Step:
    return upload_unpacked(_PREVIOUS_ARTIFACT, PREVIOUS)


def download_previous() -> Step:
    return _download(_PREVIOUS_ARTIFACT, PREVIOUS)


def save_carried(workflow: str, with_passes: bool) -> list[Step]:
    """Save the stores to the cache, and publish each under the name that the step `report` has given it, if any."""
    found: list[Step] = [
        {"uses": "actions/cache/save@v5", "if": UNLESS_CANCELLED, "with": {"path": path, "key": key + _RUN}}
        for key, path in _carried(workflow, with_passes).items()
    ]
    for store in ("history", "passes") if with_passes else ("history",):
        name, paths = f"steps.report.outputs.{store}", f"{REPORT}/{store}.sqlite\n{REPORT}/{INCLUDES}"
        found.append(upload_unpacked(expression(name), paths, f"always() && {name}"))
    return found


def _carried(workflow: str, with_passes: bool) -> dict[str, str]:
    """Return paths by key. A pull request reads its base branch's entries, and GitHub keeps its own apart."""
    passes = {"ci-lib.passes-run": CARRIED_PASSES} if with_passes else {}
    return {f"ci-lib-{workflow}-run": "\n".join(CARRIED), **passes}


def find_changes(outputs: dict[tuple[str, ...], str]) -> Step:
    """Each output is `false` if git can show that its paths are unchanged."""
    lines = [f"{shell.LOAD}; trust_checkout", _FIND_BASE]
    for paths, output in outputs.items():
        words = " ".join(shlex.quote(f":(glob){glob}") for glob in globs(paths))
        test = f'git diff --quiet "$base" HEAD -- {words}'
        lines.append(text.command(f'if {test}; then echo {output}=false >> "$GITHUB_OUTPUT"; fi'))
    is_push = "github.event_name == 'push' && github.ref_type == 'branch'"
    is_change = expression(f"github.event_name == 'pull_request' || ({is_push})")
    finding = run("Find the changes", lines, {"BEFORE": expression("github.event.before")}, is_change)
    return {**finding, "id": "changes"}
