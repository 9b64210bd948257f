"""Performance figures, which travel from a test to the reports as pytest user properties."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ci_lib.model.results.records import Verdict

_TIMING = "timing:"
_SLOWER = 1.1


@dataclass(frozen=True)
class Timing:
    test: str
    name: str
    seconds: float
    baseline: float | None

    @property
    def figure(self) -> str:
        for unit, size in (("s", 1), ("ms", 1e-3)):
            if self.seconds >= size:
                return f"{self.seconds / size:.4g} {unit}"
        return f"{self.seconds * 1e6:.4g} µs"

    @property
    def ratio(self) -> float:
        return self.seconds / self.baseline if self.baseline else 0.0

    @property
    def is_slower(self) -> bool:
        return self.ratio >= _SLOWER

    @property
    def change(self) -> str:
        return f"{round(100 * self.seconds / self.baseline) - 100:+}%" if self.baseline else "no baseline"


def as_property(name: str, seconds: float, baseline: float | None) -> tuple[str, str]:
    return _TIMING + name, json.dumps({"seconds": seconds, "baseline": baseline})


def timings_of(verdict: Verdict) -> Iterator[Timing]:
    for name, text in verdict.properties.items():
        if name.startswith(_TIMING):
            try:
                figure = json.loads(text)
                seconds, baseline = float(figure["seconds"]), float(figure.get("baseline") or 0)
            except (
                ValueError,
                TypeError,
                KeyError,
                RecursionError,
                OverflowError,
            ):  # it only looks like ours
                continue
            if math.isfinite(baseline + 100 * seconds / (baseline or 1)):
                yield Timing(verdict.test, name.removeprefix(_TIMING), seconds, baseline or None)
