"""Building a recipe, through the engine's API or through BuildKit.

BuildKit is reached by a command: `docker build` where there is an engine, and `buildctl` where BUILDKIT_HOST
names a BuildKit of its own. The API stays for plain Dockerfiles, because a CI job that builds with
Docker-in-Docker has an engine and no `docker` command.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ci_lib.containers import contexts, dockerfiles, engine, registries
from ci_lib.containers.engine import Api, failing_to, stream_with_timeout
from ci_lib.containers.mirrors import Mirrors, mirrors_for
from ci_lib.containers.recipes import DOCKERFILE, Recipe
from ci_lib.linux.boot import PACKAGE
from ci_lib.model.errors import InfrastructureError, UsageError

BUILDKIT_VARIABLE = "BUILDKIT_HOST"

_LAYER = re.compile(r"--> (?:Using cache )?([0-9a-f]{11,64})$")
_CHATTER = re.compile(r" ?-?--> |Removing intermediate container|Successfully built [0-9a-f]{12}$|\s*$")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PROBE_FOLDER = ".ci-lib/check"
_SECRET, _SECRET_VARIABLE = "ci-lib-logins", "CI_LIB_MIRROR_LOGINS"

_CommandLine = Callable[[Path, Mapping[str, str]], list[str]]  # takes the context and the build's arguments


class Build:
    """Makes an image with no tag in an engine. `close` removes it, unless it has been given a tag."""

    def __init__(self, api: Api, recipe: Recipe) -> None:
        self.image = ""
        self._api, self._recipe, self._mirrors = api, recipe, _mirrors_of(recipe)
        self._platform = None if recipe.arch == engine.architecture(api) else f"linux/{recipe.arch}"
        self._layers: list[str] = []

    def run(self) -> Iterator[str]:
        """Yield the build's output."""
        needs_command = self._recipe.dockerfile.needs_buildkit and not engine.is_podman(self._api)
        yield from _shown(self._with_command() if needs_command else self._with_api(), self._mirrors)
        self._refuse_secrets()

    def close(self) -> None:
        """Earlier stages are a user's cache, unless they saw a secret. Ours only fill the disk."""
        spent = self._layers if self._recipe.is_shipped or self._mirrors.secrets else []
        for layer in filter(None, (self.image, *reversed(spent))):
            # The engine refuses to remove what another image or build rests on.
            with contextlib.suppress(InfrastructureError), failing_to("remove a layer"):
                found = registries.find(self._api, layer)
                if found and not found.get("RepoTags") and not found.get("RepoDigests"):
                    self._api.remove_image(layer)

    def _with_api(self) -> Iterator[str]:
        with tempfile.TemporaryFile() as context, failing_to(f"build {self._recipe.tag}"):
            contexts.pack({**self._recipe.files, **self._mirrors.files}, context)
            build = functools.partial(
                self._api.build,
                fileobj=context,
                custom_context=True,
                dockerfile=DOCKERFILE,
                buildargs={**self._mirrors.arguments, **self._recipe.arguments},
                network_mode=self._mirrors.network,
                platform=self._platform,
                rm=True,
                forcerm=True,
                decode=True,
            )
            yield from self._lines_in(stream_with_timeout(self._api, build))

    def _lines_in(self, messages: Iterator[dict[str, Any]]) -> Iterator[str]:
        """Yield whole lines only, since half of a secret would not be recognised."""
        unfinished, last_stage, error = "", "", ""
        for message in messages:
            error = registries.error_in(message)
            last_stage = message.get("aux", {}).get("ID", last_stage)
            if progress := registries.progress_in(message):
                yield progress
            text = unfinished + message.get("stream", "")
            *lines, unfinished = (f"{text}\n" if error else text).split("\n")
            for line in (_COLOUR.sub("", line) for line in lines):
                self._layers += _LAYER.findall(line)
                if not _CHATTER.match(line):
                    yield line
            if error:
                break
        if error or not last_stage:
            raise InfrastructureError(
                f"Docker could not build {self._recipe.tag}: {error or 'the engine named no image'}"
            )
        self.image = last_stage

    def _with_command(self) -> Iterator[str]:
        if not shutil.which("docker"):
            raise UsageError(
                f"The Dockerfile of {self._recipe.tag} needs BuildKit, and so the docker command. "
                "Install that, with its buildx plugin."
            )
        with tempfile.TemporaryDirectory() as folder:
            id_file = Path(folder, "image")
            options = {"iidfile": id_file, "network": self._mirrors.network, "platform": self._platform}
            flags = [f"--{name}={value}" for name, value in options.items() if value]
            command_line = functools.partial(_docker_command, flags)
            yield from _with_buildkit(self._recipe, self._mirrors, command_line, self._api)
            self.image = id_file.read_text().strip()

    def _refuse_secrets(self) -> None:
        with failing_to(f"describe {self._recipe.tag}"):
            record = json.dumps(
                [self._api.history(self.image), self._api.inspect_image(self.image)["Config"]]
            )
        for name, value in self._mirrors.arguments.items():
            if self._mirrors.masked(value) != value and json.dumps(value)[1:-1] in record:
                raise UsageError(
                    f"{self._recipe.tag} is not kept, since its history would show the credential in {name}. "
                    f"Declare `ARG {name}` only in an earlier stage, and copy from that."
                )


def uses_buildctl() -> bool:
    return bool(os.environ.get(BUILDKIT_VARIABLE))


