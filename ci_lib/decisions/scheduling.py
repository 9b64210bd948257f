"""Which batch starts next, and what to do while devices are busy. Room is devices, or else cores."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ci_lib.model.scheduling.batches import Batch, Style
from ci_lib.model.suite import DEFAULT_RANKS

# Below this, starting a file's warm parent again would cost more than a better order saves.
_SHORT_SECONDS = 0.5
_LOOKAHEAD = 200  # how far down the queue it is worth looking
_QUIET_SECONDS = 1.0  # a shorter wait for devices is not worth a message


@dataclass(frozen=True)
class Demand:
    width: int
    seconds: float  # expected; for a running batch, what is left of that


@dataclass(frozen=True)
class Capacity:
    cores: int
    jobs: int | None = None  # the most batches at once
    installed: int = 0  # devices
    usable: int = 0  # of those: healthy, and not busy outside ci-lib
    widest: int = 0  # the most of those that one process group can have, if that is not all

    @property
    def room(self) -> int:
        return self.usable if self.installed else self.jobs or self.cores


@dataclass(frozen=True)
class Queued:
    batch: Batch
    devices: int
    demand: Demand

    @property
    def is_alone(self) -> bool:
        return self.batch[0].alone


@dataclass(frozen=True)
class DeviceWait:
    since: float
    has_told: bool = False


@dataclass(frozen=True)
class WaitStep:
    gives_up: bool
    tells: bool  # the user, once


def queued(batch: Batch, seconds: float, capacity: Capacity, threads: int, starts_ranks: bool) -> Queued:
    """`starts_ranks`: its file seems to start processes of its own."""
    first, devices = batch[0], 0
    if capacity.installed:
        wanted = (gate.devices for case in batch for gate in case.gates)
        width = devices = first.devices or max(1, capacity.widest or capacity.room, *wanted)
    elif capacity.jobs:
        width = 1
    elif first.style in (Style.FILE, Style.SCRIPT):
        ranks = first.devices or (DEFAULT_RANKS if starts_ranks or first.style is Style.SCRIPT else 1)
        width = min(capacity.cores, ranks * threads)
    else:
        width = min(capacity.cores, first.processes * threads)
    return Queued(batch, devices, Demand(max(width, capacity.room) if first.alone else width, seconds))


def in_order(queue: Sequence[Queued], capacity: Capacity) -> list[Queued]:
    """Where only one can run at a time, pytest's order is kept."""
    if capacity.jobs == 1 or capacity.room <= 1:
        return list(queue)
    return sorted(queue, key=lambda one: priority(one.demand, capacity.room))


def may_overlap(queue: Sequence[Queued], capacity: Capacity) -> bool:
    """Whether any two of the batches could ever run side by side."""
    narrowest = sorted(one.demand.width for one in queue)[:2]
    return (
        capacity.jobs != 1 and len(narrowest) > 1 and sum(narrowest) <= (capacity.installed or capacity.room)
    )


def choose(
    queue: Sequence[Queued], running: Sequence[tuple[Queued, float]], capacity: Capacity, now: float
) -> int | None:
    """The index of the batch to start now, if any. `running` has each batch with the time of its start."""
    room = capacity.room
    if (capacity.jobs and len(running) >= capacity.jobs) or any(one.is_alone for one, _ in running):
        return None
    # What needs more devices than are usable now waits until the end.
    fitting = ((index, one) for index, one in enumerate(queue) if one.devices <= room)
    nearest = list(itertools.islice(fitting, _LOOKAHEAD if running else 1))
    demands = [replace(one.demand, width=room) if one.is_alone else one.demand for _, one in nearest]
    left = [replace(one.demand, seconds=one.demand.seconds - (now - started)) for one, started in running]
    chosen = next_to_start(demands, left, room)
    return None if chosen is None else nearest[chosen][0]


def keep_waiting(wait: DeviceWait | None, patience: float, now: float) -> tuple[DeviceWait, WaitStep]:
    """For each turn on which the devices that the next batch needs are busy."""
    wait = wait or DeviceWait(now)
    tells = not wait.has_told and now - wait.since > _QUIET_SECONDS
    return replace(wait, has_told=wait.has_told or tells), WaitStep(now - wait.since > patience, tells)


def pauses(patience: float) -> list[float]:
    """Between looks at a device that its last process has not freed yet. Huawei's advice is to wait 10 s."""
    doubling = [0.25 * 2**turn for turn in range(7)]
    return [pause for pause, total in zip(doubling, itertools.accumulate(doubling)) if total <= patience]


def priority(demand: Demand, room: int) -> tuple[bool, float, int]:
    """Lowest first: what fills the machine packs with nothing, then the longest, then the widest."""
    return demand.width < room, -max(demand.seconds, _SHORT_SECONDS), -demand.width


def next_to_start(queue: Sequence[Demand], running: Sequence[Demand], room: int) -> int | None:
    """An index into `queue`. A batch overtakes the first only if that does not delay it."""
    free = room - sum(demand.width for demand in running)
    if not queue or free <= 0:
        return None
    if queue[0].width <= free:
        return 0
    wait, free_then = 0.0, free
    for demand in sorted(running, key=lambda demand: demand.seconds):
        if free_then >= queue[0].width:
            break
        wait, free_then = demand.seconds, free_then + demand.width
    spare = free_then - queue[0].width
    for index, demand in enumerate(queue):
        if demand.width <= free and (demand.seconds <= wait or demand.width <= spare):
            return index
    return None
