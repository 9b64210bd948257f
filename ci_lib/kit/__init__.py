"""Helpers for tests. The others are the `world` and `stopwatch` fixtures.

Only the names below are public. docs/writing-tests.md describes them.
"""

from ci_lib.kit.launches import RankFailed, launch
from ci_lib.kit.operators import assert_operators
from ci_lib.kit.parity import BROADCAST_SHAPES, assert_close, pair
from ci_lib.kit.randomness import keep_random_state, seed
from ci_lib.training.marks import mark_parameter

__all__ = [
    "BROADCAST_SHAPES",
    "RankFailed",
    "assert_close",
    "assert_operators",
    "keep_random_state",
    "launch",
    "mark_parameter",
    "pair",
    "seed",
]
