"""Examines this machine and the interpreter under test. Every probe has a deadline."""

from __future__ import annotations

import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass

from ci_lib.devices import families
from ci_lib.devices.ascend import pairings
from ci_lib.linux import boot
from ci_lib.model.errors import CiLibError, InfrastructureError
from ci_lib.model.hardware.devices import Device
from ci_lib.model.hardware.versions import agrees, is_version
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


def examine(python: str) -> Diagnosis:
    from ci_lib.containers import engine

    backend, devices, versions, faults = "", tuple[Device, ...](), {}, []
    try:
        family = families.choose(None)
        backend, devices = family.backend, family.devices()
    except CiLibError as error:
        faults.append(str(error))
    try:
        versions = python_versions(python)
        if "torch" in versions:
            _ask(
                [
                    python,
                    "-c",
                    f"import torch{', torch_npu' * (backend == 'hccl' and 'torch_npu' in versions)}",
                ]
            )
    except CiLibError as error:
        faults.append(str(error))
    for one in families.FAMILIES:  # CANN can be installed where there is no chip
        versions.update(one.versions())
    problems = (*faults, *_device_problems(devices), *_version_problems(python, backend, versions))
    return Diagnosis(python, backend, devices, versions, *engine.status(), problems, bool(faults))


def python_versions(python: str) -> dict[str, str]:
    return dict(json.loads(_ask(boot.command(python, "ci_lib.devices.probe")).splitlines()[-1]))


def _ask(command: list[str]) -> str:
    what = f"`{command[2]}` in {command[0]}" if command[2].startswith("import torch") else command[0]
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
        advice = " On Ascend, source CANN's set_env.sh first." * ("torch_npu" in done.stderr)
        raise InfrastructureError(
            f"{what} {ending(done.returncode)}.{advice}\n{clip(done.stderr.strip(), 800)}"
        )
    return done.stdout


def _device_problems(devices: tuple[Device, ...]) -> Iterator[str]:
    for device in devices:
        if not device.healthy:
            yield f"Device {device.id} reports {device.health}, so it is not leased. Reset it, or have it looked at."
        elif device.busy:
            yield (
                f"Device {device.id} is busy. If no test run is using it, find the process with "
                "`npu-smi info` or `nvidia-smi`; until that ends, the device is not leased."
            )


def _version_problems(python: str, backend: str, versions: dict[str, str]) -> Iterator[str]:
    for package in ("torch", "pytest", *["torch_npu"] * (backend == "hccl")):
        if package not in versions:
            yield f"{python} has no {package}. Install it there, or name another interpreter with --python."
    if backend != "hccl":
        return
    if "cann" not in versions:
        yield "CANN was not found. Source its set_env.sh, or run the tests in an image."
    if not all(is_version(name, versions.get(name, "")) for name in ("cann", "torch", "torch_npu")):
        return
    cann, torch, torch_npu = (versions[name].partition("+")[0] for name in ("cann", "torch", "torch_npu"))
    if not agrees("torch", ".".join(torch_npu.split(".")[:2]), torch):
        yield f"torch_npu {torch_npu} is not built for torch {torch}. Install the two at the same version."
    elif not pairings.is_listed(cann, torch, torch_npu):
        listed = pairings.torch_npu_for(cann, torch)
        advice = (
            f"install torch_npu {listed}" if listed and listed != torch_npu else "move to a listed pairing"
        )
        yield (
            f"CANN {cann} with torch {torch} and torch_npu {torch_npu} is not a pairing that Huawei lists. "
            f"It may well work; if it does not, {advice}."
        )
