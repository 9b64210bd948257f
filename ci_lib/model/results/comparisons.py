"""How a test's training compared with its reference. It travels to the reports as a property of the verdict."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Optional

from ci_lib.model.codec import from_plain, to_plain
from ci_lib.model.results.records import Verdict

_PROPERTY = "trains_like"


@dataclass(frozen=True)
class Gap:
    """The tensor that was furthest beyond its noise at one step. Both figures are relative to its norm."""

    step: int
    difference: float
    noise: float  # the most that rounding explains


@dataclass(frozen=True)
class Comparison:
    reference: str  # in words, such as "1 rank", "the CPU" or "its baseline"
    gaps: tuple[Gap, ...] = ()  # in order, and at most about a hundred
    step: Optional[int] = None  # the first that differs
    tensor: str = ""


def as_property(comparison: Comparison) -> dict[str, str]:
    return {_PROPERTY: json.dumps(to_plain(comparison), separators=(",", ":"))}


def comparison_of(verdict: Verdict) -> Comparison | None:
    """Every figure of the result is finite, and none is negative."""
    try:
        found = from_plain(Comparison, json.loads(verdict.properties[_PROPERTY]))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, OverflowError):
        return None  # there is none, or it only looks like ours
    figures = (figure for gap in found.gaps for figure in (gap.difference, gap.noise))
    return found if all(0 <= figure < math.inf for figure in figures) else None
