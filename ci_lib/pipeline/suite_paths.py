"""A suite's `tests`: paths, node ids and globs; exclusions, after `!`; and files of those, after `@`."""

from __future__ import annotations

import glob
import os
import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

from ci_lib.model.batches import containers
from ci_lib.model.errors import UsageError
from ci_lib.pipeline.fields import why_missing
from ci_lib.pipeline.problems import Place, Problems
from ci_lib.pipeline.reading import lines_of

_NO_TESTS = ("conftest.py", "__init__.py", "__pycache__")


def expand(
    entries: Iterable[tuple[str, Place]], root: Path, problems: Problems
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the tests, and what is excluded within them. A name that exists always means itself."""
    tests: list[str] = []
    excluded: list[str] = []
    for entry, place in _with_lists(entries, root, problems):
        if entry.startswith("!") and not _exists(root, entry):
            try:
                excluded += map(_normal, _matches(entry[1:].strip(), root))
            except UsageError:
                problems.warn(place, f"{entry!r} excludes nothing. Correct it or remove it.")
        else:
            with problems.at(place):
                tests += _matches(entry, root)
    unwanted = set(excluded)
    kept = [test for test in dict.fromkeys(tests) if unwanted.isdisjoint(containers(_normal(test)))]
    return tuple(kept), tuple(dict.fromkeys(excluded))


def _with_lists(
    entries: Iterable[tuple[str, Place]], root: Path, problems: Problems
) -> Iterator[tuple[str, Place]]:
    for entry, place in entries:
        if not entry.startswith("@") or _exists(root, entry):
            yield entry, place
        elif complaint := why_missing(root, entry[1:].strip()):
            problems.error(place, f"tests: {complaint}")
        else:
            path = Path(os.path.relpath(root / entry[1:].strip()))
            for number, line in enumerate(lines_of(path, problems), 1):
                if text := f" {line}".partition(" #")[0].strip():
                    yield text, Place(str(path), number)


def _matches(entry: str, root: Path) -> list[str]:
    path, colons, rest = entry.partition("::")
    if _exists(root, entry):
        return [entry]
    if not glob.has_magic(path):
        raise UsageError(f"tests: {why_missing(root, path)}")
    found = sorted(glob.glob(path, root_dir=root, recursive=True))
    found = [
        name.rstrip("/")
        for name in found
        if not set(_NO_TESTS) & set(name.split("/")) and (name.endswith(".py") or (root / name).is_dir())
    ]
    if not found:
        raise UsageError(f"tests: No Python file or folder matches {path!r}. Globs start from {root}.")
    return [name + colons + rest for name in found]


def _exists(root: Path, entry: str) -> bool:
    return os.path.exists(root / entry.partition("::")[0])


def _normal(name: str) -> str:
    path, colons, rest = name.partition("::")
    return posixpath.normpath(path) + colons + rest
