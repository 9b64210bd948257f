"""A suite's `setup` commands, wherever they run."""

from __future__ import annotations

import json
import os
import shlex
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ci_lib.execution import commands, redaction
from ci_lib.execution.cancellation import Cancellation, Cancelled
from ci_lib.execution.redaction import without_logins
from ci_lib.linux.shell import STRICT_SHELL_THERE
from ci_lib.model import references
from ci_lib.model.errors import CiLibError, Exit
from ci_lib.model.events import Note
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.pipeline import HostedSuite
from ci_lib.model.secrets import Secrets
from ci_lib.model.text import ending, headline
from ci_lib.supervisor import environment

LOG = "setup.log"
_SECONDS = 3600  # for each command of a suite that has no `job_timeout`
_SHELLS_OWN = ("_", "PWD", "OLDPWD", "SHLVL")


class SetupError(CiLibError):
    """The project does not install, which is the fault of the change under test as often as not."""

    exit_code = Exit.FAILED

    def __init__(self, command: str, how: str, last_lines: Iterable[str]) -> None:
        summary = f"the setup command `{headline(command, 100)}` {how}"
        super().__init__("\n".join([summary, *last_lines]))
        self.how = how


@dataclass(frozen=True)
class Command:
    """A command that has been started."""

    output: Iterable[bytes]  # by line
    wait: Callable[[], int]
    abandon: Callable[[], None]  # ends the output


Start = Callable[[Sequence[str], Mapping[str, str]], Command]  # takes the words, and further variables


def set_up(
    hosted: HostedSuite, python: str, start: Start, spec: JobSpec, stop: Cancellation, is_strict: bool = False
) -> Generator[Note, None, dict[str, str]]:
    """Run the commands. Return the variables that the commands have exported, if the suite keeps them."""
    limit, exported = hosted.job_timeout or _SECONDS, dict[str, str]()
    # The environment comes with the output, on lines that no log gets.
    mark = f"ci-lib-{os.urandom(8).hex()}"
    report = (
        shlex.join([python, "-ISc", f"import json, os; print('{mark}', json.dumps(dict(os.environ)))"])
        + " >&9"
    )
    for text in hosted.setup:
        secrets = Secrets(spec.suite.secret_names, {**os.environ, **exported})
        shown, reported = secrets.hide(without_logins(text)), list[dict[str, str]]()
        yield Note(f"setup: {shown}")
        script = [references.as_export(environment.stated(spec))]
        if hosted.keep_exports:
            script += ["exec 9>&1", report, f"trap {shlex.quote(report)} EXIT"]
        # With `keep_exports` the commands often use `source`, which needs bash.
        shell = STRICT_SHELL_THERE if is_strict or hosted.keep_exports else ("sh", "-ec")
        with Path(spec.results, LOG).open("a", encoding="utf-8", buffering=1) as log:
            print(f"$ {shown}", file=log)
            tail: deque[str] = deque(maxlen=20)
            command = start([*shell, "\n".join(["exec </dev/null 2>&1", *script, text])], exported)
            with commands.time_limit(limit, command.abandon, stop) as is_late:
                for line in command.output:
                    output, _, variables = line.decode(errors="replace").rstrip().partition(mark)
                    if variables.startswith(" {"):
                        reported.append(json.loads(variables))
                    if output or not variables:
                        tail.append(without_logins(secrets.hide(output)))
                        print(tail[-1], file=log)
                code = 0 if is_late.is_set() or stop.fault else command.wait()
        changed = reported[-1].items() - reported[0].items() if reported else ()
        exported.update({name: value for name, value in changed if name not in _SHELLS_OWN})
        secrets = Secrets(spec.suite.secret_names, exported)  # the command may have shown what it exports
        redaction.redact_logs(secrets, spec.results)
        if stop.fault:
            raise Cancelled
        if code or is_late.is_set():
            how = ending(code) if code else f"timed out after {limit:g} s"
            raise SetupError(shown, how, (secrets.hide(line)[:500] for line in tail))
    return exported


def start_here(root: str, env: Mapping[str, str], words: Sequence[str], added: Mapping[str, str]) -> Command:
    process = commands.start_guarded(words, root, {**env, **added})

    def output() -> Iterator[bytes]:
        with process:
            yield from process.stdout or ()

    return Command(output(), process.wait, process.terminate)
