"""A step's shell commands, run as a job with one case, so that every report shows them."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO

from ci_lib.containers import container_setup
from ci_lib.containers.container_setup import ContainerJob
from ci_lib.execution import commands, setup_commands
from ci_lib.execution.cancellation import Cancellation
from ci_lib.execution.setup_commands import SetupError
from ci_lib.linux.shell import exports, strict_shell
from ci_lib.model.events import Collected, Event, Started
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.pipeline import Step
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, RankResult, Verdict
from ci_lib.model.text import ending, headline
from ci_lib.model.workflows import variables_of
from ci_lib.reports.failure_text import printable
from ci_lib.supervisor import environment
from ci_lib.supervisor.gangs.logs import Log

DEFAULT_SECONDS = 3600  # as on GitLab
_LOG = "logs/commands.log"
_EXCERPT, _MOST_SHOWN = 8000, 64_000


def run_commands(step: Step, spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
    yield Collected((step.name,))
    yield Started(step.name)
    log, started = Log(os.path.join(spec.results, _LOG)), time.monotonic()
    Path(log.path).parent.mkdir()
    limit = step.timeout or DEFAULT_SECONDS
    code = _run(step, spec, log, limit, stop)
    if not stop.fault:  # which is reason enough
        how = ending(code) if code else f"timed out after {limit:g} s"
        result = RankResult(
            None, Fate.FAILED if code else Fate.TIMED_OUT, how, output=log.excerpt(_EXCERPT), log=_LOG
        )
        yield _verdict(step, None if code == 0 else result, started)


def run_in_image(step: Step, contained: ContainerJob, spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
    """Run the commands in the cell's container, as root, like a suite's `setup`."""
    yield Collected((step.name,))
    yield Started(step.name)
    started, result = time.monotonic(), None
    hosted = replace(contained.hosted, setup=(_script(step, spec),), job_timeout=step.timeout)
    contained = replace(contained, hosted=hosted, takes_devices=False)
    with contextlib.ExitStack() as stack:
        inside, _ = yield from container_setup.prepare(contained, spec, stack)
        try:
            list(container_setup.set_up(inside, contained, spec, stop, is_strict=True))
        except SetupError as error:
            output = Log(os.path.join(spec.results, setup_commands.LOG)).excerpt(_EXCERPT)
            result = RankResult(None, Fate.FAILED, error.how, output=output, log=setup_commands.LOG)
        container_setup.fetch_results(inside, contained, spec)
    yield _verdict(step, result, started)


def _verdict(step: Step, failure: RankResult | None, started: float) -> Verdict:
    seconds = round(time.monotonic() - started, 3)
    if failure is None:
        return verdicts.passed(step.name, seconds)
    what = headline(step.run[0]) if len(step.run) == 1 else f"the commands of {step.name}"
    outcome = Outcome.FAILED if failure.fate is Fate.FAILED else Outcome.ERROR
    results = [replace(failure, child="the shell")]
    return replace(
        verdicts.failure(step.name, outcome, results, message=f"{what}: {failure.message}"), seconds=seconds
    )


def _script(step: Step, spec: JobSpec) -> str:
    """As on GitLab, the commands share a shell. With `eval`, the failure of `a && b` ends it too."""
    lines = [f"printf '$ %s\\n' {line}; eval {line}" for line in map(shlex.quote, step.run)]
    return "\n".join([*exports(variables_of(spec.cell)), *lines])


def _run(step: Step, spec: JobSpec, log: Log, limit: float, stop: Cancellation) -> int | None:
    """Return the exit code, or None if the time ran out."""
    secrets, code = environment.secrets(spec.suite), None
    with open(log.path, "ab") as output:
        process = commands.start_guarded(strict_shell(_script(step, spec)), spec.root, output=output)
    with (
        commands.time_limit(limit, process.terminate, stop) as is_late,
        process,
        open(log.path, "rb") as reader,
    ):
        while code is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(0.2)
            with contextlib.suppress(OSError):  # a closed console must not end the step, whose log has it all
                for line in _new_lines(reader, has_ended=code is not None):
                    print(printable(secrets.hide(line)), flush=True)
    return None if is_late.is_set() else code


def _new_lines(reader: IO[bytes], has_ended: bool) -> list[str]:
    """Return only whole lines, since half of a secret would not be recognised. A flood is cut to its end."""
    start, end = reader.tell(), os.fstat(reader.fileno()).st_size
    is_flood = end - start > _MOST_SHOWN
    reader.seek(end - _MOST_SHOWN if is_flood else start)
    lines = reader.read(end - reader.tell()).splitlines(keepends=True)
    if lines and not has_ended and not lines[-1].endswith((b"\n", b"\r")):
        reader.seek(start if len(lines) == 1 else end - len(lines[-1]))
        lines.pop()
    return [line.rstrip(b"\r\n").decode(errors="backslashreplace") for line in lines[1 if is_flood else 0 :]]
