"""This starts the root of the job's process tree. That comes first, so that it imports while the supervisor does."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from ci_lib.linux import boot, processes, scratch
from ci_lib.model.ipc.gang_files import GANG_VARIABLE, INPUTS_VARIABLE
from ci_lib.model.job_spec import JobSpec
from ci_lib.selection import log
from ci_lib.supervisor import environment


@dataclass(frozen=True)
class Root:
    """The root waits for its task on the channel."""

    scratch: str  # the job's temporary folder
    channel: int
    env: dict[str, str]
    modules: tuple[str, ...] = ()  # that it has preloaded without being asked


@contextlib.contextmanager
def started(spec: JobSpec, module: str = "ci_lib.worker.main") -> Iterator[Root]:
    """Run the module's `main`. At the end, the whole tree is ended, in whatever state it is."""
    folder = tempfile.mkdtemp(prefix="ci-lib-")
    try:
        env = {**environment.for_job(spec, os.environ), GANG_VARIABLE: folder}
        if spec.suite.records_passes:
            env[INPUTS_VARIABLE] = log.create(folder, spec.root, spec.results)
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [*boot.command(sys.executable, module), str(theirs.fileno())],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=[theirs.fileno()],
            )
        try:
            yield Root(folder, ours.detach(), env)
        finally:
            process.kill()
            process.wait()
            processes.end_descendants()
    finally:
        scratch.remove(folder)
