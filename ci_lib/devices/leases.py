"""Leases on devices, across every run and user on a host.

A run takes all the chips of a lease or none, so runs cannot deadlock. One that has to wait leaves
a ticket, and no later run takes a chip that an earlier ticket could use.

A lease also leaves a record of its holder, and removes it when its chips were given back in order. So a
record without a lock shows a chip that a killed process may not have freed yet.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ci_lib.devices import holders
from ci_lib.devices.family import Family
from ci_lib.devices.holders import Holder
from ci_lib.linux import locks
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.hardware.devices import Device
from ci_lib.model.text import counted

_MOST_PER_FILE = 1 << 16
_UNKNOWN = "a run that left no record"


@dataclass(frozen=True)
class ChipLease:
    devices: tuple[Device, ...] = ()
    fds: tuple[int, ...] = ()
    records: tuple[Path, ...] = ()
    holder: Holder | None = None
    was_abandoned: bool = False  # by its last holder

    def show(self, test: str) -> None:
        if not self.holder:
            return
        for path in self.records:
            locks.publish(path, holders.encode(replace(self.holder, test=test)))

    def release(self, is_abandoned: bool = False) -> None:
        for path in () if is_abandoned else self.records:
            with contextlib.suppress(OSError):
                path.unlink()
        for fd in self.fds:
            os.close(fd)


class Chips:
    def __init__(self, family: Family, devices: Sequence[Device], folder: Path | None = None) -> None:
        """`folder` has their locks, if they are not the host's devices."""
        self._family = family
        self._folder = folder or locks.folder()
        self._ticket: tuple[Path, int | None] | None = None
        self.installed = tuple(devices)
        self.usable = self._usable(self.in_use())

    def leased(self) -> set[int]:
        return {device.id for device in self.installed if locks.is_locked(self._lock(device))}

    def in_use(self) -> set[int]:
        """Return the ids of the chips that are leased or abandoned."""
        return self.leased() | {device.id for device in self.installed if self._record(device).exists()}

    def update(self, devices: Sequence[Device], in_use_before: set[int]) -> None:
        """Take in a new probe. A chip that was in use at either end of it was busy with a test."""
        self.installed = tuple(devices)
        self.usable = self._usable(in_use_before | self.in_use())

    def are_free(self, devices: Sequence[Device]) -> bool:
        """Return whether the last probe found them healthy and idle."""
        return {d.id for d in devices} <= {d.id for d in self.installed if d.healthy and not d.busy}

    def give_up(self, lease: ChipLease) -> None:
        """End a lease whose chips have turned out not to be free."""
        lease.release()
        self.usable = self._usable(self.in_use())

    def lingering(self) -> list[Device]:
        """Return the busy chips whose last holder has left without giving them back."""
        left = (device for device in self.installed if device.busy and self._record(device).exists())
        return [device for device in left if not locks.is_locked(self._lock(device))]

    def write_off(self) -> None:
        """Count the lingering chips as busy outside ci-lib from now on."""
        for device in self.lingering():
            if (fd := locks.try_lock(self._lock(device))) is not None:
                ChipLease((device,), (fd,), (self._record(device),)).release()
        self.usable = self._usable(self.in_use())

    def fits(self, count: int) -> bool:
        return any(count <= len(linked) for linked in self._family.linked(self.usable, count))

    @property
    def widest(self) -> int:
        """Return the most usable chips that one process group can have."""
        counts = range(len(self.usable), 0, -1)
        return next((n for n in counts if self.fits(n) and self._family.can_join(self.usable[0], n)), 0)

    def try_take(self, holder: Holder) -> ChipLease | None:
        """On failure the run keeps its place in the queue, until it succeeds or calls `leave_queue`."""
        if not self.fits(holder.count):
            self.leave_queue()  # no run is in its way, so it must be in the way of none
            return None
        # One run looks at a time, or two could each hold half of what both need.
        guard = locks.try_lock(self._folder / f"{self._family.name}.guard")
        lease = None
        if guard is not None:
            try:
                lease = self._take(holder)
            finally:
                os.close(guard)
        if lease is None:
            self._join_queue(holder)
        else:
            self.leave_queue()
            lease.show(holder.test)
        return lease

    def leave_queue(self) -> None:
        if self._ticket:
            path, fd = self._ticket
            path.unlink(missing_ok=True)
            if fd is not None:
                os.close(fd)
            self._ticket = None

    def leases(self) -> list[tuple[tuple[int, ...], Holder | None]]:
        """Return the devices' ids and the holder of each lease."""
        found: dict[Holder | None, tuple[int, ...]] = {}
        for device in self.installed:
            if locks.is_locked(self._lock(device)):
                holder = holders.decode(_read(self._record(device)))
                found[holder] = (*found.get(holder, ()), device.id)
        return [(ids, holder) for holder, ids in found.items()]

    def queue(self) -> list[Holder | None]:
        """Return the runs that wait for any of these devices, and came before this one."""
        names = {self._lock(device).name for device in self.installed}
        return [holder for wanted, holder in self._earlier_tickets() if wanted & names]

    def describe_holders(self) -> list[str]:
        leased = [f"  {_ids(ids)}  {holder or _UNKNOWN}" for ids, holder in self.leases()]
        waiting = [
            f"  {place}. " + (f"wants {holder.count}: {holder}" if holder else _UNKNOWN)
            for place, holder in enumerate(self.queue(), 1)
        ]
        sections = {"Leased:": leased, "Waiting:": waiting}
        return [line for heading, lines in sections.items() if lines for line in (heading, *lines)]

    def wait_notice(self, count: int) -> str:
        first = f"waiting for {counted(count, 'device')}: {self._obstacles(count)}"
        return "\n".join([first, *self.describe_holders()])

    def gave_up(self, count: int, patience: float) -> InfrastructureError:
        first = (
            f"waited {patience:g} s for {counted(count, 'device')}: {self._obstacles(count)}. "
            "`ci-lib doctor` shows them; a suite's `device_wait` sets how long to wait."
        )
        return InfrastructureError("\n".join([first, *self.describe_holders()]))

    def _obstacles(self, count: int) -> str:
        leased = self.leased()
        states = {
            "unhealthy": [d.id for d in self.installed if not d.healthy],
            "busy outside ci-lib": [d.id for d in self.installed if d.healthy and d not in self.usable],
            "leased": [d.id for d in self.usable if d.id in leased],
        }
        parts = [f"{_ids(ids)} {state}" for state, ids in states.items() if ids]
        if count <= len(self.usable) and not self.fits(count):
            parts.append(f"no {count} usable ones are linked to each other")
        return f"of {len(self.installed)} installed, {'; '.join(parts) or 'an earlier run has first call'}"

    def _usable(self, in_use: set[int]) -> tuple[Device, ...]:
        return tuple(d for d in self.installed if d.healthy and (not d.busy or d.id in in_use))

    def _lock(self, device: Device) -> Path:
        return self._folder / f"{self._family.name}-{device.key}"

    def _record(self, device: Device) -> Path:
        return self._folder / f"{self._family.name}-{device.key}.holder"

    def _take(self, holder: Holder) -> ChipLease | None:
        promised = {name for wanted, _ in self._earlier_tickets() for name in wanted}
        open_to_us = [device for device in self.usable if self._lock(device).name not in promised]
        held = {d: fd for d in open_to_us if (fd := locks.try_lock(self._lock(d))) is not None}
        abandoned = {device for device in held if self._record(device).exists()}
        choices = self._choices(list(held), holder.count)
        chosen = min(choices, key=lambda choice: not abandoned.isdisjoint(choice), default=())
        fds = tuple(held.pop(device) for device in chosen)
        for fd in held.values():
            os.close(fd)
        records = tuple(map(self._record, chosen))
        return ChipLease(chosen, fds, records, holder, not abandoned.isdisjoint(chosen)) if chosen else None

    def _choices(self, free: Sequence[Device], count: int) -> Iterator[tuple[Device, ...]]:
        """Aligned runs come first. They share the fastest links, and leave room for wider gangs."""
        sets = [linked for linked in self._family.linked(free, count) if len(linked) >= count]
        for at in range(0, len(self.installed) - count + 1, count):
            if any(set(self.installed[at : at + count]) <= set(linked) for linked in sets):
                yield self.installed[at : at + count]
        yield from (tuple(linked[:count]) for linked in sets)

    def _earlier_tickets(self) -> Iterator[tuple[set[str], Holder | None]]:
        """Yield the locks that each earlier run could use, and that run."""
        for ticket in sorted(self._folder.glob("ticket-*")):
            if self._ticket and ticket == self._ticket[0]:
                break
            with contextlib.suppress(OSError):
                if locks.is_locked(ticket):
                    names, _, holder = _read(ticket).partition(b"\n")
                    yield set(os.fsdecode(names).split()), holders.decode(holder)
                else:
                    ticket.unlink()

    def _join_queue(self, holder: Holder) -> None:
        if self._ticket is None:
            name = f"{time.time_ns():020}-{os.getpid()}"
            draft, ticket = self._folder / f"draft-{name}", self._folder / f"ticket-{name}"
            self._ticket = ticket, locks.try_lock(draft)
            wanted = " ".join(self._lock(device).name for device in self.usable)
            draft.write_bytes(f"{wanted}\n".encode() + holders.encode(holder))
            draft.rename(ticket)  # so that nobody sees it unlocked, and takes it for a dead run's


def _ids(ids: Sequence[int]) -> str:
    return ", ".join(map(str, ids))


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(_MOST_PER_FILE)
    return b""
