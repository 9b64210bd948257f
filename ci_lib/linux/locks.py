"""File locks shared by every user of a host. A lock dies with the process that holds it."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ci_lib.linux import atomic
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.ipc.gang_files import claimed_ports_file

FOLDER_VARIABLE = "CI_LIB_LOCKS"


def folder() -> Path:
    # Not under TMPDIR, which differs from user to user.
    path = Path(os.environ.get(FOLDER_VARIABLE) or "/tmp/ci-lib-locks")
    with contextlib.suppress(OSError):  # if this matters, opening a lock will say so
        path.mkdir(parents=True)
        path.chmod(0o777)
    return path


def try_lock(path: Path) -> int | None:
    """Return a descriptor to close when done, or None if someone else holds the lock."""
    fd = _open(path)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def is_locked(path: Path) -> bool:
    fd = try_lock(path)
    if fd is not None:
        os.close(fd)
    return fd is None


def publish(path: Path, content: bytes) -> None:
    """Write a note beside the locks. It replaces another user's, and nobody reads half of it."""
    with contextlib.suppress(OSError), atomic.replacing(path) as draft:
        os.fchmod(draft.fileno(), 0o644)
        draft.write(content)


def owner(name: str) -> str:
    """Return the gang that has claimed this name. A claim is a link to the gang's folder, and ends with that."""
    try:
        gang = os.readlink(folder() / name)
        with contextlib.suppress(PermissionError):  # it is another user's, whose job is still there
            os.stat(gang)
    except FileNotFoundError:
        return ""
    return gang


def claim(name: str, gang: str, instead_of: str = "") -> bool:
    link = folder() / name
    with _exclusively():
        if owner(name) in ("", instead_of):
            with open(claimed_ports_file(gang), "a") as file:
                file.write(f"{link}\n")
            link.unlink(missing_ok=True)
            link.symlink_to(gang)
        return owner(name) == gang


def release_claims(gang: str) -> None:
    with contextlib.suppress(OSError), open(claimed_ports_file(gang)) as file, _exclusively():
        for link in file.read().splitlines():
            if os.readlink(link) == gang:
                os.unlink(link)


@contextlib.contextmanager
def _exclusively() -> Iterator[None]:
    fd = os.open(folder(), os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def _open(path: Path) -> int:
    """Open it only for reading, which is enough to lock a file that another user made."""
    try:
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        mask = os.umask(0)
        try:
            return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT, 0o644)
        finally:
            os.umask(mask)
    except OSError as error:
        raise InfrastructureError(
            f"cannot open the lock {path}: {error.strerror}. Make its folder writable for everyone who "
            f"runs tests here, or name another in {FOLDER_VARIABLE}."
        ) from None
