"""Devices, and the machine that holds them."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Device:
    id: int  # logical: what the visibility mask takes
    name: str  # as torch spells it
    healthy: bool = True
    busy: bool = field(default=False, compare=False)  # it changes from probe to probe
    physical_id: int | None = None  # the number of its device node, where that differs from `id`
    health: str = ""  # in the vendor's word
    uuid: str = ""  # where its numbers differ from job to job, as NVIDIA's do under Slurm

    @property
    def number(self) -> int:
        """Return the number that is the same inside a container and outside."""
        return self.id if self.physical_id is None else self.physical_id

    @property
    def key(self) -> str:
        """Return the name by which all jobs on the host, and the container engine, know the device."""
        return self.uuid or str(self.number)


@dataclass(frozen=True)
class Machine:
    """What gates are checked against."""

    backend: str
    devices: tuple[Device, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    uses_devices: bool = True  # if not, it runs any number of ranks on the CPU
