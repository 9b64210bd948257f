# /// script
# dependencies = [
#     "docker>=7.1",
#     "inotify-simple>=1.3.5",
#     "jinja2>=3.1",
#     "junit-xml>=1.9",
#     "nox>=2025.2.9",
#     "pydantic>=2.7",
#     "rich>=13.7",
#     "ruamel.yaml>=0.18",
#     "tomli>=2; python_version < '3.11'",
# ]
# ///
"""A session for each suite and workflow in pipelines/, and three for working on ci_lib itself."""

import os
import shutil
import sys
from pathlib import Path

import nox

# This repository runs the ci_lib that it holds. Nox installs its dependencies, from the list above.
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

from ci_lib.nox import add_sessions

nox.options.default_venv_backend = "virtualenv"  # its pip finds a CPU build of torch where uv would not
nox.options.reuse_venv = "yes"

add_sessions()

# Python, the Debian release that has its tests, and conda-forge's packages.
STACKS = {
    "oldest": ("3.9", "bullseye", ["pytorch-cpu=2.1", "pytest=7.0", "numpy<2"]),
    "middle": ("3.11", "bookworm", ["pytorch-cpu=2.7.1", "pytest=8", "numpy"]),  # as many Ascend labs have
    "newest": ("3.14", "sid", ["pytorch-cpu", "pytest", "numpy"]),
}


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types, import rules and the generated CI files."""
    session.install("-e", ".[lint]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")
    session.run("ci-lib", "gitlab", "--check")
    session.run("ci-lib", "github", "--check")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the framework's own tests. What follows `--` goes to pytest."""
    session.install("-e", ".[test]")
    workers = min((os.cpu_count() or 1) + 1, 8)  # one more than the cores, since many tests wait
    session.run("pytest", "--numprocesses", str(workers), "--dist", "loadgroup", *session.posargs)


@nox.session(default=False)
@nox.parametrize("stack", list(STACKS), ids=list(STACKS))
def compat(session: nox.Session, stack: str) -> None:
    """Run the verdict samples and CPython's own tests on another stack. It needs micromamba and mmdebstrap."""
    session.install("-e", ".", "hypothesis", "pytest", "pytest-xdist")
    python = _install_stack(session, stack)
    files = ("tests/supervisor/test_samples.py", "tests/supervisor/test_transparency.py")
    options = ("-m", "compat", "--numprocesses", "2", "--dist", "loadgroup")
    env = {"CI_LIB_TEST_PYTHON": str(python), "CI_LIB_COMPLETE": "1"}
    session.run("pytest", *files, *options, *session.posargs, env=env)


def _install_stack(session: nox.Session, stack: str) -> Path:
    version, debian, packages = STACKS[stack]
    folder = Path(session.virtualenv.location, "stack").absolute()
    python, tests = folder / "bin/python", folder / f"lib/python{version}/test"
    if not (tests / "test_subprocess.py").exists():
        shutil.rmtree(folder, ignore_errors=True)
        create = ("micromamba", "create", "-qy", "-c", "conda-forge", "-p", folder)
        session.run(*create, f"python={version}", "pip", *packages, external=True)
        session.run(python, "-m", "pip", "install", "-q", "expecttest", external=True)
        # conda-forge leaves CPython's tests out. A mirror's copy of sid may be old, but it must be signed.
        extract = (
            "mmdebstrap",
            "--quiet",
            "--variant=extract",
            '--aptopt=Acquire::Check-Valid-Until "false"',
        )
        session.run(
            *extract, f"--include=libpython{version}-testsuite", debian, folder / "debian", external=True
        )
        shutil.copytree(folder / f"debian/usr/lib/python{version}/test", tests, dirs_exist_ok=True)
    return python
