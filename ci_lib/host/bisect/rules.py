"""The search for the first bad one of some commits or versions, when a bad one may fail only sometimes.

They are numbered from 0, the good end. A good one never fails, and every bad one fails at the same unknown
rate. Each trial then makes each possible answer more or less likely, by Bayes' rule.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

PASSED, FAILED, SET_ASIDE = "passed", "failed", "set aside"
CONFIDENCE = 0.98
MOST_AT_BAD_END = 30  # a fault that shows one time in ten is then missed 4 times in 100
_RATES = [step / 20 for step in range(1, 21)]


@dataclass(frozen=True)
class Trial:
    index: int
    outcome: str
    cause: str = ""  # of a failure, or why it is set aside
    test: str = ""  # that failed


@dataclass(frozen=True)
class Answer:
    suspects: range  # the first bad one is among these. There are several if the earlier ones were set aside.
    confidence: float


def next_step(count: int, trials: Sequence[Trial]) -> int | Answer:
    """What to try, or the answer. The bad end has failed in one of the trials."""
    aside = {trial.index for trial in trials if trial.outcome == SET_ASIDE}
    aside -= {trial.index for trial in trials if trial.outcome == FAILED}
    usable = [index for index in range(count) if index not in aside]
    is_bad = list(itertools.accumulate(_chances(count, trials)))
    groups = [range(earlier + 1, index + 1) for earlier, index in zip([-1, *usable], usable)]
    answers = [Answer(one, is_bad[one[-1]] - (is_bad[one[0] - 1] if one[0] else 0)) for one in groups]
    best = max(answers, key=lambda answer: answer.confidence)
    if best.confidence >= CONFIDENCE:
        return best
    first_failed = min(trial.index for trial in trials if trial.outcome == FAILED)
    return min((one for one in usable if one < first_failed), key=lambda one: _dullness(is_bad[one]))


def _dullness(chance: float) -> float:
    """A trial teaches the most where it is about as likely to be bad as not. A failure teaches more than a pass."""
    return -chance * (1 - chance) * (1 + chance)


def _chances(count: int, trials: Sequence[Trial]) -> list[float]:
    """That each is the first bad one."""
    failed = [trial.index for trial in trials if trial.outcome == FAILED]
    passes = [0] * count
    for trial in trials:
        passes[trial.index] += trial.outcome == PASSED
    lucky = list(itertools.accumulate(reversed(passes)))[::-1]  # the passes of bad ones, if this is the first
    weight_of = {one: sum(rate ** len(failed) * (1 - rate) ** one for rate in _RATES) for one in set(lucky)}
    weights = [weight_of[one] * (index <= min(failed)) for index, one in enumerate(lucky)]
    total = sum(weights)
    return [weight / total for weight in weights]
