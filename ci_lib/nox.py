"""Nox sessions from a pipeline. A noxfile needs two lines:

from ci_lib.nox import add_sessions
add_sessions()
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import nox

from ci_lib import cli
from ci_lib.host.executor_choice import CPU_MARK
from ci_lib.host.placement import needs_fallback
from ci_lib.model.errors import CiLibError
from ci_lib.model.pipeline import HostedSuite
from ci_lib.model.slugs import digest
from ci_lib.pipeline import load

__all__ = ["add_sessions"]


def add_sessions(file: str = "pipelines") -> None:
    """Add one session for each suite and each workflow, and `build`. What follows `--` goes to `ci-lib`."""
    try:
        pipeline = load(Path(file))
    except CiLibError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(error.exit_code) from None
    for name, suite in pipeline.suites.items():
        _add(name, f"Run the suite {name}.", ["run", name, "-f", file], [suite], is_default=True)
    for name, workflow in pipeline.workflows.items():
        suites = [pipeline.suites[step.suite] for step in workflow.steps if step.suite and not step.matrix]
        _add(name, f"Run the workflow {name}.", ["run", name, "-f", file], suites, is_default=False)
    if "build" not in (*pipeline.suites, *pipeline.workflows):
        _add("build", "Build or pull the images.", ["build", "-f", file], [], is_default=False)


def _add(
    name: str, summary: str, command: list[str], suites: Sequence[HostedSuite], is_default: bool
) -> None:
    def session(session: nox.Session) -> None:
        try:
            python = _python_for(session, suites)
        except CiLibError as error:
            session.error(str(error))
        code = cli.main([*command, *python, *session.posargs])
        if code > 128:  # or nox would go on to the next session
            raise SystemExit(code)
        if code:
            session.error(f"ci-lib exited with code {code}")

    session.__doc__ = summary
    register: Callable[..., object] = nox.session(name=name, venv_backend="none", default=is_default)
    register(session)


def _python_for(session: nox.Session, suites: Sequence[HostedSuite]) -> list[str]:
    """Return the flag that names the CPU environment, if these suites will need one."""
    if any(word.partition("=")[0] in ("--python", "--matrix", "--cell") for word in session.posargs):
        return []
    packages = sorted(
        {name for hosted in suites if needs_fallback(hosted.suite) for name in hosted.fallback_packages}
    )
    return ["--python", str(_cpu_environment(session, packages))] if packages else []


def _cpu_environment(session: nox.Session, packages: Sequence[str]) -> Path:
    """Return an interpreter with these packages.

    Suites that want the same ones share it, since torch takes a gigabyte.
    """
    folder = session.cache_dir.absolute() / f"cpu-{digest(repr((sys.version, packages)))}"
    python, complete = folder / "bin" / "python", folder / CPU_MARK
    if not complete.exists():
        session.run(sys.executable, "-m", "virtualenv", "--quiet", "--clear", str(folder))
        session.run(str(python), "-m", "pip", "install", *packages, silent=True)
        complete.touch()
    return python
