"""Describes the environment under test without importing any of it."""

from __future__ import annotations

import importlib.util
import json
import platform
import re
from collections.abc import Mapping
from pathlib import Path

from ci_lib.devices.families import FAMILIES
from ci_lib.devices.family import Family
from ci_lib.model.hardware.devices import Machine

# These files are what the packages themselves report from, however they were installed.
_VERSION_FILES = {
    "torch": ("torch", "version.py"),
    **{plugin: (plugin, "version.py") for family in FAMILIES for plugin in family.plugins},
    "torchair": ("torchair", "version.py"),
    "pytest": ("_pytest", "_version.py"),
}
_VERSION_LINE = re.compile(r"""^(?:__version__|version)\b[^'"\n]*=\s*['"]([^'"]+)['"]""", re.MULTILINE)


def main() -> None:
    """Answer `doctor`, which asks from another interpreter."""
    print(json.dumps(python_versions()))


def describe(family: Family, versions: Mapping[str, str] | None = None) -> Machine:
    """`versions` are those of the interpreter under test, if that is not this one."""
    devices = family.devices()
    versions = python_versions() if versions is None else versions
    return Machine(family.backend, devices, {**versions, **family.versions()}, family.uses_devices)


def python_versions() -> dict[str, str]:
    """Return the versions of Python, torch and its plugins, torchair and pytest. Missing ones are left out."""
    versions = {"python": platform.python_version().rstrip("+")}
    for name, (package, file) in _VERSION_FILES.items():
        if folder := _folder(package):
            versions[name] = _from_file(folder / file) or _from_metadata(name)
    # The copy inside torch_npu's wheel has no version of its own.
    torch_npu = _folder("torch_npu")
    if torch_npu and (torch_npu / "dynamo/torchair").is_dir():
        versions.setdefault("torchair", "bundled")
    return versions


def torch_accelerator() -> str:
    """Return the kind of device that torch was built for, such as "cuda", or nothing for a CPU build."""
    folder = _folder("torch")
    text = (
        (folder / "version.py").read_text(encoding="utf-8")
        if folder and (folder / "version.py").exists()
        else ""
    )
    found = re.search(r"""^(cuda|hip|xpu)\b.*= *['"]""", text, re.MULTILINE)
    return found[1] if found else ""


def _folder(package: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # torch_npu has put a proxy for it in sys.modules
        return None
    # A bare folder of that name, such as a source checkout, has no origin and is no install.
    return Path(spec.origin).parent if spec and spec.origin else None


def _from_file(path: Path) -> str | None:
    try:
        found = _VERSION_LINE.search(path.read_text(encoding="utf-8", errors="replace"))
    except OSError:
        return None
    return found[1] if found else None


def _from_metadata(name: str) -> str:
    from importlib import metadata  # slower to import than all the rest of this probe takes

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "unknown"
