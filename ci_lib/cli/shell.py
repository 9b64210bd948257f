"""`ci-lib shell`: a shell in a cell, as a job has it just before its tests."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ci_lib.containers import container_setup, images
from ci_lib.containers.container import Container, Exec
from ci_lib.execution.cancellation import Cancellation, Cancelled
from ci_lib.execution.setup_commands import SetupError
from ci_lib.host import executor_choice, placement
from ci_lib.model import references
from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.events import Note
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.pipeline import Pipeline
from ci_lib.model.plan import PlannedJob
from ci_lib.pipeline import load, plan
from ci_lib.supervisor.environment import stated

T = TypeVar("T")

_SHELL = ("sh", "-c", 'exec "$(command -v bash || echo sh)"')


def run(args: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise UsageError("a shell in a cell needs Linux.")
    pipeline = load(Path(args.file))
    job = _chosen_job(pipeline, args)
    assert job.image
    contained, stop = (
        container_setup.ContainerJob(
            job.image,
            job.hosted,
            images.registry_of(pipeline),
            takes_devices=not placement.lacks_devices(job),
        ),
        Cancellation(),
    )
    if not contained.takes_devices:
        print("warning: this machine has no such device, so the container gets none.", file=sys.stderr)
    try:
        with stop.on_signals(), contextlib.ExitStack() as stack:
            results = stack.enter_context(tempfile.TemporaryDirectory())
            suite = replace(job.hosted.suite, secret_names=pipeline.secret_names)
            spec = JobSpec(suite, str(pipeline.root), results, 0, job.cell)
            inside, _ = _print_notes(container_setup.prepare(contained, spec, stack))
            env = {"PYTEST_PLUGINS": "ci_lib.pytest_plugin", **container_setup.variables(contained, spec)}
            try:
                env |= _print_notes(container_setup.set_up(inside, contained, spec, stop))
            except SetupError as error:  # which may be the very thing to look into
                print(f"warning: {error}", file=sys.stderr)
            terminal = os.isatty(0) and os.isatty(1)
            env |= {"TERM": os.environ.get("TERM", "xterm")} if terminal else {}
            with_env = ("sh", "-c", f'{references.as_export(stated(spec))}; exec "$@"', "sh")
            process = inside.start([*with_env, *(args.pytest_args or _SHELL)], env, terminal=terminal)
            _relay_streams(inside, process, terminal)
            return inside.exit_code(process)
    except Cancelled:
        assert stop.fault
        return stop.fault.exit_code


def _chosen_job(pipeline: Pipeline, args: argparse.Namespace) -> PlannedJob:
    if args.name not in pipeline.suites:
        raise UsageError(f"Unknown suite {args.name!r}. {suggest(args.name, pipeline.suites)}")
    job, *others = plan(pipeline, args.name, args.matrix, args.cell or ()).jobs
    if others:
        cells = ", ".join(choice.cell_id for choice in (job, *others[:9]))
        raise UsageError(f"That is {1 + len(others)} cells. Name one with --cell: {cells}.")
    if not job.cell:
        job = executor_choice.with_default_cell(pipeline, job, job.hosted.suite.backend) or job
    if not job.image:
        raise UsageError("That job runs in no container here. Name a cell that has an image, with --cell.")
    return job


def _print_notes(steps: Generator[Note, None, T]) -> T:
    while True:
        try:
            print(next(steps).text, file=sys.stderr)
        except StopIteration as end:
            result: T = end.value
            return result


def _relay_streams(inside: Container, process: Exec, terminal: bool) -> None:
    def forward_input() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, 1 << 16):
                process.stream.send(data)
        process.stream.end_input()

    with _raw_terminal(inside, process) if terminal else contextlib.nullcontext():
        threading.Thread(target=forward_input, daemon=True).start()
        output = ((1, chunk) for chunk in process.stream.chunks()) if terminal else process.stream.frames()
        for which, data in output:
            target = (sys.stdout if which == 1 else sys.stderr).buffer
            target.write(data)
            target.flush()


@contextlib.contextmanager
def _raw_terminal(inside: Container, process: Exec) -> Iterator[None]:
    import termios
    import tty

    def resize(*_: object) -> None:
        inside.resize(process, *os.get_terminal_size(1))

    resize()
    settings, handler = termios.tcgetattr(0), signal.signal(signal.SIGWINCH, resize)
    try:
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        signal.signal(signal.SIGWINCH, handler)
        termios.tcsetattr(0, termios.TCSADRAIN, settings)
