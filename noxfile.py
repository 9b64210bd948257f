# /// script
# dependencies = [
#     "docker>=7.1",
#     "jinja2>=3.1",
#     "junit-xml>=1.9",
#     "nox>=2025.2.9",
#     "pydantic>=2.7",
#     "rich>=13.7",
#     "ruamel.yaml>=0.18",
# ]
# ///
"""A session for each suite and workflow in pipelines/, and two for working on ci_lib itself."""

import os
import sys

import nox

# This repository runs the ci_lib that it holds. Nox installs its dependencies, from the list above.
sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

from ci_lib.nox import add_sessions

nox.options.default_venv_backend = "virtualenv"  # its pip finds a CPU build of torch where uv would not
nox.options.reuse_venv = "yes"

add_sessions()


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types, import rules and the generated GitLab file."""
    session.install("-e", ".[lint]")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")
    session.run("ci-lib", "gitlab", "--check")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the framework's own tests. What follows `--` goes to pytest."""
    session.install("-e", ".[test]")
    session.run(
        "pytest", "--numprocesses", "auto", "--maxprocesses", "8", "--dist", "loadgroup", *session.posargs
    )
