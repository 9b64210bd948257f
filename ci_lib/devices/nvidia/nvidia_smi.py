"""Queries for nvidia-smi, and their parsers, which raise ValueError for text that is no answer."""

from __future__ import annotations

from dataclasses import dataclass

_FORMAT = "--format=csv,noheader"
GPU_QUERY = ("--query-gpu=index,uuid,driver_version,ecc.errors.uncorrected.volatile.total,name", _FORMAT)
PROCESS_QUERY = ("--query-compute-apps=gpu_uuid", _FORMAT)


@dataclass(frozen=True)
class Gpu:
    index: int  # in the order of the PCI bus
    uuid: str
    driver: str
    name: str
    fault: str  # empty if there is none


def parse_gpus(text: str) -> tuple[Gpu, ...]:
    gpus = []
    for line in _lines(text):
        cells = [cell.strip() for cell in line.split(",", 4)]
        if len(cells) != 5 or not cells[0].isdecimal():
            raise ValueError(f"unexpected line {line[:120]!r}")
        index, uuid, driver, errors, name = cells
        gpus.append(Gpu(int(index), uuid, driver, name, _fault(errors)))
    if not gpus:
        raise ValueError("it lists no GPU")
    return tuple(gpus)


def parse_busy(text: str) -> set[str]:
    """The UUIDs of the GPUs that run a process."""
    return set(_lines(text))


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("WARNING")]


def _fault(errors: str) -> str:
    """A GPU that is down answers with a phrase in brackets; so does one that has no ECC."""
    if errors.isdecimal():
        return f"uncorrected ECC errors: {errors}" if int(errors) else ""
    phrase = errors.strip("[]")
    return "" if phrase in ("N/A", "Not Supported", "Insufficient Permissions") else phrase
