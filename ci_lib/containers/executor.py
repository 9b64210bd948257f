"""Runs the supervisor in a container."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ci_lib.containers import container_setup
from ci_lib.containers.container import PROJECT, RESULTS, TOP, Container
from ci_lib.containers.container_setup import ContainerJob
from ci_lib.containers.streams import STDOUT
from ci_lib.execution import copied_project, local, redaction
from ci_lib.execution.cancellation import Cancellation
from ci_lib.execution.setup_commands import SetupError
from ci_lib.linux import baselines, boot
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import Event, Note, Started
from ci_lib.model.job_spec import SPECS, JobSpec
from ci_lib.model.results.records import Verdict
from ci_lib.model.secrets import Secrets
from ci_lib.model.text import clip, ending

_STAMP = f"{TOP}/tests-began"
_BASELINE_LOG = {baselines.COPY_VARIABLE: PROJECT, baselines.LOG_VARIABLE: f"{RESULTS}/{baselines.LOG}"}
_OUT_OF_MEMORY = (
    "the container ran out of memory, and the kernel killed a process in it\n"
    "Run fewer tests at once, with the suite's `jobs`, or give the engine more memory."
)


def run_contained(contained: ContainerJob, shell: str, spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
    """Run the job in a container. `shell` is the command that opens this cell, if there is one."""
    if spec.debug:
        raise UsageError(
            f"a container's rank cannot have the terminal. Debug in `{shell or 'docker run -it'}` instead."
        )
    inner, has_failed = _as_seen_inside(spec), False
    with contextlib.ExitStack() as stack:
        inside, held = yield from container_setup.prepare(contained, spec, stack)
        try:
            exported = yield from container_setup.set_up(inside, contained, spec, stop)
            inside.put_stamp(_STAMP)  # newer files are the tests', and not `setup`'s
            env = {**container_setup.variables(contained, spec), **exported, **_BASELINE_LOG}
            # The job knows the caller's secrets, but not those that `setup` has exported.
            secrets = Secrets(spec.suite.secret_names, exported)
            stack.callback(redaction.redact_logs, secrets, spec.results)  # once they have been fetched
            run = functools.partial(_run, inside, contained.python, env, inner)
            for event in redaction.run_redacted(secrets, run, spec, stop):
                if isinstance(event, Started):
                    held.show(event.test)
                if isinstance(event, Verdict) and event.outcome.is_bad:
                    has_failed = True
                    if event.signal == signal.SIGKILL and inside.ran_out_of_memory():
                        hints = (*event.hints, "The container ran out of memory.")
                        event = replace(event, hints=hints, infrastructure=True)
                yield event
        except (InfrastructureError, SetupError):
            is_memory = False
            with contextlib.suppress(InfrastructureError):
                is_memory = inside.ran_out_of_memory()
                yield from _fetch_results(inside, contained, spec)
            if not is_memory:
                raise
            raise InfrastructureError(_OUT_OF_MEMORY) from None
        yield from _fetch_results(inside, contained, spec)
        if has_failed and shell:
            yield Note(f"for a shell in this cell: {shell}")
        if has_failed and inside.ran_out_of_memory():
            raise InfrastructureError(_OUT_OF_MEMORY)


def _fetch_results(inside: Container, contained: ContainerJob, spec: JobSpec) -> Iterator[Note]:
    keep = boot.command(contained.python, "ci_lib.linux.project_copy")
    try:
        keeping = inside.start([*keep, PROJECT, RESULTS, _STAMP, *contained.hosted.artifacts], {})
        complaints = [line for _, line in keeping.stream.lines()]
    finally:  # a container that can start no process still has its logs
        inside.fetch(RESULTS, Path(spec.results))
    yield from copied_project.notes_on_written(spec)
    mounted = [mount.target for mount in contained.hosted.mounts]
    for file in copied_project.record_baselines(spec):
        if not any(map(file.is_relative_to, mounted)):
            raise UsageError(
                f"the baselines in {file} are lost with the container. Name a file in the project, "
                "or in one of the suite's `mounts`."
            )
    if inside.exit_code(keeping):
        complaint = b"".join(complaints[-1:]).decode(errors="replace")
        raise InfrastructureError(
            f"could not keep the files that the tests wrote in the container: {complaint}"
        )


def _as_seen_inside(spec: JobSpec) -> JobSpec:
    tests = []
    for test in spec.suite.tests:
        path, colons, rest = test.partition("::")
        relative = os.path.relpath(os.path.join(spec.root, path), spec.root)
        if relative.split("/")[0] == "..":
            raise UsageError(
                f"{path} is outside {spec.root}, which is all that the container gets. Run from a folder above it."
            )
        tests.append(relative + colons + rest)
    return replace(spec, suite=replace(spec.suite, tests=tuple(tests)), root=PROJECT, results=RESULTS)


def _run(
    inside: Container, python: str, env: dict[str, str], inner: JobSpec, spec: JobSpec, stop: Cancellation
) -> Iterator[Event]:
    supervisor = inside.start(boot.command(python, "ci_lib.supervisor.main"), env)
    supervisor.stream.send(SPECS.encode(inner))
    complaints: deque[bytes] = deque(maxlen=100)
    has_started = False

    def hang_up(insist: bool) -> None:
        (supervisor.stream.cut if insist else supervisor.stream.end_input)()

    def when_quiet() -> None:
        inside.confirm_alive()
        raise local.timeout_error()

    supervisor.stream.when_quiet = when_quiet
    with stop.handled_by(hang_up):
        for which, line in supervisor.stream.lines():
            if which == STDOUT and line:  # an empty one only shows that it is alive
                has_started = has_started or line.startswith(b'{"type"')
                yield local.decode(_with_our_paths(line, spec))
            elif line:
                complaints.append(line)
    if not stop.fault and (code := inside.exit_code(supervisor)):
        complaint = clip(b"\n".join(complaints).decode(errors="replace"), 4000)
        if code < 128 and not has_started:
            raise UsageError(
                f"the image's {python} could not start ci-lib, which needs Python 3.9 or later. "
                f"--python names another.\n{complaint}"
            )
        how = f"was {ending(128 - code)}" if code > 128 else ending(code)
        if code == 128 + signal.SIGKILL:
            how += ": it was stopped from outside ci-lib, or the host ran out of memory"
        raise InfrastructureError(f"ci-lib in the container {how}\n{complaint}".strip())


def _with_our_paths(line: bytes, spec: JobSpec) -> bytes:
    """Put the host's paths in, so that tracebacks and logs name files that the user can open."""
    for theirs, ours in ((RESULTS, spec.results), (PROJECT, spec.root)):
        line = line.replace(theirs.encode(), json.dumps(ours)[1:-1].encode())
    return line
