"""The executor of a submitted job. It starts the nodes, and reads the job's events from node 0."""

from __future__ import annotations

import base64
import contextlib
import functools
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from ci_lib.containers import archives, container_setup, images
from ci_lib.execution import Executor, copied_project, local
from ci_lib.execution.cancellation import Cancellation, Cancelled
from ci_lib.linux import boot, liveness
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import Event, Note
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.nodes import NodeError, per_node
from ci_lib.model.pipeline import Cluster, Pipeline
from ci_lib.model.plan import PlannedJob
from ci_lib.model.text import headline
from ci_lib.nodes import identity
from ci_lib.nodes.clusters import kubernetes, node_program, slurm
from ci_lib.nodes.clusters.node_program import NAME_MARK, RESULTS_MARK, SUBMISSIONS, Submission
from ci_lib.nodes.clusters.streams import NodeStreams
from ci_lib.platforms.scripts import USE_CANN


def executor_for(pipeline: Pipeline, job: PlannedJob, python: str | None) -> Executor:
    return functools.partial(_submit, job, images.registry_of(pipeline), python)


def _submit(
    job: PlannedJob, registry: str, python: str | None, spec: JobSpec, stop: Cancellation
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
            attachment = yield from kubernetes.start(cluster, spec.suite, values, program, stack)
        else:
            attachment = slurm.attachment(cluster, spec.suite, values, program)
        env = container_setup.callers_variables(job.hosted, spec) if cluster.pod else {}
        env |= copied_project.baseline_variables(spec)
        hosted = replace(job.hosted, default=None)
        token, port = secrets.token_hex(32), secrets.choice(identity.PORTS)
        streams = stack.enter_context(contextlib.closing(NodeStreams(attachment, archive)))
        streams.send(SUBMISSIONS.encode(Submission(spec, hosted, token, port, attachment.first_address, env)))
        yield from _events(streams, cluster, spec, stop)
    yield from copied_project.notes_on_written(spec)
    if (outside := copied_project.record_baselines(spec)) and cluster.pod:
        yield Note(
            f"{min(outside)} was recorded in a pod, and is kept only if it is on a volume", warning=True
        )


def _placeholders(job: PlannedJob, cluster: Cluster, registry: str, spec: JobSpec) -> dict[str, str]:
    suite = spec.suite
    of_tests = (
        max(override.devices or 0, override.requires.devices)
        for override in suite.overrides
        if override.disabled is None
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
    has_own_python = is_copied or cluster.uses_images
    python = (python if has_own_python else python and local.choose_python(python)) or cluster.python
    words = [
        python or ("python3" if has_own_python else local.choose_python(None)),
        "-c",
        node_program.BOOT,
        f"{cluster.wait:g}",
    ]
    return (
        ["bash", "-c", f'{USE_CANN}use_cann >&2 </dev/null\nexec "$@"', "-", *words]
        if cluster.uses_images
        else words
    )


def _pack(file: IO[bytes], root: Path | None, job: PlannedJob) -> IO[bytes]:
    archive = archives.Archive(file, is_compressed=True)
    archive.add("ci_lib", boot.PACKAGE, lambda path: path.name == "__pycache__")
    if root:
        leave_out = functools.partial(container_setup.is_left_out, with_git=bool(job.hosted.setup))
        archive.add(node_program.PROJECT, root.resolve(), leave_out)
    return archive.sealed()


def _events(streams: NodeStreams, cluster: Cluster, spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
    has_begun, said = False, ""

    def cancel(insist: bool) -> None:
        if insist or not has_begun:
            raise Cancelled
        streams.end_input()

    with tempfile.TemporaryFile() as results, stop.handled_by(cancel):
        while line := streams.read_line(2 * liveness.answer_seconds() if has_begun else cluster.wait):
            is_output, text = line
            has_begun |= is_output
            if not is_output:
                yield Note(said := headline(text.decode(errors="replace"), 1000))
            elif text.startswith(NAME_MARK):
                streams.send(f"{identity.slurm_address(text[1:].decode().strip())}\n".encode())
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