def is_in_registry(name: str, arch: str) -> bool:
    """Ask through buildctl. A build with no step and no output reads only the image's manifest."""
    with tempfile.TemporaryDirectory() as folder:
        dockerfile = Path(folder, DOCKERFILE)
        dockerfile.parent.mkdir()
        dockerfile.write_text(f"FROM {name}\n")
        command = _buildctl_command(arch, ["--opt", "image-resolve-mode=pull"], Path(folder), {})
        try:
            list(_output_of(command, {}, None))
        except InfrastructureError:
            return False
    return True


def build_and_probe(recipe: Recipe, probe: str) -> Generator[str, None, str]:
    """Build with buildctl, and return the line that this Python code prints in the image. Nothing is pushed."""
    mark, answer = f"ci-lib-{os.urandom(8).hex()}", ""
    code = f"import sys; sys.path.insert(0, '/{_PROBE_FOLDER}'); print(end='{mark}'); {probe}"
    with tempfile.NamedTemporaryFile("w", suffix=".py") as script:
        print(code, file=script, flush=True)
        files = {
            f"{_PROBE_FOLDER}/ci_lib/{path.relative_to(PACKAGE)}": path for path in PACKAGE.rglob("*.py")
        }
        files[f"{_PROBE_FOLDER}/ask.py"] = Path(script.name)
        steps = f'COPY {_PROBE_FOLDER} /{_PROBE_FOLDER}\nRUN ["python3", "-B", "/{_PROBE_FOLDER}/ask.py"]\n'
        for line in _with_buildctl(replace(recipe, files={**recipe.files, **files}), [], steps):
            if mark in line:
                answer = line.partition(mark)[2]
            else:
                yield line
    return answer


def build_and_push(recipe: Recipe, name: str) -> Iterator[str]:
    return _with_buildctl(recipe, ["--output", f"type=image,name={name},push=true"])


def _with_buildctl(recipe: Recipe, flags: Sequence[str], more_steps: str = "") -> Iterator[str]:
    mirrors, command_line = _mirrors_of(recipe), functools.partial(_buildctl_command, recipe.arch, flags)
    return _shown(_with_buildkit(recipe, mirrors, command_line, None, more_steps), mirrors)


def _docker_command(flags: Sequence[str], context: Path, arguments: Mapping[str, str]) -> list[str]:
    command = ["docker", "build", "--progress=plain", f"--file={context / DOCKERFILE}", *flags]
    return [*command, *(f"--build-arg={name}={value}" for name, value in arguments.items()), str(context)]


def _buildctl_command(
    arch: str, flags: Sequence[str], context: Path, arguments: Mapping[str, str]
) -> list[str]:
    if not shutil.which("buildctl"):
        raise UsageError(
            f"{BUILDKIT_VARIABLE} is set, and buildctl is not on PATH. Install it, or unset the variable."
        )
    command = ["buildctl", "build", "--frontend", "dockerfile.v0", "--progress", "plain"]
    command += ["--local", f"context={context}", "--local", f"dockerfile={context}"]
    command += ["--opt", f"filename={DOCKERFILE}", "--opt", f"platform=linux/{arch}", *flags]
    for name, value in arguments.items():
        command += ["--opt", f"build-arg:{name}={value}"]
    return command


def _with_buildkit(
    recipe: Recipe, mirrors: Mirrors, command_line: _CommandLine, api: Api | None, more_steps: str = ""
) -> Iterator[str]:
    """Logins go as a secret, because arguments stand on a command line and BuildKit stores them."""
    with tempfile.TemporaryDirectory() as folder:
        command = command_line(Path(folder), {**mirrors.public_arguments, **recipe.arguments})
        text, env = (
            recipe.files[DOCKERFILE].read_text("utf-8-sig", errors="replace"),
            {"DOCKER_BUILDKIT": "1"},
        )
        if mirrors.login_script:
            text = dockerfiles.sourcing_secret(text, _SECRET)
            command += ["--secret", f"id={_SECRET},env={_SECRET_VARIABLE}"]
            env[_SECRET_VARIABLE] = mirrors.login_script
        contexts.copy({**recipe.files, **mirrors.files}, Path(folder))
        Path(folder, DOCKERFILE).write_text(f"{text}\n{more_steps}", "utf-8")
        try:
            yield from _output_of(command, env, api)
        except (InfrastructureError, TimeoutError) as error:
            raise InfrastructureError(f"BuildKit could not build {recipe.tag}: {error}") from None


def _output_of(command: Sequence[str], env: Mapping[str, str], api: Api | None) -> Iterator[str]:
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **env},
        errors="replace",
    )
    try:
        yield from filter(None, map(str.rstrip, stream_with_timeout(api, lambda: process.stdout or ())))
        if process.wait():
            raise InfrastructureError(f"`{command[0]} build` exited with code {process.returncode}")
    finally:
        process.kill()
        process.wait()


def _shown(lines: Iterator[str], mirrors: Mirrors) -> Iterator[str]:
    """Hide the passwords in a build's output, and add its last lines to its error."""
    tail: deque[str] = deque(maxlen=15)
    try:
        for line in lines:
            tail.append(f"  {mirrors.masked(line)}")
            yield tail[-1]
    except InfrastructureError as error:
        raise InfrastructureError("\n".join([mirrors.masked(str(error)), *tail])) from None


def _mirrors_of(recipe: Recipe) -> Mirrors:
    return mirrors_for(recipe.dockerfile.arguments, os.environ)
