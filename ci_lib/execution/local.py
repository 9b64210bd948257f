"""Runs the supervisor on this machine, in the interpreter under test."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence

from ci_lib.execution import redaction
from ci_lib.execution.cancellation import Cancellation
from ci_lib.linux import boot, liveness
from ci_lib.linux.processes import KILL_SECONDS
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import EVENTS, Event, Note
from ci_lib.model.job_spec import SPECS, JobSpec
from ci_lib.model.pipeline import HostedSuite
from ci_lib.model.secrets import Secrets
from ci_lib.model.text import clip, ending, headline

RunHere = Callable[[str, JobSpec, Cancellation, Mapping[str, str]], Iterator[Event]]


def choose_python(named: str | None, environ: Mapping[str, str] | None = None) -> str:
    """Return the named interpreter, or else ours if it has torch, or else the first other one on PATH."""
    if named:
        found = shutil.which(named)
        if found is None:
            raise UsageError(
                f"--python {named}: there is no such program. Name a Python that has torch and pytest."
            )
        return os.path.abspath(found)
    if importlib.util.find_spec("torch"):
        return sys.executable
    path = os.pathsep.join(
        entry for entry in os.get_exec_path(environ) if entry != os.path.dirname(sys.executable)
    )
    return shutil.which("python3", path=path) or shutil.which("python", path=path) or sys.executable


def set_up_and_run(
    python: str,
    named: str | None,
    hosted: HostedSuite,
    note: str,
    spec: JobSpec,
    stop: Cancellation,
    after_setup: Callable[[], None] = lambda: None,
    run: RunHere | None = None,
) -> Iterator[Event]:
    if note:
        yield Note(note, warning=True)
    environ = dict(os.environ)
    if hosted.setup:
        from ci_lib.execution import setup_commands
        from ci_lib.supervisor.environment import literal

        path = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])  # for the right `pip`
        start = functools.partial(
            setup_commands.start_here, spec.root, {**environ, "PATH": path, **literal(spec)}
        )
        environ |= yield from setup_commands.set_up(hosted, python, start, spec, stop)
        # As when `setup` has activated an environment.
        if environ.get("PATH") != os.environ.get("PATH") and not named:
            python = choose_python(None, environ)
    if not named and python != sys.executable:
        yield Note(f"the tests run in {python}, the first Python on PATH, since ci-lib's own has no torch")
    after_setup()
    # The job knows the caller's secrets, but not those that `setup` has exported.
    exported = Secrets(spec.suite.secret_names, dict(environ.items() - os.environ.items()))
    yield from redaction.run_redacted(
        exported, lambda spec, stop: (run or run_here)(python, spec, stop, environ), spec, stop
    )


def run_here(
    python: str, spec: JobSpec, stop: Cancellation, environ: Mapping[str, str] = os.environ
) -> Iterator[Event]:
    module = "ci_lib.nodes.supervisor.main" if spec.nodes else "ci_lib.supervisor.main"
    supervisor = Supervisor(python, module, environ, spec.nodes.fds if spec.nodes else ())
    try:
        yield from supervisor.run(spec, stop)
    finally:
        supervisor.end()
    if not stop.fault:
        supervisor.check()


class Supervisor:
    """A supervisor's process. Under `--watch` it runs one job after another."""

    def __init__(self, python: str, module: str, environ: Mapping[str, str], fds: Sequence[int] = ()) -> None:
        env = boot.environment(environ)
        if python != sys.executable:  # so that `python` and `torchrun` in a test or a command are its own
            env["PATH"] = os.pathsep.join(
                dict.fromkeys([os.path.dirname(python), *os.get_exec_path(environ)])
            )
        self._python, self._has_started, self._code, self._complaint = python, False, 0, ""
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            boot.command(python, module),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            env=env,
            pass_fds=fds,
            start_new_session=True,  # Ctrl-C is for us; the supervisor stops when its input ends
        )
        assert self._process.stdin
        assert self._process.stdout
        self._lifeline, self._output = self._process.stdin, self._process.stdout
        self._lines = liveness.lines_of(self._output.fileno())

    def run(self, spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
        """Give it the job, and yield its events."""
        try:
            with contextlib.suppress(BrokenPipeError):
                self._lifeline.write(SPECS.encode(spec))
                self._lifeline.flush()
            with stop.handled_by(self._hang_up):
                for line in self._lines:
                    self._has_started = self._has_started or line.startswith(b'{"type"')
                    yield decode(line)
        except TimeoutError:
            self._process.kill()  # its keepers then end the tests
            raise timeout_error() from None

    def end(self) -> None:
        self._hang_up()
        self._output.close()
        with self._complaints:
            self._code = _wait_for(self._process)
            self._complaints.seek(0)
            self._complaint = clip(self._complaints.read(100_000).decode(errors="replace"), 4000)

    def check(self) -> None:
        """Raise if it has ended badly."""
        code, complaint = self._code, self._complaint
        if code > 0 and not self._has_started:
            raise UsageError(
                f"{self._python} could not start ci-lib, which needs Python 3.9 or later:\n{complaint}"
            )
        if code:
            how = f"was {ending(code)}" if code < 0 else ending(code)
            raise InfrastructureError(f"ci-lib's supervisor {how}\n{complaint}".strip())

    def _hang_up(self, insist: bool = False) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._lifeline.close()
        if insist:
            self._process.kill()


def _wait_for(supervisor: subprocess.Popen[bytes]) -> int:
    """The supervisor may have tests to end first. Stuck in the kernel, it would outlast even SIGKILL."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return supervisor.wait(liveness.answer_seconds() + KILL_SECONDS)
    supervisor.kill()
    return -signal.SIGKILL


def timeout_error() -> InfrastructureError:
    return InfrastructureError(
        f"ci-lib's supervisor gave no sign of life for {liveness.answer_seconds()} s, and was ended. "
        "Something has stopped it, or the machine is overloaded."
    )


def decode(line: bytes) -> Event:
    """The environment's own start-up scripts may print to the supervisor's output too."""
    try:
        return EVENTS.decode(line)
    except ValueError:
        return Note(headline(line.decode(errors="replace"), 1000))
