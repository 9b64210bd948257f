"""Finds and reads a suite's source files, without running them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

_MAX_BYTES = 500_000
_NEVER_COLLECTED = ("build", "dist", "node_modules", "venv", "site-packages", "ci-results")


def read(file: str) -> str:
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as source:
            return source.read(_MAX_BYTES)
    except OSError:
        return ""


def test_files(place: str) -> Iterator[str]:
    """Yield the file itself, or those in a folder that pytest collects by default, in its order."""
    if not os.path.isdir(place):
        yield place
        return
    for entry in sorted(os.scandir(place), key=lambda entry: entry.name):
        if not entry.is_dir():
            yield from [entry.path] if re.fullmatch(r"test_.*\.py|.*_test\.py", entry.name) else ()
        elif entry.name[0] != "." and entry.name not in _NEVER_COLLECTED and not entry.is_symlink():
            yield from () if os.path.exists(f"{entry.path}/pyvenv.cfg") else test_files(entry.path)


def conftests_above(file: str, root: str) -> list[str]:
    found: list[str] = []
    folder = file
    while folder not in (root, "/"):
        folder = os.path.dirname(folder)
        found.insert(0, f"{folder}/conftest.py")
    return list(filter(os.path.exists, found))
