"""A gang's work folder: links to the project's entries, so that it can read them and write its own."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from ci_lib.model.slugs import slug
from ci_lib.runner.context import Job

# Left over from runs outside ci-lib. Linked, they would be shared again.
_NEVER_LINKED = frozenset(
    (
        ".torchair_cache",
        "kernel_meta",
        "torch_compile_debug",
        "fusion_result.json",
        "__pycache__",
        "ci-results",
    )
)


class Workspace:
    def __init__(self, job: Job, label: str) -> None:
        number = next(job.numbers)
        self.name = f"{number}-{slug(label.rpartition('/')[2], 100)}"
        self.folder = job.scratch / f"work{number}"
        self.folder.mkdir()
        self._kept = Path(job.spec.results, "files", self.name)
        self._links: dict[str, str] = {}
        self.cwd = job.spec.root
        if job.suite.private_folder:
            self.cwd = str(self.folder)
            for entry in set(os.listdir(job.spec.root)) - _NEVER_LINKED:
                self._links[entry] = os.path.join(job.spec.root, entry)
                os.symlink(self._links[entry], f"{self.folder}/{entry}")

    def close(self) -> None:
        """Keeps, with the results, whatever the tests left there."""
        for entry in self._links:
            path = f"{self.folder}/{entry}"
            if os.path.islink(path):
                os.unlink(path)
        with contextlib.suppress(OSError):
            if os.listdir(self.folder):
                self._kept.parent.mkdir(exist_ok=True)
                shutil.move(self.folder, self._kept)
        shutil.rmtree(self.folder, ignore_errors=True)
