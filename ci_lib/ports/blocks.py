"""How a gang's block of ports is divided."""

from __future__ import annotations

from dataclasses import dataclass

BLOCK_SIZE = 128
# Clear of Kubernetes's node ports, and of most ports that tests and services hard-code.
_BASES = (*range(13312, 28672, BLOCK_SIZE), *range(61056, 65536 - BLOCK_SIZE, BLOCK_SIZE))


@dataclass(frozen=True)
class PortBlock:
    base: int

    @property
    def everything(self) -> range:
        return range(self.base, self.base + BLOCK_SIZE)

    @property
    def backend(self) -> range:
        """HCCL takes 32 ports from its base."""
        return self.everything[:32]

    @property
    def master(self) -> int:
        return self.base + 32

    @property
    def spare(self) -> range:
        """Return the ports for the tests' own use."""
        return self.everything[33:41]

    @property
    def mapped(self) -> range:
        """Return the ports that hard-coded ones are moved to."""
        return self.everything[41:64]

    @property
    def endpoints(self) -> range:
        """Return a port for each rank."""
        return self.everything[64:]


def blocks_outside(ephemeral: range) -> list[PortBlock]:
    """The kernel gives ephemeral ports to anyone, so they serve only if a host has no others."""
    blocks = [PortBlock(base) for base in _BASES]
    clear = [
        block for block in blocks if block.everything.stop <= ephemeral.start or block.base >= ephemeral.stop
    ]
    return clear or blocks
