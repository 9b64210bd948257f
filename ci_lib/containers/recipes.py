"""All that decides what an image holds, and the tag that follows from it. No engine is needed."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ci_lib.containers import contexts, dockerfiles
from ci_lib.containers.dockerfiles import Dockerfile
from ci_lib.devices import names
from ci_lib.devices.ascend import pairings
from ci_lib.model.errors import UsageError
from ci_lib.model.pipeline import Image
from ci_lib.model.suite import CLAIMED_AXES

DOCKERFILE = ".ci-lib/Dockerfile"  # its name in the archive, wherever it came from
TAG_SHAPE = r"ci-lib[a-z0-9-]*:([\w.-]+-)?[a-z0-9]+-[0-9a-f]{12}"

# The arguments that a cell gives: the axis that each comes from, and its prefix in a tag.
_FROM_AXES = {
    "DEVICE": ("device", ""),
    "CHIP": ("device", ""),
    "CANN": ("cann", "cann"),
    "CANN_TAG": ("cann", "cann"),
    "TORCH": ("torch", "torch"),
    "TORCH_NPU": ("torch_npu", "npu"),
    "PYTHON": ("python", "py"),
}


@dataclass(frozen=True)
class Recipe:
    tag: str  # name:tag, without a registry
    arch: str
    dockerfile: Dockerfile
    arguments: dict[str, str]
    files: dict[str, Path]
    is_shipped: bool

    @property
    def missing_axes(self) -> list[str]:
        unset = self.dockerfile.arguments - self.dockerfile.with_default - set(self.arguments)
        return sorted({_FROM_AXES[name][0] for name in unset if name in _FROM_AXES})


def shipped_folder() -> Path:
    """The shipped Dockerfiles are inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / "images" if (package / "images").is_dir() else package.parent / "images"


def recipe_for(root: Path, image: Image, axes: Mapping[str, str], arch: str) -> Recipe:
    folder = root / image.context if image.context else shipped_folder() / image.name
    path = (folder / image.dockerfile).resolve()
    try:
        dockerfile = dockerfiles.read(path.read_text("utf-8-sig", errors="replace"))
        files = {**contexts.context_files(folder, dockerfile.sources), DOCKERFILE: path}
        fingerprint = contexts.fingerprint(files)
    except OSError as error:
        raise UsageError(
            f"The image {image.name!r} needs {error.filename}: {error.strerror}. "
            "See to its `context` and `dockerfile`, or list the file in .dockerignore."
        ) from None
    # Only what the Dockerfile declares counts, so cells that differ in other ways share the image.
    of_cell = {name: value for name, value in _cell_arguments(axes).items() if name in dockerfile.arguments}
    if (image.name, image.context, arch) == ("ascend", "", "arm64") and "TORCH" in of_cell:
        # Not in the Dockerfile: generated pipelines name its tags, and any change to it would move them all.
        of_cell["TORCH"] = pairings.cpu_build_on_arm(of_cell["TORCH"])
    arguments = {**of_cell, **image.args}
    digest = hashlib.sha256(repr((fingerprint, sorted(arguments.items()), arch)).encode()).hexdigest()
    words = (_FROM_AXES.get(name, ("", f"{name}."))[1] + arguments[name] for name in of_cell)
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "_", "-".join(dict.fromkeys(words)))[:100].strip(".-")
    name = "-".join(["ci-lib", *re.findall(r"[a-z0-9]+", image.name.lower()[:60])])
    tag = "-".join(filter(None, (readable, arch, digest[:12])))
    return Recipe(f"{name}:{tag}", arch, dockerfile, arguments, files, is_shipped=not image.context)


def _cell_arguments(axes: Mapping[str, str]) -> dict[str, str]:
    offered = {name: axes.get(axis, "") for name, (axis, _) in _FROM_AXES.items()}
    offered["CHIP"] = (offered["CHIP"] and names.image_chip(offered["CHIP"])) or ""
    offered["CANN_TAG"] = offered["CANN_TAG"].lower()
    own = {axis: value for axis, value in sorted(axes.items()) if axis not in CLAIMED_AXES}
    return {**{name: value for name, value in offered.items() if value}, **own}
