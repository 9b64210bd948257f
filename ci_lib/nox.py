"""Nox sessions from a pipeline. A noxfile needs two lines:

from ci_lib.nox import add_sessions
add_sessions()
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile, zip_longest
from pathlib import Path

import nox
from nox.command import CommandFailed

from ci_lib import cli
from ci_lib.devices.families import CPU
from ci_lib.host.executor_choice import CPU_MARK, environment_name, from_files
from ci_lib.host.placement import needs_fallback
from ci_lib.model.errors import CiLibError
from ci_lib.model.hardware.emulation import EMULATED, INDEX_ADVICE
from ci_lib.model.pipeline import HostedSuite
from ci_lib.model.plan import PlannedJob
from ci_lib.pipeline import emulation, load

__all__ = ["add_sessions"]

# Given the flags that follow `--`: the packages that a session needs on this machine, and those that will do if
# they cannot be installed.
_Packages = Callable[[Mapping[str, str]], list[Sequence[str]]]


def add_sessions(file: str = "pipelines") -> None:
    """Add one session for each suite and each workflow, and `build`. What follows `--` goes to `ci-lib`."""
    try:
        pipeline = load(Path(file))
    except CiLibError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(error.exit_code) from None
    for name, suite in pipeline.suites.items():
        _add(
            name,
            f"Run the suite {name}.",
            ["run", name, "-f", file],
            functools.partial(_for_suite, suite),
            True,
        )
    for name, workflow in pipeline.workflows.items():
        steps = [step for step in workflow.steps if step.suite and not step.matrix and not step.emulate]
        packages = functools.partial(_for_workflow, [pipeline.suites[step.suite] for step in steps])
        _add(name, f"Run the workflow {name}.", ["run", name, "-f", file], packages, False)
    if "build" not in (*pipeline.suites, *pipeline.workflows):
        _add("build", "Build or pull the images.", ["build", "-f", file], lambda _: [()], False)


def _add(name: str, summary: str, command: list[str], packages: _Packages, is_default: bool) -> None:
    def session(session: nox.Session) -> None:
        try:
            python = _python_for(session, packages)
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


def _python_for(session: nox.Session, packages_for: _Packages) -> list[str]:
    """Return the flag that names the CPU environment, if the session needs one."""
    words = [part for word in takewhile("--".__ne__, session.posargs) for part in word.split("=", 1)]
    flags = dict(zip_longest(words, words[1:], fillvalue=""))
    if not flags.keys().isdisjoint(("--python", "--matrix", "--cell")):
        return []
    *preferred, last = packages_for(flags)
    for packages in filter(None, preferred):
        with contextlib.suppress(CommandFailed):
            return ["--python", str(_cpu_environment(session, packages))]
        session.warn("The packages for emulated chips cannot be installed, so the suite falls back on gloo.")
    try:
        return ["--python", str(_cpu_environment(session, last))] if last else []
    except CommandFailed:
        if any("+cpu" in package for package in last):
            session.error(INDEX_ADVICE)
        raise


def _for_suite(hosted: HostedSuite, flags: Mapping[str, str]) -> list[Sequence[str]]:
    suite = replace(hosted.suite, backend=flags.get("--backend", hosted.suite.backend))
    if "--emulate" in flags:
        return [emulation.packages(PlannedJob(hosted))]
    if not needs_fallback(hosted.suite):
        return [()]
    if emulation.why_not_ascend(suite):
        return [hosted.fallback_packages]
    return [
        emulation.packages(PlannedJob(hosted)) if name == EMULATED else hosted.fallback_packages
        for name in suite.fallback
    ]


def _for_workflow(suites: Sequence[HostedSuite], _flags: Mapping[str, str]) -> list[Sequence[str]]:
    """Its emulated jobs get their environments from `ci-lib run`, since torch_npu would spoil the others'."""
    on_gloo = (
        hosted for hosted in suites if CPU.backend in hosted.suite.fallback and needs_fallback(hosted.suite)
    )
    return [[name for hosted in on_gloo for name in hosted.fallback_packages]]


def _cpu_environment(session: nox.Session, wanted: Sequence[str]) -> Path:
    """Return an interpreter with these packages."""
    packages = sorted(set(wanted))
    folder = session.cache_dir.absolute() / environment_name(sys.executable, packages)
    python, complete = folder / "bin" / "python", folder / CPU_MARK
    if not complete.exists():
        session.run(sys.executable, "-m", "virtualenv", "--quiet", "--clear", str(folder))
        session.run(str(python), "-m", "pip", "install", *packages, silent=True)
        complete.touch()
    elif changing := from_files(packages):
        session.run(str(python), "-m", "pip", "install", *changing, silent=True)
    return python
