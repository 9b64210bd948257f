"""The bytes that a tensor covers, and whether two tensors share one."""

from __future__ import annotations

from collections.abc import Sequence

# The first byte, the one after the last, and a stride and a count for each dimension that leaves gaps.
# It is a plain tuple, since one is made for every tensor of every operator.
Span = tuple[int, int, tuple[tuple[int, int], ...]]


def dense(start: int, size: int) -> Span:
    return start, start + size, ()


def strided(start: int, item_size: int, shape: Sequence[int], strides: Sequence[int]) -> Span:
    """The strides count elements, as torch's do. No dimension may be empty."""
    run, steps = item_size, []
    for stride, count in sorted((stride * item_size, count) for stride, count in zip(strides, shape)):
        if stride <= run:  # the runs touch or overlap, as in an expanded tensor
            run += stride * (count - 1)
        elif count > 1:
            steps.append((stride, count))
    return start, start + run + sum(stride * (count - 1) for stride, count in steps), tuple(steps)


def overlap(one: Span, other: Span) -> bool:
    """Say exactly whether they share a byte.

    They do if some steps forwards from the start of one, and backwards from the end of the other, meet.
    """
    if one[0] >= other[1] or other[0] >= one[1]:
        return False
    most_steps = {1: 0}  # by stride
    for start, end, steps in (one, other):
        most_steps[1] += end - start - 1
        for stride, count in steps:
            most_steps[stride] = most_steps.get(stride, 0) + count - 1
            most_steps[1] -= stride * (count - 1)
    return _can_cover(other[1] - 1 - one[0], sorted(most_steps.items(), reverse=True))


def _can_cover(distance: int, most_steps: Sequence[tuple[int, int]]) -> bool:
    (stride, most), *smaller = most_steps
    if not smaller:
        return distance <= most
    rest = sum(stride * most for stride, most in smaller)
    counts = range(max(0, -((rest - distance) // stride)), min(most, distance // stride) + 1)
    return any(_can_cover(distance - stride * count, smaller) for count in counts)
