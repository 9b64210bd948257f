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
from collections.abc import Callable, Iterator, Mapping

from ci_lib.execution import redaction
from ci_lib.execution.cancellation import Cancellation
from ci_lib.linux import boot, liveness
from ci_lib.linux.processes import KILL_SECONDS
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.events import EVENTS, Event, Note
from ci_lib.model.pipeline import HostedSuite
from ci_lib.model.secrets import Secrets
from ci_lib.model.suite import SPECS, JobSpec
from ci_lib.model.text import clip, ending, headline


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
        exported, functools.partial(run_here, python, environ=environ), spec, stop
    )


def run_here(
    python: str, spec: JobSpec, stop: Cancellation, environ: Mapping[str, str] = os.environ
) -> Iterator[Event]:
    env = boot.environment(environ)
    if python != sys.executable:  # so that `python` and `torchrun` in a test or a command are its own
        env["PATH"] = os.pathsep.join(dict.fromkeys([os.path.dirname(python), *os.get_exec_path(environ)]))
    with tempfile.TemporaryFile() as complaints:
        supervisor = subprocess.Popen(
            boot.command(python, "ci_lib.nodes.supervisor.main" if spec.nodes else "ci_lib.supervisor.main"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=complaints,
            env=env,
            pass_fds=spec.nodes.fds if spec.nodes else (),
            start_new_session=True,  # Ctrl-C is for us; the supervisor stops when its input ends
        )
        assert supervisor.stdin
        assert supervisor.stdout
        lifeline, has_started = supervisor.stdin, False

        def hang_up(insist: bool = False) -> None:
            with contextlib.suppress(OSError, RuntimeError):
                lifeline.close()
            if insist:
                supervisor.kill()

        try:
            with contextlib.suppress(BrokenPipeError):
                lifeline.write(SPECS.encode(spec))
                lifeline.flush()
            with stop.handled_by(hang_up):
                for line in liveness.lines_of(supervisor.stdout.fileno()):
                    has_started = has_started or line.startswith(b'{"type"')
                    yield decode(line)
        except TimeoutError:
            supervisor.kill()  # its keepers then end the tests
            raise timeout_error() from None
        finally:
            hang_up()
            supervisor.stdout.close()
            code = _wait_for(supervisor)
        if code and not stop.fault:
            complaints.seek(0)
            complaint = clip(complaints.read(100_000).decode(errors="replace"), 4000)
            if code > 0 and not has_started:
                raise UsageError(
                    f"{python} could not start ci-lib, which needs Python 3.9 or later:\n{complaint}"
                )
            how = f"was {ending(code)}" if code < 0 else ending(code)
            raise InfrastructureError(f"ci-lib's supervisor {how}\n{complaint}".strip())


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
