"""What a test or a suite needs of its machine. `ci_lib.devices.gates` reads and checks it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ci_lib.model.nodes import per_node


@dataclass(frozen=True)
class Gate:
    """Every field must hold; within `device` and `backend`, one entry is enough."""

    device: tuple[str, ...] = ()
    devices: int = 0  # at least this many
    backend: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)  # component to range

    def on_each_of(self, nodes: int) -> Gate:
        return replace(self, devices=per_node(self.devices, nodes))
