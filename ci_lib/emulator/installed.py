"""Finds the torch_npu that is to run on emulated chips, without importing it."""

from __future__ import annotations

import importlib.util
import platform
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ci_lib.devices import probe
from ci_lib.devices.ascend import pairings
from ci_lib.emulator import symbols
from ci_lib.model.errors import UsageError
from ci_lib.model.hardware.versions import is_version, satisfies, sort_key

OLDEST, TESTED = "2.7.1", "2.13.0"
MACHINES = ("x86_64", "aarch64")


@dataclass(frozen=True)
class TorchNpu:
    folder: Path
    version: str


def find_torch_npu() -> TorchNpu:
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        raise UsageError(f"The emulator needs Linux on {' or '.join(MACHINES)}, as torch_npu does.")
    versions = probe.python_versions()
    if problem := problem_with(versions, probe.torch_accelerator(), pip_install()):
        raise UsageError(problem)
    torch, torch_npu = _folder("torch"), _folder("torch_npu")
    if not _fit_together(torch / "lib/libtorch_python.so", torch_npu / "lib/libtorch_npu.so"):
        raise UsageError(
            f"This torch {versions['torch']} was compiled with another pybind11 than torch_npu was, so importing the "
            f"two would crash. torch_npu needs PyTorch's own build. {_install_both(pip_install(), versions['torch'])}"
        )
    return TorchNpu(torch_npu, versions["torch_npu"])


def pip_install() -> str:
    return f"{shlex.quote(sys.executable)} -m pip install"


def problem_with(versions: Mapping[str, str], accelerator: str, pip: str) -> str:
    """Return why these packages cannot be emulated, with the command that mends it, or else nothing."""
    torch, torch_npu = (versions.get(name, "").partition("+")[0] for name in ("torch", "torch_npu"))
    if not torch:
        return f"The emulator needs torch and torch_npu. {_install_both(pip, TESTED)}"
    if not is_version("torch", torch) or not satisfies("torch", torch, f">={OLDEST}"):
        return (
            f"The emulator needs torch {OLDEST} or later, and this is {torch}. {_install_both(pip, TESTED)}"
        )
    if accelerator:
        build = f"torch {torch} is a {accelerator.upper()} build, which torch_npu refuses."
        return f"{build} {_install_both(pip, torch)}"
    # torch_npu's own requirement would replace a torch that differs only in its label, such as conda's.
    remedy = f"Run: {pip} --no-deps 'torch-npu=={_release(torch)}.*' pyyaml"
    if not torch_npu:
        return f"The emulator runs the real torch_npu, which is not installed. {remedy}"
    clash = next(pairings.clashes(versions, ""), "")
    return f"{clash}. {remedy}" if clash else ""


def cann_for(torch_npu: str) -> str:
    """Return the newest CANN that Huawei lists for this wheel, or else the newest of all."""
    known = pairings.pairings()
    listed = [pairing for pairing in known if pairing.torch_npu == torch_npu.partition("+")[0]]
    return max((pairing.cann for pairing in listed or known), key=lambda cann: sort_key("cann", cann))


def _folder(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    assert spec is not None
    return Path(str(spec.origin)).parent


def _fit_together(*libraries: Path) -> bool:
    found = [symbols.pybind11_interfaces(library) for library in libraries if library.exists()]
    return not found or not all(found) or bool(set.intersection(*found))


def _release(torch: str) -> str:
    return ".".join(map(str, sort_key("torch", torch)[:3]))


def _install_both(pip: str, torch: str) -> str:
    release = _release(torch)
    command = f"{pip} torch=={release}+cpu 'torch-npu=={release}.*'"
    return f"With PIP_EXTRA_INDEX_URL set to PyTorch's CPU index, run: {command}"
