"""What `ci-lib init` finds in a repository, and the pipeline that it writes for it."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ci_lib.host.git import QUICK, GitError, git
from ci_lib.model.errors import UsageError
from ci_lib.platforms.variables import GITHUB, GITLAB
from ci_lib.platforms.writing import dump

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_TEST_FILES = ("test_*.py", "*_test.py")
_TEST_FOLDERS = ("test", "tests", "testing")
_TOOL_FOLDERS = frozenset(
    ("tool", "tools", "script", "scripts", "bin", "ci", "docs", "examples", "benchmarks")
)
_FOR_TESTS = (*_TEST_FOLDERS, "dev")
_REQUIREMENTS = (
    *("requirements-{}.txt", "requirements_{}.txt", "{}-requirements.txt", "{}_requirements.txt"),
    *("requirements/{}.txt", "requirements/requirements-{}.txt", "{}/requirements.txt"),
)
_NOT_OURS = ("build", "dist", "ci-results", "node_modules", "site-packages", "third_party", "vendor")

_PIPELINE = """\
# This file gives the nox sessions and the CI jobs. After a change, run `ci-lib {platform}`.
version: 1

{platform}:
  {install}

suites:
  {name}:  # nox -s {name}
    {tests}
    ranks: 2  # for tests with a bare @pytest.mark.ranks
    {packages}  # for the CPU job in CI
    # To run files side by side, if no test depends on the files or ports of another:
    # jobs: auto
    # To ask for NPUs, and to run on emulated ones where there are none:
    # backend: hccl
    # fallback: emulated

# For a nightly on your own runners, take the comment signs off these and off the last workflow.
# runners:
#   A2: {{count: 8, arch: arm64, tags: [ascend-a2]}}
# matrices:
#   pairings:
#     image: ascend
#     axes: {{device: A2, cann: [8.5.0, 9.0.0], torch: [2.7.1, 2.9.0], python: 3.11}}

workflows:
  merge-request:
    when: [merge_request, default_branch]
    stages:
      test: [{{suite: {name}}}]
  # nightly:
  #   when: [schedule, manual]
  #   stages:
  #     test: [{{suite: {name}, matrix: pairings}}]
"""
SUITE = "torch-tests"


def pipeline_text(root: Path, tests: Sequence[str], source: str, platform: str) -> str:
    install = _yaml_line("install", source) if source else "# install: git+https://HOST/GROUP/ci-lib.git"
    return _PIPELINE.format(
        name=SUITE,
        platform=platform,
        install=f"{install}  # where jobs get ci-lib",
        tests=_yaml_line("tests", tuple(tests)),
        packages=_yaml_line("fallback_packages", ("torch", "numpy", "pytest", *_own_packages(root))),
    )


def noxfile_text(file: str) -> str:
    argument = "" if file == "pipelines" else json.dumps(file, ensure_ascii=False)
    return f"from ci_lib.nox import add_sessions\n\nadd_sessions({argument})\n"


def find_tests(root: Path) -> list[str]:
    """Return the outermost folders that are named for tests, and the test files that are in none of them."""
    found = set()
    for file in _test_files(root):
        folders = (folder for folder in reversed(file.parents) if folder.name.lower() in _TEST_FOLDERS)
        if folder := next(folders, None):
            found.add(folder)
        elif not _is_tool(root, file):
            found.add(file.parent if file.parent.name else file)
    return sorted(path.as_posix() for path in found if found.isdisjoint(path.parents))


def platform_of(root: Path) -> str:
    """Choose the CI service by the host that the repository came from, or else by the CI files that it has."""
    with contextlib.suppress(GitError):
        url = git(root, "config", "--local", "remote.origin.url", timeout=QUICK)
        host = re.match(r"(?:\w+://)?(?:[^@/]*@)?([^:/]*)", url.lower())
        for name in (name for name in (GITHUB, GITLAB) if host and name in host[1]):
            return name
    return GITHUB if (root / ".github").is_dir() and not (root / ".gitlab-ci.yml").exists() else GITLAB


def own_source(root: Path) -> str:
    """Return what pip installed this ci-lib from, as pip would take it again, or nothing if pip did not record it."""
    try:
        origin = json.loads(metadata.distribution("ci-lib").read_text("direct_url.json") or "")
    except (metadata.PackageNotFoundError, ValueError):
        return ""
    url = urlsplit(origin["url"])
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    if url.scheme != "file":
        return str(origin["url"])
    path = Path(unquote(url.path))
    return f"./{path.relative_to(root).as_posix()}" if path.is_relative_to(root) else str(path)


def _test_files(root: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):
        is_foreign = {"pyvenv.cfg", "conda-meta", ".git"} & {*files, *folders} and Path(parent) != root
        folders[:] = (
            [] if is_foreign else [name for name in folders if name[0] != "." and name not in _NOT_OURS]
        )
        for file in () if is_foreign else files:
            if any(fnmatch.fnmatchcase(file, pattern) for pattern in _TEST_FILES):
                yield Path(parent, file).relative_to(root)


def _is_tool(root: Path, file: Path) -> bool:
    """Say whether the file is like tools/run_test.py, which starts tests and has none."""
    if not _TOOL_FOLDERS.isdisjoint(part.lower() for part in file.parts):
        return True
    with contextlib.suppress(OSError):
        source = (root / file).read_bytes()
        return bool(source.strip()) and not re.search(
            rb"(?m)^\s*((async )?def test|class (Test|.*TestCase))", source
        )
    return True


def _own_packages(root: Path) -> Iterator[str]:
    """Yield the project, and what its tests need: an extra of the package, or else a requirements file."""
    pyproject = _read_toml(root / "pyproject.toml")  # which may hold nothing but the settings of tools
    extras = pyproject.get("project", {}).get("optional-dependencies", {})
    extra = next((word for word in _FOR_TESTS if word in extras), "")
    names = (form.format(word) for word in _FOR_TESTS for form in _REQUIREMENTS if not extra)
    for name in ("requirements.txt", next((name for name in names if (root / name).is_file()), "")):
        if (root / name).is_file():
            yield f"--requirement={name}"
    if "project" in pyproject or "build-system" in pyproject or (root / "setup.py").is_file():
        yield f".[{extra}]" if extra else "."


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return dict(tomllib.loads(path.read_text("utf-8-sig"))) if path.is_file() else {}
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8, so pip cannot read it either. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct it, and run this again.") from None


def _yaml_line(key: str, value: object) -> str:
    return dump({key: value}).rstrip()
