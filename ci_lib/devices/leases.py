"""Leases on devices, across every run and user on a host.

A run takes all the chips of a lease or none, so runs cannot deadlock. One that has to wait leaves
a ticket, and no later run takes a chip that an earlier ticket could use.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ci_lib.devices.family import Family
from ci_lib.linux import locks
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.hardware.devices import Device
from ci_lib.model.text import counted

POLL_SECONDS = 0.05
PROBE_SECONDS = 2.0  # between probes, while chips that no run has leased are busy


@dataclass(frozen=True)
class ChipLease:
    devices: tuple[Device, ...] = ()
    fds: tuple[int, ...] = ()

    def release(self) -> None:
        for fd in self.fds:
            os.close(fd)


class Chips:
    def __init__(self, family: Family, devices: Sequence[Device]) -> None:
        self._family = family
        self._folder = locks.folder()
        self._ticket: tuple[Path, int | None] | None = None
        self._installed = tuple(devices)
        self.usable = self._usable(leased=self.leased())

    def leased(self) -> set[int]:
        return {device.id for device in self._installed if locks.is_locked(self._lock(device))}

    def update(self, devices: Sequence[Device], leased_before: set[int]) -> None:
        """Takes in a new probe. A chip that was leased at either end of it was busy with a test."""
        self._installed = tuple(devices)
        self.usable = self._usable(leased_before | self.leased())

    def try_take(self, count: int) -> ChipLease | None:
        """On failure the run keeps its place in the queue, until it succeeds or calls `leave_queue`."""
        if count > len(self.usable):
            self.leave_queue()  # no run is in its way, so it must be in the way of none
            return None
        # One run looks at a time, or two could each hold half of what both need.
        guard = locks.try_lock(self._folder / f"{self._family.name}.guard")
        lease = None
        if guard is not None:
            try:
                lease = self._take(count)
            finally:
                os.close(guard)
        if lease is None:
            self._join_queue()
        else:
            self.leave_queue()
        return lease

    def take(self, count: int, patience: float) -> ChipLease:
        """Blocks until the chips are free. Raises InfrastructureError after `patience` seconds."""
        started = probed = time.monotonic()
        try:
            while (lease := self.try_take(count)) is None:
                now = time.monotonic()
                if now - started > patience:
                    raise self.gave_up(count, patience)
                if count > len(self.usable) and now - probed > PROBE_SECONDS:
                    leased = self.leased()
                    self.update(self._family.devices(), leased)
                    probed = time.monotonic()
                time.sleep(POLL_SECONDS)
            return lease
        finally:
            self.leave_queue()

    def leave_queue(self) -> None:
        if self._ticket:
            path, fd = self._ticket
            path.unlink(missing_ok=True)
            if fd is not None:
                os.close(fd)
            self._ticket = None

    def wait_notice(self, count: int) -> str:
        return f"waiting for {counted(count, 'device')}: {self._obstacles()}"

    def gave_up(self, count: int, patience: float) -> InfrastructureError:
        return InfrastructureError(
            f"waited {patience:g} s for {counted(count, 'device')}: {self._obstacles()}. "
            "`ci-lib doctor` shows them; a suite's `device_wait` sets how long to wait."
        )

    def _obstacles(self) -> str:
        leased = self.leased()
        states = {
            "unhealthy": [d for d in self._installed if not d.healthy],
            "busy outside ci-lib": [d for d in self._installed if d.healthy and d not in self.usable],
            "leased": [d for d in self.usable if d.id in leased],
        }
        parts = [f"{', '.join(str(d.id) for d in found)} {state}" for state, found in states.items() if found]
        return f"of {len(self._installed)} installed, {'; '.join(parts) or 'an earlier run has first call'}"

    def _usable(self, leased: set[int]) -> tuple[Device, ...]:
        return tuple(d for d in self._installed if d.healthy and (not d.busy or d.id in leased))

    def _lock(self, device: Device) -> Path:
        return self._folder / f"{self._family.name}-{device.number}"

    def _take(self, count: int) -> ChipLease | None:
        promised = self._promised()
        open_to_us = [device for device in self.usable if self._lock(device).name not in promised]
        held = {d: fd for d in open_to_us if (fd := locks.try_lock(self._lock(d))) is not None}
        # Aligned runs of chips share the fastest links, and leave room for wider gangs.
        aligned = (
            self._installed[at : at + count] for at in range(0, len(self._installed) - count + 1, count)
        )
        chosen = next((run for run in aligned if all(d in held for d in run)), tuple(held)[:count])
        lease = ChipLease(chosen, tuple(held.pop(d) for d in chosen)) if len(chosen) == count else None
        for fd in held.values():
            os.close(fd)
        return lease

    def _promised(self) -> set[str]:
        """The chips that earlier tickets could use."""
        promised: set[str] = set()
        for ticket in sorted(self._folder.glob("ticket-*")):
            if self._ticket and ticket == self._ticket[0]:
                break
            with contextlib.suppress(OSError):
                if locks.is_locked(ticket):
                    promised.update(ticket.read_text().split())
                else:
                    ticket.unlink()
        return promised

    def _join_queue(self) -> None:
        if self._ticket is None:
            name = f"{time.time_ns():020}-{os.getpid()}"
            draft, ticket = self._folder / f"draft-{name}", self._folder / f"ticket-{name}"
            self._ticket = ticket, locks.try_lock(draft)
            draft.write_text(" ".join(self._lock(device).name for device in self.usable))
            draft.rename(ticket)  # so that nobody sees it unlocked, and takes it for a dead run's
