"""The temporary folders of a job and of its gangs."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile

from ci_lib.linux import build_locks, port_claims


def make_tmpdir(gang: str) -> str:
    """Beside the job's folder and with a very short name: a unix socket's path holds only 107 bytes."""
    while True:
        path = f"{tempfile.gettempdir()}/{os.urandom(2).hex()}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            os.symlink(path, f"{gang}/tmp")
            return path


def remove(job: str) -> None:
    for gang in glob.glob(f"{glob.escape(job)}/*/"):
        remove_gang(gang.rstrip("/"))
    shutil.rmtree(job, ignore_errors=True)


def remove_gang(gang: str) -> None:
    port_claims.release_all(gang)
    build_locks.remove_abandoned(gang)
    with contextlib.suppress(OSError):
        shutil.rmtree(os.readlink(f"{gang}/tmp"), ignore_errors=True)
    shutil.rmtree(gang, ignore_errors=True)
