"""Whether a parent is waiting for a child that has died, and will wait for ever."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ci_lib.children.entries import Waiting
from ci_lib.children.rules.deaths import Child

NO_ANSWER = -1  # in place of a call: the parent is inside native code


@dataclass(frozen=True)
class Wait:
    call: int
    since: float


Waits = Mapping[int, Wait]  # by parent


@dataclass(frozen=True)
class Stuck:
    parent: int
    children: tuple[Child, ...]
    is_certain: bool  # if not, it counts only where the parent waits for its peers


def follow(
    earlier: Waits, answers: Iterable[Waiting], dead: Sequence[Child], grace: float, now: float
) -> tuple[Waits, list[Stuck]]:
    """A parent is stuck once it has sat in one untimed wait for `grace` seconds, with a dead child to blame."""
    waits, stuck = {}, []
    for answer in (answer for answer in answers if answer.call):
        known = earlier.get(answer.pid)
        wait = known if known and known.call == answer.call else Wait(answer.call, now)
        theirs = tuple(
            child
            for child in dead
            if child.born and child.born.parent == answer.pid and child.may_hold_up(answer)
        )
        if theirs and now - wait.since >= grace:
            stuck.append(Stuck(answer.pid, theirs, is_certain=answer.call != NO_ANSWER))
        else:
            waits[answer.pid] = wait
    return waits, stuck


@dataclass(frozen=True)
class PoolSample:
    """This describes a pool whose workers are idle, after one of its tasks has failed."""

    waiting: int  # workers that wait for their peers, and expect no timeout
    in_other_code: int  # workers that are neither waiting so, nor between tasks
    is_awaited: bool  # by its parent


def pool_stuck_since(earlier: float | None, sample: PoolSample | None, now: float) -> float | None:
    """Return since when the parent has waited for workers that wait for a call which nobody is left to make."""
    if sample is None or not (sample.waiting and sample.is_awaited) or sample.in_other_code:
        return None
    return now if earlier is None else earlier
