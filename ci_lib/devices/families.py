"""The device families, one for each folder here, and the choice among them."""

from __future__ import annotations

import importlib
from pathlib import Path

from ci_lib.devices.family import Family
from ci_lib.model.errors import UsageError, suggest


def _find() -> tuple[Family, ...]:
    folders = sorted(path.parent.name for path in Path(__file__).parent.glob("*/family.py"))
    found = (importlib.import_module(f"{__package__}.{folder}.family").FAMILY for folder in folders)
    return tuple(sorted(found, key=lambda family: not family.uses_devices))


FAMILIES = _find()
CPU = FAMILIES[-1]


def _spellings(family: Family) -> tuple[str, ...]:
    """torch also takes a backend for each type of device, as in cpu:gloo,cuda:nccl."""
    own, cpu = (f"{member.device_type}:{member.backend}" for member in (family, CPU))
    return (family.backend, own) if own == cpu else (family.backend, own, f"{cpu},{own}", f"{own},{cpu}")


_DEVICE_BACKENDS = {spelling: family.backend for family in FAMILIES for spelling in _spellings(family)}
BACKENDS = tuple(_DEVICE_BACKENDS)


def device_backend(backend: str) -> str:
    """Return the backend that serves the devices, such as nccl for cpu:gloo,cuda:nccl."""
    return _DEVICE_BACKENDS.get(backend, backend)


def named(name: str) -> Family:
    return next(family for family in FAMILIES if family.name == name)


def owners(device: str | None) -> list[Family]:
    """Return the families that a device's name may belong to. An unknown name belongs to none."""
    return [family for family in FAMILIES if device and family.owns(device)]


def serving(backend: str | None) -> list[Family]:
    """Return the families that have this backend, or all if none is named."""
    return [family for family in FAMILIES if not backend or family.backend == device_backend(backend)]


def needs_devices(backend: str) -> bool:
    return all(family.uses_devices for family in serving(backend))


def choose(backend: str | None = None, device: str | None = None) -> Family:
    """Return the family for a suite's backend and a cell's device. Of several, it is the first that has devices."""
    candidates = serving(backend)
    if not candidates:
        raise UsageError(f"Unknown backend {backend!r}. {suggest(str(backend), BACKENDS)}")
    candidates = [family for family in owners(device) if family in candidates] or candidates
    if len(candidates) == 1:
        return candidates[0]
    without_any = CPU if CPU in candidates else candidates[0]
    return next((family for family in candidates if family.devices()), without_any)
