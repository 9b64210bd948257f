"""Keeps what tests write in a copy of the project, which is about to be removed. It also runs in a container."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Sequence

from ci_lib.linux import artifacts

WRITTEN = "files/project"  # within the job's results


def main() -> None:
    root, results, stamp, *patterns = sys.argv[1:]
    keep_written(root, results, stamp, patterns)


def keep_written(root: str, results: str, stamp: str, patterns: Sequence[str]) -> None:
    """Pack the artifacts, and copy every other file that is newer than `stamp` to the results."""
    artifacts.pack(root, results, patterns)
    packed = {name for pattern in patterns for name in artifacts.files(root, pattern)}
    if not os.path.exists(stamp):  # no test has run
        return
    since = os.stat(stamp).st_ctime_ns
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if not _is_cache(os.path.join(parent, name))]
        for path in (os.path.join(parent, name) for name in names):
            name = os.path.relpath(path, root)
            is_file = os.path.isfile(path) and not os.path.islink(path)
            if is_file and name not in packed and os.stat(path).st_ctime_ns > since:
                kept = os.path.join(results, WRITTEN, name)
                os.makedirs(os.path.dirname(kept), exist_ok=True)
                with contextlib.suppress(PermissionError):  # a test has made it unreadable
                    shutil.copyfile(path, kept)


def _is_cache(folder: str) -> bool:
    is_tagged = os.path.exists(os.path.join(folder, "CACHEDIR.TAG"))
    return is_tagged or os.path.basename(folder) in ("__pycache__", ".git")
