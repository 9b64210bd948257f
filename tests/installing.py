"""For tests that install ci-lib as a stranger would."""

import os
import shutil
import subprocess
import sys

from tests.support import PATIENCE, REPOSITORY, missing


def offline():
    """Variables with which pip needs no index."""
    wheels = os.environ.get("CI_LIB_WHEELS") or missing("the wheels that `. .ci/tools` fetches")
    return {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": wheels,
        "PIP_COMPILE": "0",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }


def call(*words, cwd=None, env=None, code=0):
    done = subprocess.run(
        list(map(str, words)),
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=2 * PATIENCE,
    )
    assert done.returncode == code, done.stdout
    return done.stdout


def commit(folder):
    call("git", "init", "--quiet", "--initial-branch=main", cwd=folder)
    for key, value in {"user.name": "A", "user.email": "a@example.com", "commit.gpgsign": "false"}.items():
        call("git", "config", key, value, cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "commit", "--quiet", "--message", "Start", cwd=folder)


def copy_source(folder):
    """The project as it is now, committed or not."""
    shutil.copytree(REPOSITORY / "ci_lib", folder / "ci_lib", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(REPOSITORY / "images", folder / "images")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, folder)
    return folder


def build_wheel(folder):
    pip = (sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder)
    call(*pip, REPOSITORY, env={**os.environ, **offline()})
    return next(folder.glob("ci_lib-*.whl"))
