"""A step's shell commands, run as a job with one case, so that every report shows them."""

from __future__ import annotations

import contextlib
import glob
import os
import shlex
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ci_lib.host.cancellation import Cancellation
from ci_lib.linux import guard
from ci_lib.linux.shell import strict_shell
from ci_lib.model.events import Collected, Event, Note, Started
from ci_lib.model.pipeline import Step
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, RankResult
from ci_lib.model.suite import JobSpec
from ci_lib.model.text import ending, headline
from ci_lib.reports.failure_text import printable
from ci_lib.runner.gangs.logs import Log

DEFAULT_SECONDS = 3600  # as on GitLab
_LOG = "logs/commands.log"
_EXCERPT = 8000


def run_commands(step: Step, spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
    yield Collected((step.name,))
    yield Started(step.name)
    log, started = Log(os.path.join(spec.results, _LOG)), time.monotonic()
    Path(log.path).parent.mkdir()
    before = {pattern: _files(spec.root, pattern) for pattern in step.artifacts}
    limit = step.timeout or DEFAULT_SECONDS
    code = _run(step, spec.root, log, limit, stop)
    seconds = round(time.monotonic() - started, 3)
    if code == 0:
        for pattern, files in before.items():
            if _files(spec.root, pattern) <= files:
                yield Note(f"nothing new is at the artifact path {pattern}", warning=True)
        yield verdicts.passed(step.name, seconds)
    elif not stop.fault:  # which is reason enough
        fate, how = (Fate.FAILED, ending(code)) if code else (Fate.TIMED_OUT, f"timed out after {limit:g} s")
        what = headline(step.run[0]) if len(step.run) == 1 else f"the commands of {step.name}"
        result = RankResult(None, fate, how, output=log.excerpt(_EXCERPT), log=_LOG, child="the shell")
        outcome = Outcome.FAILED if code else Outcome.ERROR
        yield replace(
            verdicts.failure(step.name, outcome, [result], message=f"{what}: {how}"), seconds=seconds
        )


def _run(step: Step, root: str, log: Log, limit: float, stop: Cancellation) -> int | None:
    """The exit code, or None if the time ran out."""
    # As on GitLab, the commands share a shell. With `eval`, the failure of `a && b` ends it too.
    lines = [f"printf '$ %s\\n' {line}; eval {line}" for line in map(shlex.quote, step.run)]
    with open(log.path, "ab") as output:
        process = subprocess.Popen(
            guard.command(strict_shell("\n".join(lines))),
            cwd=root,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    deadline, code = time.monotonic() + limit, None
    with stop.handled_by(lambda _: None), process:  # leaving closes the guard's input, and waits for it
        while code is None and not stop.fault and time.monotonic() < deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = process.wait(0.2)
            with contextlib.suppress(OSError):
                for line in log.new_lines():
                    print(printable(line), flush=True)
    return code


def _files(root: str, pattern: str) -> set[tuple[str, int]]:
    """Here the steps share one tree, so an old artifact would be passed on as if it were new."""
    path = os.path.join(glob.escape(root), pattern)
    found = {*glob.glob(path, recursive=True), *glob.glob(f"{path}/**", recursive=True)}
    return {(name, os.lstat(name).st_ctime_ns) for name in found if os.path.isfile(name)}
