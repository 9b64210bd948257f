"""Chooses the folder in which compiled kernels outlast a job. `worker/patches/kernel_cache.py` uses it."""

from __future__ import annotations

import os

from ci_lib.linux import user_cache
from ci_lib.model.ipc.gang_files import kernels_link
from ci_lib.supervisor.job import Job

VARIABLE = "CI_LIB_KERNELS"


def publish(job: Job) -> None:
    """Tests change their own HOME, so it is read here. The folder is made by the first build."""
    if folder := os.environ.get(VARIABLE, user_cache.folder("kernels")):
        os.symlink(os.path.abspath(folder), kernels_link(str(job.scratch)))
