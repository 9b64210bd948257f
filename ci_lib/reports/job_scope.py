"""Which tests a job has looked for. That tells a test which no longer exists from one that was left out."""

from __future__ import annotations

import os

from ci_lib.model.batches import containers
from ci_lib.model.job_record import JobRecord
from ci_lib.reports.failure_text import selector


class JobScope:
    """It takes names that start from the folder which the command ran in, as `from_root` gives them."""

    def __init__(self, job: JobRecord) -> None:
        self.tests = {from_root(test, job.base) for test in (*job.attempts, *job.elsewhere)}
        self._left_out = {from_root(name, job.base) for name in job.left_out or ()}
        self._partly_left_out = {outer for name in self._left_out for outer in containers(name)}
        self._searched = set(job.header.paths or ["."])
        self.has_collected = bool(self.tests) or job.left_out is not None
        if not self.has_collected:
            self._searched = set()
        elif job.left_out is None and job.header.only is not None:  # as older journals have it
            self._searched = {from_root(name, job.base) for name in job.header.only}

    def has_searched(self, name: str) -> bool:
        return not self._searched.isdisjoint(containers(name))

    def covers(self, test: str) -> bool:
        """Say whether the job has run this case of another job, or would have if it still existed."""
        name = selector(test)
        if not name or test in self.tests:
            return test not in self._left_out
        is_left_out = name in self._partly_left_out or not self._left_out.isdisjoint(containers(name))
        return self.has_searched(name) and not is_left_out


def from_root(test: str, base: str) -> str:
    if not base or not selector(test):
        return test
    path, colons, rest = test.partition("::")
    return os.path.normpath(os.path.join(base, path)) + colons + rest
