"""A job's devices: waiting for them, and making sure that each is free before a gang gets it."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ci_lib.devices import holders
from ci_lib.devices.family import Family
from ci_lib.devices.leases import ChipLease, Chips
from ci_lib.model.events import Note
from ci_lib.model.hardware.devices import Device
from ci_lib.model.nodes import per_node
from ci_lib.model.suite import Suite
from ci_lib.supervisor import environment
from ci_lib.supervisor.rules import scheduling
from ci_lib.supervisor.rules.scheduling import DeviceWait

POLL_SECONDS = 0.05
_PROBE_SECONDS = 2.0  # between probes, while chips that no run has leased are busy
_FRESH_SECONDS = 10.0  # for which a probe is trusted; the vendor's tool takes too long to ask for each gang
_LINGER_SECONDS = 60.0  # for which a killed process may keep a device, unseen by the vendor's tool


class DevicePool:
    def __init__(
        self,
        family: Family,
        devices: Sequence[Device],
        suite: Suite,
        tell: Callable[[Note], None],
        locks: Path | None = None,
    ) -> None:
        self._family, self._suite, self.tell = family, suite, tell
        self.secrets = environment.secrets(suite)
        self.chips, self._devices = Chips(family, devices, locks), devices
        self._wait: DeviceWait | None = None
        self._probed = time.monotonic()  # when the last probe began
        self._probing: asyncio.Lock | None = None
        self.hopeless: set[Device] = set()  # they stayed taken through every pause
        self.abandoned_at: dict[Device, float] = {}  # when each was last found after a kill

    @property
    def pauses(self) -> list[float]:
        return scheduling.pauses(self._suite.device_wait)

    @property
    def seconds_to_probe(self) -> float:
        """Return the time until the next look at whether busy chips have come free."""
        is_lacking = len(self.chips.usable) < len(self.chips.installed)
        return self._probed + _FRESH_SECONDS - time.monotonic() if is_lacking else math.inf

    def devices_for_collection(self) -> tuple[Device, ...]:
        """Return devices to count but not to use. Collection must see as many as the tests will, at once."""
        usable = self.chips.usable
        wanted = per_node(self._suite.ranks or 0, self._suite.nodes) or self.chips.widest or 1
        return tuple((usable if len(usable) >= wanted else self._devices)[:wanted])

    def try_take(self, count: int, test: str) -> HeldDevices | None:
        """Lease devices if enough are free. Their holder must call `until_free` before each gang."""
        if not self._devices:
            return HeldDevices(self, ChipLease())
        lease = self.chips.try_take(holders.this_run(self._suite.name, self.secrets.hide(test), count))
        return HeldDevices(self, lease) if lease else None

    async def wait_for_busy_chips(self) -> None:
        """Wait for the chips that a killed run has left busy, so that the job knows how many it can have."""
        for pause in self.pauses:
            if not self.chips.lingering():
                return
            await asyncio.sleep(pause)
            await self.probe(0)
        self.chips.write_off()

    async def attempt(self, count: int, test: str) -> HeldDevices | None:
        """Return free devices, or else wait for a moment."""
        held = self.try_take(count, test)
        if held and await held.until_free():
            return held
        await self.wait(count)
        return None

    async def wait(self, count: int) -> None:
        """Wait for a moment. Once the waits add up to the suite's `device_wait`, raise InfrastructureError."""
        now, patience = time.monotonic(), self._suite.device_wait
        self._wait, step = scheduling.keep_waiting(self._wait, patience, now)
        if step.gives_up:
            self.chips.leave_queue()
            raise self.chips.gave_up(count, patience)
        if step.tells:
            self.tell(Note(self.chips.wait_notice(count)))
        if self.seconds_to_probe < math.inf:
            await self.probe(_PROBE_SECONDS)
        await asyncio.sleep(POLL_SECONDS)

    def stop_waiting(self) -> None:
        self._wait = None

    async def probe(self, unless_within: float = _FRESH_SECONDS) -> bool:
        """Ask the vendor's tool, unless it has answered lately. Say whether a probe has ended since the call."""
        asked, before = time.monotonic(), self._probed
        if before > asked - unless_within:
            return False
        self._probing = self._probing or asyncio.Lock()
        async with self._probing:
            if self._probed < asked:
                began, in_use = time.monotonic(), self.chips.in_use()
                self.chips.update(await asyncio.to_thread(self._family.devices), in_use)
                self._probed = began
        return True


class HeldDevices:
    """One lease, which several gangs may use in turn."""

    def __init__(self, pool: DevicePool, lease: ChipLease) -> None:
        self._pool, self._lease = pool, lease
        self.devices = lease.devices
        self.is_abandoned = lease.was_abandoned  # a process may have left without giving its device back
        self._pauses, self._pause = pool.pauses, 0.0

    def show(self, test: str) -> None:
        self._lease.show(self._pool.secrets.hide(test))

    async def until_free(self) -> bool:
        """Wait until the devices are free, and say whether they are. If not, the lease has ended."""
        pool = self._pool
        if not self.devices:
            return True
        await asyncio.sleep(self._pause)
        self._pause = 0.0
        for pause in (0, *pool.pauses) if self.is_abandoned else (0,):
            await asyncio.sleep(pause)
            has_probed = await (pool.probe(0) if self.is_abandoned else pool.probe())
            if not has_probed or pool.chips.are_free(self.devices):
                if self.is_abandoned:
                    pool.abandoned_at.update(dict.fromkeys(self.devices, time.monotonic()))
                self.is_abandoned = False
                pool.stop_waiting()
                return True
        pool.chips.give_up(self._lease)
        self._lease = ChipLease()
        return False

    @property
    def pauses(self) -> tuple[float, ...]:
        return () if self._pool.hopeless.issuperset(self.devices) else tuple(self._pauses)

    def follows_a_kill(self, seconds_ago: float) -> bool:
        """Say whether a process had been killed on one of the devices shortly before that time."""
        since = time.monotonic() - seconds_ago - _LINGER_SECONDS
        return any(self._pool.abandoned_at.get(device, -math.inf) > since for device in self.devices)

    def may_start_again(self, waited: float) -> bool:
        """Say whether to try again after a device has refused a process for `waited` seconds.

        If so, `until_free` pauses first.
        """
        pool = self._pool
        if waited >= sum(self.pauses):
            pool.hopeless.update(self.devices)
            return False
        self._pause = self._pauses.pop(0)
        return True

    def have_worked(self) -> None:
        self._pool.hopeless.difference_update(self.devices)
        self._pauses = self._pool.pauses

    def release(self) -> None:
        self._lease.release(self.is_abandoned)
