"""Submits a job that needs several nodes, and reads its events from node 0.

Slurm and Kubernetes only place the nodes and connect their standard streams to us. All else goes through
those streams: this package, the project if need be, the token, and in the other direction the results.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import math
import os
import queue
import secrets
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from ci_lib.containers import archives, container_setup, images
from ci_lib.execution import Executor, copied_project, local
from ci_lib.execution.cancellation import Cancellation, Cancelled
from ci_lib.linux import boot, liveness, processes
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import Event, Note
from ci_lib.model.nodes import NodeError, per_node
from ci_lib.model.pipeline import Cluster, Pipeline
from ci_lib.model.plan import Job
from ci_lib.model.slugs import slug
from ci_lib.model.suite import JobSpec
from ci_lib.model.text import headline
from ci_lib.nodes import kubernetes, places, submitted
from ci_lib.nodes.link import in_background
from ci_lib.nodes.submitted import RESULTS_MARK, SUBMISSIONS, Submission
from ci_lib.pipeline import axes
from ci_lib.platforms.scripts import USE_CANN

_BEAT_SECONDS, _EXIT_SECONDS = 5, 15


def executor_for(pipeline: Pipeline, job: Job, python: str | None) -> Executor:
    return functools.partial(_submit, job, images.registry_of(pipeline), python)


def _submit(
    job: Job, registry: str, python: str | None, spec: JobSpec, stop: Cancellation
) -> Iterator[Event]:
    cluster = job.cluster
    assert cluster
    tool = "kubectl" if cluster.pod else "srun"
    if not shutil.which(tool):
        raise UsageError(
            f"the suite needs {spec.suite.nodes} nodes of the cluster {cluster.name!r}, and this machine has no "
            f"{tool}. Run it where there is one, or try it on this machine alone with --nnodes 1."
        )
    is_copied, values = bool(cluster.pod) or cluster.copy_project, _placeholders(job, cluster, registry, spec)
    program = _program(cluster, python, is_copied)
    with contextlib.ExitStack() as stack:
        archive = _pack(
            stack.enter_context(tempfile.TemporaryFile()), Path(spec.root) if is_copied else None, job
        )
        yield Note(f"asking {cluster.name} for {spec.suite.nodes} nodes")
        if cluster.pod:
            commands, address = yield from kubernetes.start(cluster, spec.suite, values, program, stack)
        else:
            commands, address = [[*_srun(cluster, spec, values), *program]], ""
        env = container_setup.callers_variables(job.hosted, spec) if cluster.pod else {}
        env |= copied_project.baseline_variables(spec)
        hosted = replace(job.hosted, default=None)
        submission = Submission(
            spec, hosted, secrets.token_hex(32), secrets.choice(places.PORTS), address, env
        )
        streams = stack.enter_context(
            contextlib.closing(_Streams(commands, archive, SUBMISSIONS.encode(submission)))
        )
        yield from _events(streams, cluster, spec, stop)
    yield from copied_project.notes_on_written(spec)
    if (outside := copied_project.record_baselines(spec)) and cluster.pod:
        yield Note(
            f"{min(outside)} was recorded in a pod, and is kept only if it is on a volume", warning=True
        )


def _placeholders(job: Job, cluster: Cluster, registry: str, spec: JobSpec) -> dict[str, str]:
    suite = spec.suite
    of_tests = (
        max(one.devices or 0, one.requires.devices) for one in suite.overrides if one.disabled is None
    )
    devices = per_node(max(suite.world_size, suite.requires.devices, *of_tests), suite.nodes)
    values = {**job.axes, "nodes": str(suite.nodes), "devices": str(devices)}
    if job.image and cluster.uses_images:
        image = images.image_for_cell(Path(spec.root), job.image, job.axes, cluster.arch, registry)
        if image.recipe and not registry:
            raise UsageError(
                "a cluster pulls its images. Set `registry` in the pipeline, and run `ci-lib build --push`."
            )
        values["image"] = image.remote if image.recipe else image.name
    return values


def _program(cluster: Cluster, python: str | None, is_copied: bool) -> list[str]:
    """With a shared folder, the nodes are taken to share our environment too."""
    is_apart = is_copied or cluster.uses_images
    python = (python if is_apart else python and local.choose_python(python)) or cluster.python
    words = [
        python or ("python3" if is_apart else local.choose_python(None)),
        "-c",
        submitted.BOOT,
        f"{cluster.wait:g}",
    ]
    return (
        ["bash", "-c", f'{USE_CANN}use_cann >&2 </dev/null\nexec "$@"', "-", *words]
        if cluster.uses_images
        else words
    )


def _srun(cluster: Cluster, spec: JobSpec, values: dict[str, str]) -> list[str]:
    own = [axes.fill(word, values) for word in cluster.srun]
    if any("{image}" in word for word in own):
        raise UsageError(
            f"the cluster {cluster.name!r} takes an {{image}}, and this job has none. Name a cell."
        )
    count, name = spec.suite.nodes, f"ci-lib-{slug(spec.suite.name, 60)}"
    # Ours come last, and so hold. A node that dies is for the others to report.
    ours = (
        f"--nodes={count}",
        f"--ntasks={count}",
        "--ntasks-per-node=1",
        "--input=all",
        "--kill-on-bad-exit=0",
        "--wait=0",
    )
    return ["srun", f"--job-name={name}", *own, *ours]


def _pack(file: IO[bytes], root: Path | None, job: Job) -> IO[bytes]:
    archive = archives.Archive(file, is_compressed=True)
    archive.add("ci_lib", boot.PACKAGE, lambda path: path.name == "__pycache__")
    if root:
        leave_out = functools.partial(container_setup.is_left_out, with_git=bool(job.hosted.setup))
        archive.add(submitted.PROJECT, root.resolve(), leave_out)
    return archive.sealed()


def _events(streams: _Streams, cluster: Cluster, spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
    has_begun, said = False, ""

    def call_off(insist: bool) -> None:
        if insist or not has_begun:
            raise Cancelled
        streams.end_input()

    with tempfile.TemporaryFile() as results, stop.handled_by(call_off):
        while line := streams.next(2 * liveness.answer_seconds() if has_begun else cluster.wait):
            is_output, text = line
            has_begun |= is_output
            if not is_output:
                yield Note(said := headline(text.decode(errors="replace"), 1000))
            elif text.strip() == RESULTS_MARK:
                results.seek(0)
                archives.unpack(results, Path(spec.results))
                streams.is_over = True
                return
            elif text.startswith(RESULTS_MARK):
                results.write(base64.b64decode(text[1:]))
            elif text.strip():
                yield local.decode(text)
    why = f" ({said})" if said else ""
    if has_begun:
        raise NodeError(f"node 0 has died, or the connection to it was lost{why}")
    if streams.has_ended:
        raise InfrastructureError(f"the cluster {cluster.name!r} did not start the job{why}")
    raise InfrastructureError(
        f"{cluster.name!r} gave no nodes within {cluster.wait:g} s{why}. Raise the cluster's `wait`."
    )


class _Streams:
    """The processes that stand for the nodes' standard streams. The first one's output is node 0's."""

    def __init__(self, commands: Sequence[Sequence[str]], archive: IO[bytes], submission: bytes) -> None:
        self._lines: queue.Queue[tuple[bool, bytes] | None] = queue.Queue(1000)
        self._ending = threading.Event()
        self.has_ended = self.is_over = False
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._processes = [
            # Ctrl-C is for us. Should we be killed, a job that is still queued is withdrawn.
            subprocess.Popen(command, start_new_session=True, preexec_fn=processes.stop_with_parent, **pipes)  # type: ignore[call-overload]
            for command in commands
        ]
        for process in self._processes:
            in_background(functools.partial(self._feed, process.stdin, archive, submission))
            in_background(functools.partial(self._read_all, process))

    def next(self, seconds: float) -> tuple[bool, bytes] | None:
        """A line, and whether it is node 0's output. None at the end of that, or after so long a silence."""
        for _ in range(math.ceil(seconds)):  # so that a pause of this process counts as one second
            with contextlib.suppress(queue.Empty):
                line = self._lines.get(timeout=1)
                self.has_ended = line is None
                return line
        return None

    def end_input(self) -> None:
        self._ending.set()

    def close(self) -> None:
        """srun cancels its job when it is told to end."""
        self.end_input()
        for process in self._processes:
            for end in (*[lambda: None] * self.is_over, process.terminate, process.kill):
                end()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_SECONDS)
                    break

    def _feed(self, stdin: IO[bytes], archive: IO[bytes], submission: bytes) -> None:
        with contextlib.suppress(OSError, ValueError), stdin:
            size = os.fstat(archive.fileno()).st_size
            stdin.write(b"%d\n" % size)
            for start in range(0, size, 1 << 20):
                stdin.write(os.pread(archive.fileno(), 1 << 20, start))
            stdin.write(submission)
            stdin.flush()
            while not self._ending.wait(_BEAT_SECONDS):
                stdin.write(b"\n")
                stdin.flush()

    def _read_all(self, process: subprocess.Popen[bytes]) -> None:
        is_first = process is self._processes[0]
        complaints = in_background(functools.partial(self._read, process.stderr, False))
        self._read(process.stdout, is_first)
        complaints.join()
        if is_first:
            self._lines.put(None)

    def _read(self, stream: IO[bytes] | None, is_output: bool) -> None:
        assert stream
        with stream:
            for line in stream:
                if is_output or line.strip():
                    self._lines.put((is_output, line))
