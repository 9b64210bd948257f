"""Building and pushing with no Docker daemon: `buildctl` talks to the BuildKit that BUILDKIT_HOST names."""

from __future__ import annotations

import os
import shutil
import subprocess
import tarfile
import tempfile
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ci_lib.containers import contexts, dockerfiles
from ci_lib.containers.mirrors import Mirrors, mirrors_for
from ci_lib.containers.recipes import DOCKERFILE, Recipe
from ci_lib.linux.boot import PACKAGE
from ci_lib.model.errors import InfrastructureError, UsageError

HOST_VARIABLE = "BUILDKIT_HOST"
_SECONDS = 7200
_CHECKING = ".ci-lib/check"
_SECRET, _SECRET_VARIABLE = "ci-lib-logins", "CI_LIB_MIRROR_LOGINS"


@dataclass(frozen=True)
class Inputs:
    """What `buildctl` and `docker build` are given. Only `env` holds a password."""

    dockerfile: str
    arguments: dict[str, str]
    flags: tuple[str, ...]
    env: dict[str, str]


def inputs_for(recipe: Recipe, mirrors: Mirrors) -> Inputs:
    """Logins go as a secret, because arguments stand on a command line and BuildKit stores them."""
    text = recipe.files[DOCKERFILE].read_text("utf-8-sig", errors="replace")
    arguments = {**mirrors.public_arguments, **recipe.arguments}
    if not mirrors.login_script:
        return Inputs(text, arguments, (), {})
    flags = ("--secret", f"id={_SECRET},env={_SECRET_VARIABLE}")
    text = dockerfiles.sourcing_secret(text, _SECRET)
    return Inputs(text, arguments, flags, {_SECRET_VARIABLE: mirrors.login_script})


def is_chosen() -> bool:
    return bool(os.environ.get(HOST_VARIABLE))


def has(name: str, arch: str) -> bool:
    """A build with no step and no output reads only the image's manifest from the registry."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "Dockerfile").write_text(f"FROM {name}\n")
        try:
            deque(_buildctl(folder, "Dockerfile", arch, ["--opt", "image-resolve-mode=pull"], {}), maxlen=0)
        except InfrastructureError:
            return False
    return True


def ask(recipe: Recipe, probe: str) -> Generator[str, None, str]:
    """Builds the image, and returns the last line that this Python code prints in it. Nothing is pushed."""
    mark, answer = f"ci-lib-{os.urandom(8).hex()}", ""
    code = f"import sys; sys.path.insert(0, '/{_CHECKING}'); print(end='{mark}'); {probe}"
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(code, file=script, flush=True)
        files = {f"{_CHECKING}/ci_lib/{path.relative_to(PACKAGE)}": path for path in PACKAGE.rglob("*.py")}
        files[f"{_CHECKING}/ask.py"] = Path(script.name)
        more = f'COPY {_CHECKING} /{_CHECKING}\nRUN ["python3", "-B", "/{_CHECKING}/ask.py"]\n'
        for line in _build(recipe, files, more, []):
            if mark in line:
                answer = line.partition(mark)[2]
            else:
                yield line
    return answer


def push(recipe: Recipe, name: str) -> Iterator[str]:
    return _build(recipe, {}, "", ["--output", f"type=image,name={name},push=true"])


def _build(
    recipe: Recipe, more_files: Mapping[str, Path], more_steps: str, options: Sequence[str]
) -> Iterator[str]:
    mirrors = mirrors_for(recipe.dockerfile.arguments, os.environ)
    inputs = inputs_for(recipe, mirrors)
    options = [
        *(word for pair in inputs.arguments.items() for word in ("--opt", "build-arg:{}={}".format(*pair))),
        *inputs.flags,
        *options,
    ]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as packed:
        contexts.pack({**recipe.files, **mirrors.files, **more_files}, packed)
        with tarfile.open(fileobj=packed) as archive:
            archive.extractall(folder, filter="tar")
        Path(folder, DOCKERFILE).write_text(f"{inputs.dockerfile}\n{more_steps}", "utf-8")
        Path(folder, ".dockerignore").unlink(missing_ok=True)  # it has been applied
        tail: deque[str] = deque(maxlen=15)
        try:
            for line in _buildctl(folder, DOCKERFILE, recipe.arch, options, inputs.env):
                tail.append(f"  {mirrors.masked(line)}")
                yield tail[-1]
        except InfrastructureError as error:
            raise InfrastructureError(
                "\n".join([f"BuildKit could not build {recipe.tag}: {error}", *tail])
            ) from None


def _buildctl(
    folder: str, dockerfile: str, arch: str, options: Sequence[str], env: Mapping[str, str]
) -> Iterator[str]:
    if not shutil.which("buildctl"):
        raise UsageError(
            f"{HOST_VARIABLE} is set, and buildctl is not on PATH. Install it, or unset the variable."
        )
    command = ["buildctl", "build", "--frontend", "dockerfile.v0", "--progress", "plain"]
    command += ["--local", f"context={folder}", "--local", f"dockerfile={folder}"]
    command += ["--opt", f"filename={dockerfile}", "--opt", f"platform=linux/{arch}", *options]
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **env},
        errors="replace",
    ) as process:
        timer = threading.Timer(_SECONDS, process.kill)
        timer.daemon = True
        try:
            timer.start()
            yield from filter(None, map(str.rstrip, process.stdout or ()))
            if process.wait():
                raise InfrastructureError(f"`buildctl` exited with code {process.returncode}")
        finally:
            timer.cancel()
            process.kill()
