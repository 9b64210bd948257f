"""Where the steps of a launch belong among those of the test's earlier launches."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from ci_lib.training.rules.records import AFTER, BEFORE, FLOAT32, Step
from ci_lib.training.rules.tensors import Whole, assemble, distance

_SUMMING = 64 * FLOAT32  # what other shards may change in the sketch of the same values


def steps_before(first: Step, count: int, earlier: Callable[[int], Step]) -> int:
    """Return how many of the `count` earlier steps the launch that begins with `first` builds on.

    A run that resumes from an older checkpoint starts with the parameters of an earlier step, and makes that
    step again. Any other launch follows the last step, so a checkpoint that was loaded wrongly shows there.
    """
    start = assemble(first)[BEFORE]
    gaps = {count: _gap(start, assemble(earlier(count))[AFTER])}
    gaps.update(
        (number - 1, _gap(start, assemble(earlier(number))[BEFORE])) for number in range(count, 0, -1)
    )
    closest = min(gaps, key=gaps.__getitem__)
    return closest if gaps[closest] <= _SUMMING else count


def _gap(ours: Mapping[str, Whole], theirs: Mapping[str, Whole]) -> float:
    """Return the median, so that one tensor which was not restored is named at its own step."""
    pairs = ((whole, theirs[name]) for name, whole in ours.items() if name in theirs)
    gaps = sorted(distance(one.first, other.first) / other.norm for one, other in pairs if other.norm > 0)
    return gaps[len(gaps) // 2] if gaps else float("inf")
