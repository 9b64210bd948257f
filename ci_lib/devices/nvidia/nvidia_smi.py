"""Queries for nvidia-smi, and their parsers, which raise ValueError for text that is no answer."""

from __future__ import annotations

import re
from dataclasses import dataclass

_FORMAT = "--format=csv,noheader,nounits"
_FIELDS = (
    "index",
    "uuid",
    "driver_version",
    "ecc.errors.uncorrected.volatile.total",
    "memory.used",
    "display_active",
    "mig.mode.current",
    "name",  # last, since it may hold a comma
)
GPU_QUERY = (f"--query-gpu={','.join(_FIELDS)}", _FORMAT)
PROCESS_QUERY = ("--query-compute-apps=gpu_uuid", _FORMAT)
INSTANCE_QUERY = ("--list-gpus",)

NO_DEVICES = "No devices were found"
LOST = "Unable to determine the device handle"  # for a GPU that has fallen off the bus


@dataclass(frozen=True)
class Gpu:
    """A whole GPU, or one MIG instance of it."""

    index: int  # in the order of the PCI bus
    name: str = ""
    uuid: str = ""  # empty if the GPU is lost
    driver: str = ""
    fault: str = ""
    megabytes: int = 0  # of its memory, in use
    has_display: bool = False
    is_split: bool = False  # it is in MIG mode, so only its instances can compute


def parse_gpus(text: str) -> tuple[Gpu, ...]:
    gpus = tuple(map(_gpu, _lines(text)))
    if not gpus:
        raise ValueError("it lists no GPU")
    return gpus


def parse_busy(text: str) -> set[str]:
    """Return the UUIDs of the GPUs that run a process."""
    return set(_lines(text))


def parse_instances(text: str) -> tuple[Gpu, ...]:
    """Return the MIG instances in `nvidia-smi --list-gpus`, named as torch names them."""
    instances, parent = [], None
    for line in _lines(text):
        if found := re.fullmatch(r"GPU (\d+): (.+) \(UUID: \S+\)", line):
            parent = Gpu(int(found[1]), found[2])
        elif parent and (found := re.fullmatch(r"(MIG \S+) +Device +\d+: \(UUID: (\S+)\)", line)):
            instances.append(Gpu(parent.index, f"{parent.name} {found[1]}", found[2]))
    return tuple(instances)


def _gpu(line: str) -> Gpu:
    cells = [cell.strip() for cell in line.split(",", len(_FIELDS) - 1)]
    if len(cells) != len(_FIELDS) or not cells[0].isdecimal():
        raise ValueError(f"unexpected line {line[:120]!r}")
    index, uuid, driver, errors, used, display, mig, name = cells
    megabytes = int(used) if used.isdecimal() else 0
    return Gpu(
        int(index), name, uuid, driver, _fault(errors), megabytes, display == "Enabled", mig == "Enabled"
    )


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("WARNING")]


def _fault(errors: str) -> str:
    # A GPU that needs a reset answers with a phrase in brackets. So does one that has no ECC.
    if errors.isdecimal():
        return f"uncorrected ECC errors: {errors}" if int(errors) else ""
    phrase = errors.strip("[]")
    return "" if phrase in ("N/A", "Not Supported", "Insufficient Permissions") else phrase
