"""Which batch starts next. Room is chips, or cores where there are no chips."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

# Below this, starting a file's warm parent again would cost more than a better order saves.
_SHORT_SECONDS = 0.5
LOOKAHEAD = 200  # how far down the queue it is worth looking


@dataclass(frozen=True)
class Demand:
    width: int
    seconds: float  # expected; for a running batch, what is left of that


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
