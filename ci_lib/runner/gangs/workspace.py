"""Where one batch of tests runs, and what becomes of the files that it leaves."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from ci_lib.model.ipc.protocol import Cover
from ci_lib.model.slugs import slug
from ci_lib.runner.context import JobContext


class Workspace:
    def __init__(
        self, job: JobContext, label: str, cover: Cover | None = None, is_shared: bool = False
    ) -> None:
        """`is_shared`: other gangs may be in the real folder too."""
        self._job, self._cover = job, cover
        number = next(job.numbers)
        self._kept = Path(job.spec.results, "files", f"{number}-{name_of(label)}")
        self.folder_use = None if cover else job.folder.enter()
        self.workdir = job.folder.path  # what `world.workdir` names: a folder that no other gang writes to
        if not job.suite.private_folder or (is_shared and not cover):
            self.workdir = f"{job.scratch}/work{number}"
            os.mkdir(self.workdir)
            if job.suite.private_folder:
                job.folder.link_into(Path(self.workdir))

    @property
    def is_covered(self) -> bool:
        return self._cover is not None

    def disturbance(self) -> str:
        """Says so once if gangs have been adding files side by side, and makes them take turns from then on."""
        job = self._job
        what = self.folder_use.disturbance() if self.folder_use else ""
        if what and not job.folder.is_contested:
            job.folder.is_contested = True
            job.warn(
                f"tests that ran side by side made {what} in the project's folder, and may have seen each "
                "other's files. Private folders need a mount namespace, which cannot be had here, so files "
                "now run one at a time. --jobs 1 does that from the start; the suite's "
                "`private_folder: false` never does."
            )
        return what

    def close(self) -> None:
        """Keeps, with the results, whatever the tests left."""
        folder = self._job.folder
        self.disturbance()
        if self.workdir != folder.path:
            for entry in os.scandir(self.workdir):
                if entry.is_symlink() and os.readlink(entry) == f"{folder.path}/{entry.name}":
                    os.unlink(entry)
            with contextlib.suppress(OSError):
                if os.listdir(self.workdir):
                    self._kept.parent.mkdir(exist_ok=True)
                    shutil.move(self.workdir, self._kept)
            shutil.rmtree(self.workdir, ignore_errors=True)
        folder.clear_cover(self._cover, self._kept) if self._cover else folder.leave(self._kept)


def name_of(label: str) -> str:
    return slug(label.rpartition("/")[2], 100)
