"""Devices, and the machine that holds them."""

from __future__ import annotations

from dataclasses import dataclass, field

BACKENDS = ("hccl", "nccl", "gloo")


@dataclass(frozen=True)
class Device:
    id: int  # logical: what the visibility mask takes
    name: str  # as torch spells it
    healthy: bool = True
    busy: bool = False
    physical_id: int | None = None  # the number of its device node, where that differs from `id`
    health: str = ""  # in the vendor's word


@dataclass(frozen=True)
class Machine:
    """What gates are checked against. With gloo there are no devices, and any number of ranks."""

    backend: str
    devices: tuple[Device, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
