"""Which gang of this host uses a fixed port. A claim is a link to the gang's folder, and ends with that."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ci_lib.linux import locks
from ci_lib.model.ipc.gang_files import claimed_ports_file


def owner(port: int) -> str:
    link = _link(port)
    try:
        gang = os.readlink(link)
        with contextlib.suppress(PermissionError):  # another user's, whose job is still there
            os.stat(gang)
    except FileNotFoundError:
        return ""
    return gang


def claim(port: int, gang: str, instead_of: str = "") -> bool:
    with _exclusively():
        if owner(port) in ("", instead_of):
            with open(claimed_ports_file(gang), "a") as file:
                file.write(f"{_link(port)}\n")
            _link(port).unlink(missing_ok=True)
            _link(port).symlink_to(gang)
        return owner(port) == gang


def release_all(gang: str) -> None:
    with contextlib.suppress(OSError), open(claimed_ports_file(gang)) as file, _exclusively():
        for link in file.read().splitlines():
            if os.readlink(link) == gang:
                os.unlink(link)


def _link(port: int) -> Path:
    return locks.folder() / f"port-{port}-of-{os.stat('/proc/self/ns/net').st_ino}"


@contextlib.contextmanager
def _exclusively() -> Iterator[None]:
    folder = os.open(locks.folder(), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
