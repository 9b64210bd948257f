"""Runs in a job's container as root. It gives the user what root's `setup` has made."""

from __future__ import annotations

import contextlib
import os
import sys


def main() -> None:
    """The arguments are the user's ids, the job's folder, and the mounts. Only the user's own mounts count."""
    (user, group), top, mounts = map(int, sys.argv[1:3]), sys.argv[3], sys.argv[4:]
    began = os.stat(__file__).st_ctime  # when it was copied in
    _hand_over(top, user, group, since=0)
    for mount in mounts:
        if os.stat(mount).st_uid == user:
            _hand_over(mount, user, group, since=began)


def _hand_over(top: str, user: int, group: int, since: float) -> None:
    device = os.lstat(top).st_dev
    for parent, folders, files in os.walk(top):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                found = os.lstat(path := os.path.join(parent, name))
                if found.st_dev != device and name in folders:
                    folders.remove(name)
                elif found.st_dev == device and found.st_uid == 0 and found.st_ctime > since:
                    os.lchown(path, user, group)
