"""The temporary folders of a job and of its gangs.

A test may move a file of the user's into its TMPDIR or its work folder, which then holds the only copy.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import stat
import tempfile

from ci_lib.linux import build_locks, locks


def make_tmpdir(gang: str) -> str:
    """Make it beside the job's folder, with a very short name: a unix socket's path holds only 107 bytes."""
    while True:
        path = f"{tempfile.gettempdir()}/{os.urandom(2).hex()}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            os.symlink(path, f"{gang}/tmp")
            return path


def workdir_of(gang: str) -> str:
    return f"{gang}/work"


def make_workdir(gang: str, kept: str) -> None:
    """Note beside it where its files will go, so that they get there even if the supervisor is killed."""
    os.mkdir(workdir_of(gang))
    os.symlink(kept, f"{gang}/kept")


def keep_workdir(gang: str) -> None:
    """Move the work folder to the results. If that fails, the error says where the whole folder has stayed."""
    workdir, note = workdir_of(gang), f"{gang}/kept"
    if not os.path.islink(note):
        return
    kept = os.readlink(note)
    os.unlink(note)
    with contextlib.suppress(OSError):
        os.rmdir(workdir)
    if not os.path.lexists(workdir):  # it was empty, or the test has removed it
        return
    # First it leaves the job's folder, which will be removed.
    refuge = tempfile.mkdtemp(prefix="ci-lib-work-", dir=os.path.dirname(os.path.dirname(gang)))
    os.rename(workdir, f"{refuge}/work")
    try:
        os.makedirs(os.path.dirname(kept), exist_ok=True)
        shutil.move(f"{refuge}/work", kept, _copy_if_regular)
    except OSError as error:
        raise OSError(f"it stays in {refuge}/work: {error}") from error
    os.rmdir(refuge)


def remove(job: str) -> None:
    """Remove the job's folder."""
    if remove_gangs(job):
        shutil.rmtree(job, ignore_errors=True)


def remove_gangs(job: str) -> bool:
    """Remove the folders of the gangs that have not ended in order. Return False if a work folder has to stay."""
    gangs = [folder.rstrip("/") for folder in glob.glob(f"{glob.escape(job)}/[0-9]*/")]
    for gang in gangs:
        with contextlib.suppress(OSError):
            keep_workdir(gang)
        remove_gang(gang, is_orderly=False)
    return not any(os.path.lexists(workdir_of(gang)) for gang in gangs)


def remove_gang(gang: str, is_orderly: bool) -> str:
    """Remove the gang's folders, and return its TMPDIR if that has to stay.

    A test that was cut short may not have put back what it had moved. Nothing shows whose a file is, so all stay.
    """
    locks.release_claims(gang)
    build_locks.remove_abandoned(gang)
    left = ""
    with contextlib.suppress(OSError):
        tmpdir = os.readlink(f"{gang}/tmp")
        if not is_orderly and _holds_a_file(tmpdir):
            left = tmpdir
        else:
            shutil.rmtree(tmpdir, ignore_errors=True)
    if not os.path.lexists(workdir_of(gang)):  # it is still there only if the disk had no room to move it
        shutil.rmtree(gang, ignore_errors=True)
    return left


def _copy_if_regular(source: str, target: str) -> None:
    """A socket or a pipe holds no data, and cannot be copied."""
    if stat.S_ISREG(os.lstat(source).st_mode):
        shutil.copy2(source, target)


def _holds_a_file(folder: str) -> bool:
    """A link counts as a file, and so does a folder that cannot be read."""
    try:
        with os.scandir(folder) as entries:
            return any(
                entry.is_symlink() or entry.is_file() or (entry.is_dir() and _holds_a_file(entry.path))
                for entry in entries
            )
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
