"""Getting a job's image: from the engine, from the registry, or by building and checking it."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ci_lib.containers import building, container, engine, registries
from ci_lib.containers.engine import Api
from ci_lib.containers.recipes import Recipe, recipe_for
from ci_lib.containers.streams import STDOUT
from ci_lib.devices import gates
from ci_lib.devices.ascend import pairings
from ci_lib.linux import locks
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.hardware.devices import Machine
from ci_lib.model.hardware.versions import COMPONENTS
from ci_lib.model.pipeline import Image, Pipeline
from ci_lib.model.slugs import digest

_BUILD_SECONDS = 7200  # to wait for another run's build
_PROBE = (
    "import json, signal; signal.alarm(300); from ci_lib.devices import probe; "
    "from ci_lib.devices.ascend import cann; "
    "print(json.dumps([{**probe.python_versions(), **cann.cann_versions()}, probe.torch_accelerator()]))"
)


def registry_of(pipeline: Pipeline) -> str:
    """Return the registry, or nothing. One that is named by a variable of GitLab's does not exist elsewhere."""
    named = os.path.expandvars(os.environ.get("CI_LIB_REGISTRY") or pipeline.registry)
    return "" if "$" in named else named.rstrip("/")


@dataclass(frozen=True)
class CellImage:
    """An image for one cell."""

    name: str  # what the engine calls it
    axes: Mapping[str, str]
    recipe: Recipe | None  # None for a ready image
    registry: str

    @property
    def remote(self) -> str:
        return f"{self.registry}/{self.name}"


def image_for_cell(root: Path, image: Image, axes: Mapping[str, str], arch: str, registry: str) -> CellImage:
    recipe = None if image.ready else recipe_for(root, image, axes, arch)
    if recipe and (missing := recipe.missing_axes):
        raise UsageError(
            f"The image {image.name!r} cannot be built without an exact {' and '.join(missing)}. "
            "Name that in the matrix's axes, or in the suite's `default`."
        )
    return CellImage(recipe.tag if recipe else image.ready, axes, recipe, registry)


def use_mark(name: str) -> Path:
    """Return the file whose time is when any run on this host last wanted the image."""
    return locks.folder() / f"image-{digest(name.rpartition('/')[2])}.used"


def provide(api: Api, image: CellImage) -> Iterator[str]:
    """See that the engine has the image. This yields lines of progress, and none if the engine has the image."""
    locks.publish(use_mark(image.name), b"")
    if registries.find(api, image.name):
        return
    if image.recipe is None:
        yield from registries.pull(api, image.name)
        return
    lock, started = locks.folder() / f"image-{digest(image.name)}", time.monotonic()
    if (held := locks.try_lock(lock)) is None:
        yield f"waiting for another run, which is getting {image.name}"
        while (held := locks.try_lock(lock)) is None:
            if time.monotonic() - started > _BUILD_SECONDS:
                raise InfrastructureError(f"another run has been getting {image.name} for too long")
            time.sleep(0.2)
    try:
        if not registries.find(api, image.name):
            yield from _pull_or_build(api, image, image.recipe)
    finally:
        os.close(held)


def refresh(api: Api, image: CellImage) -> Iterator[str]:
    """Provide the image, and pull it again if it is a ready one from a registry: its tag may have moved."""
    if image.recipe is None and (registries.find(api, image.name) or {}).get("RepoDigests"):
        # Podman and Docker's containerd store give such digests also to an image that was loaded by hand.
        if why_not := registries.why_absent(api, image.name, None):
            yield f"warning: keeping the engine's own {image.name}, which no registry offers: {why_not}"
        else:
            yield from registries.pull(api, image.name)
    else:
        yield from provide(api, image)


def publish(api: Api, image: CellImage) -> Iterator[str]:
    if registries.why_absent(api, image.remote, _platform(api, image)):
        yield from provide(api, image)
        registries.rename(api, image.name, image.remote)
        yield from registries.push(api, image.remote)


def _platform(api: Api, image: CellImage) -> str | None:
    is_foreign = image.recipe and image.recipe.arch != engine.architecture(api)
    return f"linux/{image.recipe.arch}" if image.recipe and is_foreign else None


def _pull_or_build(api: Api, image: CellImage, recipe: Recipe) -> Iterator[str]:
    if image.registry:
        why_not = registries.why_absent(api, image.remote, _platform(api, image))
        if not why_not:
            yield from registries.pull(api, image.remote, _platform(api, image))
            registries.rename(api, image.remote, image.name)
            return
        yield f"not to be had from {image.registry}: {why_not}"
    yield f"building {image.name}"
    with contextlib.closing(building.Build(api, recipe)) as build:
        yield from build.run()
        _check(api, build.image, image)
        registries.rename(api, build.image, image.name)  # only now, so that a wrong image is never found


def publish_with_buildctl(image: CellImage) -> Iterator[str]:
    if image.recipe and not building.is_in_registry(image.remote, image.recipe.arch):
        yield f"building {image.name}"
        if _claimed(image):
            _check_answer((yield from building.build_and_probe(image.recipe, _PROBE)), image)
        yield from building.build_and_push(image.recipe, image.remote)


def _claimed(image: CellImage) -> dict[str, str]:
    return {axis: value for axis, value in image.axes.items() if axis in COMPONENTS}


def _check(api: Api, built: str, image: CellImage) -> None:
    if not _claimed(image):
        return
    with container.running(api, built, container.RunOptions()) as inside:
        probe = inside.start(["python3", "-c", _PROBE], {})
        lines = list(probe.stream.lines())
        if inside.exit_code(probe):
            complaint = b"\n".join(line for _, line in lines[-10:]).decode(errors="replace")
            raise UsageError(
                f"{image.name} is not kept: it needs a python3 of 3.9 or later on PATH.\n{complaint}"
            )
    _check_answer([line for which, line in lines if which == STDOUT][-1].decode(), image)


def _check_answer(answer: str, image: CellImage) -> None:
    try:
        versions, accelerator = json.loads(answer)
    except ValueError:
        raise InfrastructureError(f"{image.name} is not kept: its versions could not be read") from None
    claims = [
        *gates.false_claims(_claimed(image), Machine("", (), versions)),
        *pairings.clashes(versions, accelerator),
    ]
    if claims:
        raise InfrastructureError(
            f"{image.name} is not kept: {'; '.join(claims)}. See to its Dockerfile and its base image."
        )
