"""The CPU over gloo: no devices to lease, and any number of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ci_lib.devices.ascend.error_codes import Explanation
from ci_lib.model.hardware.devices import Device


class Cpu:
    backend = "gloo"
    device_type = "cpu"
    modules: tuple[str, ...] = ("torch",)
    mask_variable = ""

    def is_present(self) -> bool:
        return True

    def devices(self) -> tuple[Device, ...]:
        return ()

    def versions(self) -> dict[str, str]:
        return {}

    def gang_env(self, devices: Sequence[int], base_port: int, logs: Path) -> dict[str, str]:
        return {}

    def explain(self, text: str) -> Explanation | None:
        return None
