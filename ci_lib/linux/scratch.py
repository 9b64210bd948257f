"""The temporary folders of a job and of its gangs."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile

from ci_lib.linux import build_locks
from ci_lib.ports import claims as port_claims


def make_tmpdir(gang: str) -> str:
    """Beside the job's folder and with a very short name: a unix socket's path holds only 107 bytes."""
    while True:
        path = f"{tempfile.gettempdir()}/{os.urandom(2).hex()}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            os.symlink(path, f"{gang}/tmp")
            return path


def workdir_of(gang: str) -> str:
    return f"{gang}/work"


def make_workdir(gang: str, kept: str) -> None:
    """Notes beside it where its files will go, so that they get there even if the supervisor is killed."""
    os.mkdir(workdir_of(gang))
    os.symlink(kept, f"{gang}/kept")


def keep_workdir(gang: str) -> None:
    """Afterwards there is no work folder, even if this raises. The test may have removed or replaced it."""
    workdir, note = workdir_of(gang), f"{gang}/kept"
    if not os.path.islink(note):
        return
    kept = os.readlink(note)
    os.unlink(note)
    with contextlib.suppress(OSError):
        os.rmdir(workdir)
    if os.path.lexists(workdir):
        leaving = os.path.join(tempfile.mkdtemp(dir=gang), "work")
        os.rename(workdir, leaving)
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        shutil.move(leaving, kept)


def remove(job: str) -> None:
    """For the gangs that are still there, something has gone wrong."""
    for gang in (folder.rstrip("/") for folder in glob.glob(f"{glob.escape(job)}/*/")):
        with contextlib.suppress(OSError):
            keep_workdir(gang)
        remove_gang(gang, is_orderly=False)
    shutil.rmtree(job, ignore_errors=True)


def remove_gang(gang: str, is_orderly: bool) -> str:
    """Returns the gang's TMPDIR if that has to stay.

    A test may move something of the user's there for a while. If we stop it meanwhile, that is the only copy.
    """
    port_claims.release_all(gang)
    build_locks.remove_abandoned(gang)
    left, link = "", f"{gang}/tmp"
    with contextlib.suppress(OSError):
        tmpdir = os.readlink(link)
        if not is_orderly and _holds_older_file(tmpdir, os.lstat(link).st_mtime_ns):
            left = tmpdir
        else:
            shutil.rmtree(tmpdir, ignore_errors=True)
    shutil.rmtree(gang, ignore_errors=True)
    return left


def _holds_older_file(folder: str, made: int) -> bool:
    """A file keeps its time when it is moved."""
    files = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return any(os.lstat(file).st_mtime_ns < made for file in files)
