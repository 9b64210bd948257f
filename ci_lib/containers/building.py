"""Building a recipe: with the SDK, or with the docker command where BuildKit is needed."""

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
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ci_lib.containers import buildkit, contexts, engine, registries
from ci_lib.containers.engine import Api, failing_to, stream_with_timeout
from ci_lib.containers.mirrors import mirrors_for
from ci_lib.containers.recipes import DOCKERFILE, Recipe
from ci_lib.model.errors import InfrastructureError, UsageError

_LAYER = re.compile(r"--> (?:Using cache )?([0-9a-f]{11,64})$")
_CHATTER = re.compile(r" ?-?--> |Removing intermediate container|Successfully built [0-9a-f]{12}$|\s*$")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Build:
    """Makes an image with no tag. Whoever has checked `image` may tag it; `close` removes it otherwise."""

    def __init__(self, api: Api, recipe: Recipe) -> None:
        self.image = ""
        self._api, self._recipe = api, recipe
        self._mirrors = mirrors_for(recipe.dockerfile.arguments, os.environ)
        self._platform = None if recipe.arch == engine.architecture(api) else f"linux/{recipe.arch}"
        self._layers: list[str] = []

    def run(self) -> Iterator[str]:
        recipe, tail = self._recipe, deque[str](maxlen=15)
        needs_command = recipe.dockerfile.needs_buildkit and not engine.is_podman(self._api)
        builder = self._with_command if needs_command else self._with_sdk
        with tempfile.TemporaryFile() as context:
            try:
                with failing_to(f"build {recipe.tag}"):
                    for line in builder(context):
                        tail.append(f"  {self._mirrors.masked(line)}")
                        yield tail[-1]
                    self._refuse_secrets()
            except InfrastructureError as error:
                raise InfrastructureError("\n".join([self._mirrors.masked(str(error)), *tail])) from None

    def close(self) -> None:
        """Earlier stages are a user's cache, unless they saw a secret. Ours only fill the disk."""
        spent = self._layers if self._recipe.is_shipped or self._mirrors.secrets else []
        for layer in filter(None, (self.image, *reversed(spent))):
            # The engine refuses to remove what another image or build rests on.
            with contextlib.suppress(InfrastructureError), failing_to("remove a layer"):
                found = registries.find(self._api, layer)
                if found and not found.get("RepoTags") and not found.get("RepoDigests"):
                    self._api.remove_image(layer)

    def _with_sdk(self, context: IO[bytes]) -> Iterator[str]:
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
        unfinished, last_stage = "", ""
        for message in stream_with_timeout(self._api, build):
            error = registries.error_in(message)
            last_stage = message.get("aux", {}).get("ID", last_stage)
            if progress := registries.progress_in(message):
                yield progress
            # Whole lines only: half of a secret would not be recognised.
            *lines, unfinished = (unfinished + message.get("stream", "") + "\n" * bool(error)).split("\n")
            for line in (_COLOUR.sub("", line) for line in lines):
                self._layers += _LAYER.findall(line)
                if not _CHATTER.match(line):
                    yield line
            if error:
                raise self._failed(error)
        if not last_stage:
            raise self._failed("the engine named no image")
        self.image = last_stage

    def _with_command(self, context: IO[bytes]) -> Iterator[str]:
        if not shutil.which("docker"):
            raise UsageError(
                f"The Dockerfile of {self._recipe.tag} needs BuildKit, and so the docker command. "
                "Install that, with its buildx plugin."
            )
        with tempfile.TemporaryDirectory() as folder:
            result, dockerfile = Path(folder, "image"), Path(folder, "Dockerfile")
            inputs = buildkit.inputs_for(self._recipe, self._mirrors)
            dockerfile.write_text(inputs.dockerfile, "utf-8")
            contexts.pack({**self._recipe.files, **self._mirrors.files, DOCKERFILE: dockerfile}, context)
            command = ["docker", "build", "--progress=plain", f"--file={DOCKERFILE}", f"--iidfile={result}"]
            command += [f"--build-arg={name}={value}" for name, value in inputs.arguments.items()]
            command += [f"--network={self._mirrors.network}"] * bool(self._mirrors.network)
            command += [f"--platform={self._platform}"] * bool(self._platform)
            process = subprocess.Popen(
                [*command, *inputs.flags, "-"],
                stdin=context,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, **inputs.env, "DOCKER_BUILDKIT": "1"},
                errors="replace",
            )
            output = process.stdout or ()
            try:
                yield from filter(None, map(str.rstrip, stream_with_timeout(self._api, lambda: output)))
                if process.wait():
                    raise self._failed(f"`docker build` exited with code {process.returncode}")
            finally:
                process.kill()
                process.wait()
            self.image = result.read_text().strip()

    def _refuse_secrets(self) -> None:
        record = json.dumps([self._api.history(self.image), self._api.inspect_image(self.image)["Config"]])
        for name, value in self._mirrors.arguments.items():
            if self._mirrors.masked(value) != value and json.dumps(value)[1:-1] in record:
                raise UsageError(
                    f"{self._recipe.tag} is not kept, since its history would show the credential in {name}. "
                    f"Declare `ARG {name}` only in an earlier stage, and copy from that."
                )

    def _failed(self, why: str) -> InfrastructureError:
        return InfrastructureError(f"Docker could not build {self._recipe.tag}: {why}")
