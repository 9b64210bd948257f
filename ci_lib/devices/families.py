"""Device families: all that the runner knows about one vendor's hardware, behind one interface."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ci_lib.devices.ascend.error_codes import Explanation
from ci_lib.devices.ascend.family import Ascend
from ci_lib.devices.cpu.family import Cpu
from ci_lib.devices.nvidia.family import Nvidia
from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.hardware.devices import Device


class Family(Protocol):
    backend: str
    device_type: str  # as in torch.device
    modules: tuple[str, ...]  # what a warm parent imports
    mask_variable: str  # empty if there are no devices to hide

    def is_present(self) -> bool:
        """Whether there is any sign of this hardware. Runs no tool."""

    def devices(self) -> tuple[Device, ...]:
        """The installed devices within the caller's mask, as they are now, in ascending ids.

        Raises InfrastructureError if the probe is broken, and UsageError if the mask is.
        """

    def versions(self) -> dict[str, str]:
        """The driver and the vendor's toolkit. Runs no tool: call `devices` first for what only it sees."""

    def gang_env(self, devices: Sequence[int], base_port: int, logs: Path) -> dict[str, str]:
        """Variables that confine a gang to these devices, 32 ports from `base_port` and a log folder."""

    def explain(self, text: str) -> Explanation | None:
        """Explains the first known error code in a traceback or in a rank's output."""


FAMILIES: tuple[Family, ...] = (Ascend(), Nvidia(), Cpu())


def choose(backend: str | None) -> Family:
    """The family of a backend. For None, the first that has devices, or else the CPU."""
    by_backend = {family.backend: family for family in FAMILIES}
    if backend is None:
        return next((family for family in FAMILIES if family.devices()), by_backend["gloo"])
    if backend not in by_backend:
        raise UsageError(f"Unknown backend {backend!r}. {suggest(backend, by_backend)}")
    return by_backend[backend]
