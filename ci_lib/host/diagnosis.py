"""Examines this machine and the interpreter under test. Every probe has a deadline."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from ci_lib.devices import families
from ci_lib.devices.ascend.family import FAMILY as ASCEND
from ci_lib.devices.family import Family
from ci_lib.devices.leases import Chips
from ci_lib.linux import boot
from ci_lib.model.errors import CiLibError, InfrastructureError
from ci_lib.model.hardware import emulation
from ci_lib.model.hardware.devices import Device
from ci_lib.model.text import clip, ending

_PYTHON_SECONDS = 120


@dataclass(frozen=True)
class Diagnosis:
    python: str
    backend: str  # empty if the probe for devices failed
    devices: tuple[Device, ...]
    versions: dict[str, str]
    has_docker: bool
    docker: str
    problems: tuple[str, ...]
    is_broken: bool  # a probe failed, so the rest cannot be trusted
    chips: Chips | None = None


def examine(python: str) -> Diagnosis:
    from ci_lib.containers import engine

    family, devices, versions, faults = None, tuple[Device, ...](), {}, []
    try:
        chosen = families.choose()
        family, devices = chosen, chosen.devices()
    except CiLibError as error:
        faults.append(str(error))
    known, patches, unloadable = family or families.CPU, [], []
    try:
        versions = python_versions(python)
        if "torch" in versions:
            unloadable = _try_import(python, known, versions)
        if not unloadable:
            complaints = _ask(boot.command(python, "ci_lib.imports.patch_table"), python).splitlines()[-1]
            patches = [f"{text}." for text, _ in json.loads(complaints)]
    except CiLibError as error:
        faults.append(str(error))
    for toolkit_family in families.FAMILIES:  # a toolkit can be installed where there is no device
        versions.update(toolkit_family.versions())
    chips = Chips(known, devices) if devices else None
    leased = chips.leased() if chips else set()
    problems = (
        *faults,
        *unloadable,
        *patches,
        *_device_problems(known, devices, leased),
        *_version_problems(python, known, versions),
    )
    backend = family.backend if family else ""
    return Diagnosis(python, backend, devices, versions, *engine.status(), problems, bool(faults), chips)


def _try_import(python: str, family: Family, versions: dict[str, str]) -> list[str]:
    """Raise if it fails, unless this Python is one for emulated chips. Then return what to say of that."""
    plugins = [plugin for plugin in family.plugins if plugin in versions]
    statement = f"import {', '.join(('torch', *plugins))}"
    try:
        _ask([python, "-c", statement], f"`{statement}` in {python}", family.import_advice if plugins else "")
    except InfrastructureError as error:
        if plugins or not emulation.lacks_cann(str(error), ASCEND.versions()):
            raise
        return [emulation.WITHOUT_CANN]
    return []


def python_versions(python: str) -> dict[str, str]:
    return dict(json.loads(_ask(boot.command(python, "ci_lib.devices.probe"), python).splitlines()[-1]))


def _ask(command: list[str], what: str, advice: str = "") -> str:
    try:
        done = subprocess.run(
            command,
            env=boot.environment(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PYTHON_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"{what} gave no answer in {_PYTHON_SECONDS} s.") from None
    if done.returncode:
        headline = f"{what} {ending(done.returncode)}. {advice}".rstrip()
        raise InfrastructureError(f"{headline}\n{clip(done.stderr.strip(), 800)}")
    return done.stdout


def _device_problems(family: Family, devices: tuple[Device, ...], leased: set[int]) -> Iterator[str]:
    for device in devices:
        if limitation := family.limitation_of(device):
            yield f"Device {device.id} {limitation}"
        if not device.healthy:
            yield f"Device {device.id} reports {device.health}, so it is not leased. Reset it, or have it looked at."
        elif device.busy and device.id not in leased:
            yield (
                f"Device {device.id} is busy outside ci-lib: it runs a process, or its memory is in use. "
                f"`{family.tool}` shows that. Until it is free, it is not leased."
            )


def _version_problems(python: str, family: Family, versions: dict[str, str]) -> Iterator[str]:
    for package in ("torch", "pytest", *family.plugins):
        if package not in versions:
            yield f"{python} has no {package}. Install it there, or name another interpreter with --python."
    yield from family.version_problems(versions)
