"""Packs a job's artifacts into its results. It also runs in a job's container."""

from __future__ import annotations

import glob
import os
import sys
import tarfile
from collections.abc import Sequence

ARCHIVE = "artifacts.tar"


def main() -> None:
    root, results, *patterns = sys.argv[1:]
    pack(root, results, patterns)


def files(folder: str, pattern: str) -> dict[str, int]:
    """Return the files at the pattern or below it, relative to the folder, each with the time of its last change."""
    found = {}
    for match in glob.glob(os.path.join(glob.escape(folder), pattern), recursive=True):
        paths = [match] if os.path.islink(match) or os.path.isfile(match) else []
        for parent, folders, names in () if paths else os.walk(match):
            links = (name for name in folders if os.path.islink(os.path.join(parent, name)))
            paths += (os.path.join(parent, name) for name in (*names, *links))
        found.update({os.path.relpath(path, folder): os.lstat(path).st_ctime_ns for path in paths})
    return found


def pack(root: str, results: str, patterns: Sequence[str]) -> None:
    names = {name for pattern in patterns for name in files(root, pattern)}
    own = sorted(name for name in names if not os.path.join(root, name).startswith(f"{results}/"))
    if own:
        with tarfile.open(os.path.join(results, ARCHIVE), "w") as archive:
            for name in own:
                archive.add(os.path.join(root, name), name, recursive=False)
