"""Which batch starts next, and what to do while devices are busy. Room is devices, or else cores."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ci_lib.model.batches import Batch, Style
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
    jobs: int | None = None  # the most batches at once, or AUTO. None: unmarked ones keep pytest's order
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
    # It starts when all before it have ended, and none after it starts until it ends.
    keeps_order: bool = False
    may_overlap: bool = False  # with another batch
    is_urgent: bool = False  # it starts before those that it may run beside

    @property
    def is_alone(self) -> bool:
        return self.keeps_order or self.batch[0].alone


@dataclass(frozen=True)
class DeviceWait:
    since: float
    has_told: bool = False


@dataclass(frozen=True)
class WaitStep:
    gives_up: bool
    tells: bool  # the user, once


def queued(batch: Batch, seconds: float, capacity: Capacity, threads: int, starts_ranks: bool) -> Queued:
    """Work out the room that a batch takes. `starts_ranks` says that its file seems to start processes."""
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
    keeps_order = capacity.jobs is None and not first.style.is_marked
    if first.alone or keeps_order:
        width = max(width, capacity.room)
    return Queued(batch, devices, Demand(width, seconds), keeps_order)


def in_order(queue: Sequence[Queued], capacity: Capacity) -> list[Queued]:
    """Sort the batches that lie between those that keep pytest's order, and say which of them may overlap."""
    if capacity.jobs == 1:
        return list(queue)
    ordered: list[Queued] = []
    for keeps_order, entries in itertools.groupby(queue, lambda entry: entry.keeps_order):
        stretch = list(entries)
        if not keeps_order and capacity.room > 1:
            stretch.sort(key=lambda entry: (not entry.is_urgent, priority(entry.demand, capacity.room)))
        widths = sorted(entry.demand.width for entry in stretch if not entry.is_alone)
        for entry in stretch:
            other = widths[1:2] if widths[:1] == [entry.demand.width] else widths[:1]
            fits = bool(other) and entry.demand.width + other[0] <= (capacity.installed or capacity.room)
            ordered.append(replace(entry, may_overlap=fits and not entry.is_alone))
    return ordered


def duration(queue: Sequence[Queued], capacity: Capacity) -> float:
    """Return how long the batches would take, if each took just its expected time."""
    waiting, now = in_order(queue, capacity), 0.0
    running: list[tuple[Queued, float]] = []
    while waiting or running:
        if (index := choose(waiting, running, capacity, now)) is not None:
            running.append((waiting.pop(index), now))
        elif running:
            running.sort(key=lambda pair: pair[1] + pair[0].demand.seconds)
            entry, started = running.pop(0)
            now = started + entry.demand.seconds
        else:  # too few devices are usable, so it would wait for more
            now += waiting.pop(0).demand.seconds
    return now


def choose(
    queue: Sequence[Queued], running: Sequence[tuple[Queued, float]], capacity: Capacity, now: float
) -> int | None:
    """Return the index of the batch to start now, if any. `running` has each batch with the time of its start."""
    room = capacity.room
    if (capacity.jobs and len(running) >= capacity.jobs) or any(entry.is_alone for entry, _ in running):
        return None
    nearest = list(itertools.islice(_candidates(queue, room), _LOOKAHEAD if running else 1))
    demands = [replace(entry.demand, width=room) if entry.is_alone else entry.demand for _, entry in nearest]
    left = [
        replace(entry.demand, seconds=entry.demand.seconds - (now - started)) for entry, started in running
    ]
    chosen = next_to_start(demands, left, room)
    return None if chosen is None else nearest[chosen][0]


def _candidates(queue: Sequence[Queued], room: int) -> Iterator[tuple[int, Queued]]:
    """A batch that needs more devices than are usable now waits until the end, unless it keeps its order."""
    is_first = True
    for index, entry in enumerate(queue):
        if entry.devices <= room and (is_first or not entry.keeps_order):
            yield index, entry
            is_first = False
        if entry.keeps_order:
            return


def keep_waiting(wait: DeviceWait | None, patience: float, now: float) -> tuple[DeviceWait, WaitStep]:
    """Decide what to do on a turn on which the devices that the next batch needs are busy."""
    wait = wait or DeviceWait(now)
    tells = not wait.has_told and now - wait.since > _QUIET_SECONDS
    return replace(wait, has_told=wait.has_told or tells), WaitStep(now - wait.since > patience, tells)


def pauses(patience: float) -> list[float]:
    """Return the pauses between looks at a device that its last process has not freed. Huawei advises 10 s."""
    doubling = [0.25 * 2**turn for turn in range(7)]
    return [pause for pause, total in zip(doubling, itertools.accumulate(doubling)) if total <= patience]


def priority(demand: Demand, room: int) -> tuple[bool, float, int]:
    """Return a sort key.

    What fills the machine packs with nothing and comes first, then the longest, then the widest.
    """
    return demand.width < room, -max(demand.seconds, _SHORT_SECONDS), -demand.width


def next_to_start(queue: Sequence[Demand], running: Sequence[Demand], room: int) -> int | None:
    """Return an index into `queue`. A batch overtakes the first only if that does not delay it."""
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
