"""The names of the emulator, for code that does not run it."""

from __future__ import annotations

from collections.abc import Mapping

CHIPS = ("A2", "A3")
EMULATED = "emulated"  # in the id of a cell, and as a suite's `fallback`
VARIABLE = "CI_LIB_EMULATE"  # names the chip, in every process that has emulated ones
TORCH, PYTHON = "2.13.0", "3.11"  # that ci-lib installs for a job that names no others
INDEX_VARIABLE = "PIP_EXTRA_INDEX_URL"
INDEX_ADVICE = f"If pip has found no torch with +cpu, set {INDEX_VARIABLE} to the CPU index of PyTorch."
WITHOUT_CANN = (
    "This Python has torch_npu and no CANN, so it cannot even import torch. Add --emulate A2 to run on emulated "
    "chips. For real ones, source CANN's set_env.sh. For the CPU, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
)
_FAILED_AUTOLOAD = "Failed to load the backend extension: torch_npu"  # as torch puts it


def lacks_cann(error: str, versions: Mapping[str, str]) -> bool:
    """Say whether `WITHOUT_CANN` explains this error of an import."""
    return "cann" not in versions and _FAILED_AUTOLOAD in error


def cell_id(real: str) -> str:
    return f"{real}-{EMULATED}"
