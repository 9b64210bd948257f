"""Ends a test that has met a gap. It has no result to give any more, and its processes may wait for ever."""

from __future__ import annotations

import math
import time
from typing import Protocol

from ci_lib.emulator.gaps.reader import GapLog
from ci_lib.watching import Snapshot, WatchedGang

_PEER_SECONDS = 2.0


class _Gang(WatchedGang, Protocol):
    gaps: GapLog


class GapWatch:
    """A process that waits for no other gets the whole grace, since its file's later tests may need its state."""

    def __init__(self, gang: _Gang, grace: float) -> None:
        self._gang, self._grace, self._seen_at = gang, grace, math.inf

    def update(self, snapshot: Snapshot) -> None:
        if self._seen_at == math.inf and self._gang.gaps.has_new():
            self._seen_at = time.monotonic()

    async def reason_to_stop(self, snapshot: Snapshot) -> str:
        waited = time.monotonic() - self._seen_at
        is_over = waited > self._grace or (waited > _PEER_SECONDS and await self._has_peers())
        return "stopped, since something is not emulated" if is_over else ""

    async def _has_peers(self) -> bool:
        pids = [worker.pid for worker in self._gang.workers]
        return len(pids) > 1 or bool(await self._gang.descendants(pids))
