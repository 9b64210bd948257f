"""The search for the first bad one of some commits or versions, when a bad one may fail only sometimes.

They are numbered from 0, the good end. A good one never fails, and every bad one fails at the same unknown
rate. Each trial then makes each possible answer more or less likely, by Bayes' rule.
"""

from __future__ import annotations

import itertools
from collections import Counter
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
    has_parted: bool = False  # its training differs from its reference's


@dataclass(frozen=True)
class Answer:
    suspects: range  # the first bad one is among these. There are several if the earlier ones were set aside.
    confidence: float


def next_step(count: int, trials: Sequence[Trial]) -> int | Answer:
    """Return the index to try, or the answer. The bad end has failed in one of the trials."""
    aside = {trial.index for trial in trials if trial.outcome == SET_ASIDE}
    aside -= {trial.index for trial in trials if trial.outcome == FAILED}
    usable = [index for index in range(count) if index not in aside]
    chances = _chances(count, trials)
    groups = [range(earlier + 1, index + 1) for earlier, index in zip([-1, *usable], usable)]
    answers = [Answer(group, sum(chances[index] for index in group)) for group in groups]
    best = max(answers, key=lambda answer: answer.confidence)
    if best.confidence >= CONFIDENCE:
        return best
    first_failed = min(trial.index for trial in trials if trial.outcome == FAILED)
    chance_of_bad = list(itertools.accumulate(chances))
    candidates = (index for index in usable if index < first_failed)
    return max(candidates, key=lambda index: _information(chance_of_bad[index]))


def _information(chance: float) -> float:
    """A trial teaches the most where it is about as likely to be bad as not. A failure teaches more than a pass."""
    return chance * (1 - chance) * (1 + chance)


def _chances(count: int, trials: Sequence[Trial]) -> list[float]:
    """Return each commit's probability of being the first bad one."""
    failed = [trial.index for trial in trials if trial.outcome == FAILED]
    passes = Counter(trial.index for trial in trials if trial.outcome == PASSED)
    # If a commit is the first bad one, every pass from there on was luck.
    lucky_passes = list(itertools.accumulate(passes[index] for index in reversed(range(count))))[::-1]
    likelihood = {
        lucky: sum(rate ** len(failed) * (1 - rate) ** lucky for rate in _RATES)
        for lucky in set(lucky_passes)
    }
    weights = [likelihood[lucky] if index <= min(failed) else 0.0 for index, lucky in enumerate(lucky_passes)]
    total = sum(weights)
    return [weight / total for weight in weights]
