"""Leases on blocks of ports, across every run and user on a host."""

from __future__ import annotations

import contextlib
import os
import random
from collections import deque
from collections.abc import Iterator

from ci_lib.linux import locks
from ci_lib.model.errors import InfrastructureError
from ci_lib.ports import usage
from ci_lib.ports.blocks import PortBlock, blocks_outside


class Ports:
    def __init__(self, has_devices: bool) -> None:
        self._folder = locks.folder()
        self._has_devices = has_devices
        # Taken in turn, so that a block's closed connections have time to clear.
        self._blocks = deque(blocks_outside(usage.ephemeral_range()))
        self._blocks.rotate(random.SystemRandom().randrange(len(self._blocks)))

    @contextlib.contextmanager
    def lease(self, ranks: int) -> Iterator[PortBlock]:
        for _ in range(len(self._blocks)):
            self._blocks.rotate()
            block = self._blocks[0]
            fd = locks.try_lock(self._folder / f"ports-{block.base}")
            if fd is None:
                continue
            try:
                # The ports for mapping are checked when they are handed out.
                backend = block.backend if self._has_devices else ()
                if all(map(usage.is_free, (*backend, block.master, *block.spare, *block.endpoints[:ranks]))):
                    yield block
                    return
            finally:
                os.close(fd)
        raise InfrastructureError(
            f"all {len(self._blocks)} blocks of ports are leased or in use. Run fewer gangs at once on this host."
        )
