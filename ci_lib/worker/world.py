"""The `world` fixture's value."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ci_lib.model.gang import WORKDIR_VARIABLE


class World:
    """One rank's view of its test's ranks."""

    def __init__(self, rank: int, size: int, device: torch.device, backend: str) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.backend = backend
        self.workdir = Path(os.environ.get(WORKDIR_VARIABLE, ".")).absolute()
        self._groups: dict[tuple[int, ...], Any] = {}

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}, {self.backend} on {self.device}>"

    def group(self, ranks: Iterable[int]) -> Any:
        """The process group of these ranks. Every rank must ask, member or not, in the same order."""
        members = tuple(sorted(set(ranks)))
        if members not in self._groups:
            self._groups[members] = dist.new_group(list(members))
        return self._groups[members]

    def _close(self) -> None:
        for members, group in self._groups.items():
            if self.rank in members and dist.is_initialized():
                dist.destroy_process_group(group)
