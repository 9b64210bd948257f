"""Whether a parent is waiting for a child that has died, and will wait for ever."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ci_lib.children.entries import Waiting
from ci_lib.children.rules.deaths import Child

NO_ANSWER = -1  # in place of a call: the parent is inside native code
_IDLE_TICKS_PER_SECOND = 5  # of a hundred. A process that waits still wakes now and then.


@dataclass(frozen=True)
class Wait:
    call: int
    since: float  # when it began, or when a process was last at work
    cpu_ticks: Mapping[int, int]  # at that time, by pid


Waits = Mapping[int, Wait]  # by parent


@dataclass(frozen=True)
class Stuck:
    parent: int
    children: tuple[Child, ...]
    is_certain: bool  # if not, it counts only where the parent waits for its peers


def follow(
    earlier: Waits,
    answers: Iterable[Waiting],
    dead: Sequence[Child],
    cpu_ticks: Mapping[int, int],
    grace: float,
    now: float,
) -> tuple[Waits, list[Stuck]]:
    """A parent is stuck once it has sat in one untimed wait for `grace` seconds, with a dead child to blame.

    `cpu_ticks` are those of the processes that may yet end the wait. The time counts only while none is at work.
    """
    waits, stuck = {}, []
    for answer in (answer for answer in answers if answer.call):
        wait = earlier.get(answer.pid)
        if wait is None or wait.call != answer.call or _has_work_gone_on(wait, cpu_ticks, now):
            wait = Wait(answer.call, now, cpu_ticks)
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


def _has_work_gone_on(wait: Wait, cpu_ticks: Mapping[int, int], now: float) -> bool:
    allowed = 2 + _IDLE_TICKS_PER_SECOND * (now - wait.since)  # the kernel counts in whole ticks
    return any(ticks - wait.cpu_ticks.get(pid, 0) > allowed for pid, ticks in cpu_ticks.items())


@dataclass(frozen=True)
class PoolSample:
    """This describes a pool whose workers are idle, after one of its tasks has failed."""

    waiting: int  # workers that wait for their peers, and expect no timeout
    in_other_code: int  # workers that are neither waiting so, nor between tasks
    between_tasks: int  # with none, the worker whose task has failed has a new one
    is_awaited: bool  # by its parent


def pool_stuck_since(earlier: float | None, sample: PoolSample | None, now: float) -> float | None:
    """Return since when the parent has waited for workers that wait for a call which nobody is left to make."""
    if (
        sample is None
        or not (sample.waiting and sample.between_tasks and sample.is_awaited)
        or sample.in_other_code
    ):
        return None
    return now if earlier is None else earlier
