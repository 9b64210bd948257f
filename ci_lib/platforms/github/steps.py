"""The steps that generated jobs are made of. They use GitHub's own actions alone."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Sequence

from ci_lib.model import references
from ci_lib.model.pipeline import Cache
from ci_lib.model.slugs import digest, slug
from ci_lib.platforms.conditions import globs
from ci_lib.platforms.github import text
from ci_lib.platforms.github.text import expression
from ci_lib.platforms.scripts import CARRIED, CARRIED_PASSES, INSTALL, PREVIOUS
from ci_lib.platforms.writing import Inline

Step = dict[str, object]

UNLESS_CANCELLED = expression("!cancelled()")
CHECKOUT: Step = {"uses": "actions/checkout@v4", "with": Inline({"persist-credentials": False})}
# A test may print a line that starts with `::`, which the runner would obey.
NO_COMMANDS = 'echo "::stop-commands::ci-lib-$RANDOM$RANDOM$RANDOM"'
# In a container, the checkout belongs to another user.
TRUST_CHECKOUT = 'git config --global --add safe.directory "$PWD" 2>/dev/null || true'

_TRANSFER = "ci-lib-transfer"
_RUN = f"{expression('github.run_id')}-{expression('github.run_attempt')}"
_PREVIOUS_ARTIFACT = "ci-lib-previous"
_FIND_BASE = """\
base=HEAD^
if [ "$GITHUB_EVENT_NAME" = push ]; then base=$BEFORE; git fetch --quiet --depth=1 origin "$base" || true; fi"""


def run(name: str, lines: Iterable[str], env: dict[str, str] | None = None, when: str | None = None) -> Step:
    return {"name": name, "if": when, "env": env, "run": "\n".join(lines) + "\n"}


def install(source: str) -> tuple[list[str], dict[str, str]]:
    """The lines that install ci-lib, and the variables that they need. `source` may refer to secrets."""
    source = re.sub(r"\$(?:\{(\w+)\}|(\w+))", lambda found: f"{{env:{found[1] or found[2]}}}", source)
    default = text.command(f'[ -n "$CI_LIB_SOURCE" ] || CI_LIB_SOURCE={references.as_word(source)}')
    env = {"CI_LIB_SOURCE": expression("vars.CI_LIB_SOURCE"), **secrets(references.names_in([source]))}
    return [default, INSTALL.rstrip()], env


def secrets(names: Iterable[str]) -> dict[str, str]:
    """Under other names, since one that is not set must not hide the runner's own variable."""
    found = {
        name: f"secrets.{name}" if name == "GITHUB_TOKEN" else f"secrets.{name} || vars.{name}"
        for name in names
        if name == "GITHUB_TOKEN" or not name.upper().startswith("GITHUB_")
    }
    return {references.CALLERS_PREFIX + name: expression(source) for name, source in found.items()}


def upload(name: str, paths: Sequence[str], condition: str | None) -> list[Step]:
    """As one archive. An upload refuses some characters in a file's name, and loses permissions."""
    archive = f"{_TRANSFER}/$NAME.tar"
    pack = [
        f"shopt -s globstar nullglob; mkdir -p {_TRANSFER}; found=()",
        text.command(
            f'for path in {" ".join(map(text.glob, paths))}; do [ ! -e "$path" ] || found+=("$path"); done'
        ),
        f'tar -cf "{archive}" -T /dev/null -- "${{found[@]}}"',
    ]
    packing = run(f"Pack {name.rpartition('-')[2]}", pack, {"NAME": name}, condition)
    return [packing, upload_as_it_is(name, f"{_TRANSFER}/{name}.tar", condition)]


def upload_as_it_is(name: str, path: str, condition: str | None = None) -> Step:
    settings = {"name": name, "path": path, "overwrite": True, "if-no-files-found": "ignore"}
    return {"uses": "actions/upload-artifact@v4", "if": condition, "with": settings}


def download(pattern: str) -> list[Step]:
    unpack = [
        f'for archive in {_TRANSFER}/*.tar; do [ ! -e "$archive" ] || tar -xf "$archive"; done',
        f"rm -rf {_TRANSFER}",
    ]
    return [_download(pattern, _TRANSFER), run("Unpack", unpack)]


def _download(pattern: str, path: str) -> Step:
    """Unlike a name, a pattern may match nothing."""
    return {
        "uses": "actions/download-artifact@v4",
        "with": {"pattern": pattern, "path": path, "merge-multiple": True},
    }


def cache(one: Cache, cell: str) -> Step:
    prefix = f"{slug(one.paths[0], 40)}-{digest(repr(one.paths))}-{cell}-"
    files = ", ".join(map(text.string, globs(one.key_files)))
    # An entry never changes, so one that no file keys is saved anew by each run.
    keys = (
        {"key": prefix + expression(f"hashFiles({files})")}
        if files
        else {"key": prefix + _RUN, "restore-keys": prefix}
    )
    return {"uses": "actions/cache@v4", "with": {"path": "\n".join(map(text.value, one.paths)), **keys}}


def restore_carried(workflow: str, with_passes: bool) -> list[Step]:
    """One job reads the cache for all: shards that saw different durations would split differently."""
    carried = _carried(workflow, with_passes)
    restoring: list[Step] = [
        {"uses": "actions/cache/restore@v4", "with": {"path": path, "key": key + _RUN, "restore-keys": key}}
        for key, path in carried.items()
    ]
    return [*restoring, upload_as_it_is(_PREVIOUS_ARTIFACT, "\n".join(carried.values()))]


def download_carried() -> Step:
    return _download(_PREVIOUS_ARTIFACT, PREVIOUS)


def save_carried(workflow: str, with_passes: bool) -> list[Step]:
    return [
        {"uses": "actions/cache/save@v4", "if": UNLESS_CANCELLED, "with": {"path": path, "key": key + _RUN}}
        for key, path in _carried(workflow, with_passes).items()
    ]


def _carried(workflow: str, with_passes: bool) -> dict[str, str]:
    """Paths by key. A pull request reads its base branch's entries, and GitHub keeps its own apart from them."""
    passes = {"ci-lib.passes-run": CARRIED_PASSES} if with_passes else {}
    return {f"ci-lib-{workflow}-run": "\n".join(CARRIED), **passes}


def find_changes(outputs: dict[tuple[str, ...], str]) -> list[Step]:
    """Each output is `false` if git can show that its paths are unchanged."""
    lines = [TRUST_CHECKOUT, _FIND_BASE]
    for paths, output in outputs.items():
        words = " ".join(shlex.quote(f":(glob){glob}") for glob in globs(paths))
        test = f'git diff --quiet "$base" HEAD -- {words}'
        lines.append(text.command(f'if {test}; then echo {output}=false >> "$GITHUB_OUTPUT"; fi'))
    is_push = "github.event_name == 'push' && github.ref_type == 'branch'"
    is_change = expression(f"github.event_name == 'pull_request' || ({is_push})")
    finding = run("Find the changes", lines, {"BEFORE": expression("github.event.before")}, is_change)
    return [{"uses": "actions/checkout@v4", "with": Inline({"fetch-depth": 2})}, {**finding, "id": "changes"}]
