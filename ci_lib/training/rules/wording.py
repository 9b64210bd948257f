"""A difference in words."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ci_lib.model.text import counted
from ci_lib.training.rules.differences import Findings, Measure, Setting, some
from ci_lib.training.rules.records import AFTER, BEFORE, GRADIENT, KINDS

_MOST_ROWS = 12
_SUBJECTS = {BEFORE: "{} before the step", GRADIENT: "the gradient of {}", AFTER: "{} after the step"}
SEEDS = (
    "The runs began with different parameters. Each rank has a seed of its own, and each kind of device has its own "
    "generator. So call torch.manual_seed before the model is built, and build it on the CPU."
)


def subject(measure: Measure) -> str:
    return _SUBJECTS[measure.kind].format(measure.name)


def figure(value: float) -> str:
    if value >= 0.1:
        return f"{value:.0%}" if value < 100 else f"{value:.1e}"
    return f"{value:.1%}" if value >= 0.01 else f"{value:.1e}".replace("e-0", "e-") if value else "0"


def ranks(numbers: Sequence[int]) -> str:
    return f"rank{'s' if len(numbers) > 1 else ''} {some([str(number) for number in numbers], 8)}"


def headline(step: int, first: Measure | Setting, reference: str, size: int) -> str:
    """`size` is the run's number of ranks. The headline names ranks only if some are right."""
    where = f" on {ranks(first.ranks)}" if 0 < len(first.ranks) < size else ""
    if isinstance(first, Setting):
        return f"step {step}: the optimizer's {_setting(first, reference, where)}"
    if first.only_in == "reference":
        return f"step {step}: no optimizer has a gradient of {first.name}, unlike in {reference}"
    if first.only_in:
        return f"step {step}: an optimizer{where} has a gradient of {first.name}, unlike in {reference}"
    if first.difference == math.inf:
        return (
            f"step {step}: {subject(first)}{where} is finite either here or in {reference}, and not in both"
        )
    factor = f", and is {first.factor:.4g} times as large" if _is_telling(first.factor) else ""
    return (
        f"step {step}: {subject(first)}{where} differs from {reference} by {figure(first.difference)}{factor}; "
        f"rounding explains up to {figure(first.tolerance)}"
    )


def _is_telling(factor: float | None) -> bool:
    return factor is not None and abs(factor - 1) >= 0.001


def _setting(setting: Setting, reference: str, where: str) -> str:
    return (
        f"{setting.key}{where} is {_value(setting.ours)}, and {_value(setting.theirs)} in {reference}, "
        f"for {some(setting.names, 1)}"
    )


def _value(value: Any) -> str:
    return f"({', '.join(map(_value, value))})" if isinstance(value, list) else f"{value:.7g}"


def details(step: int, findings: Findings, reference: str, origin: str, place: str) -> str:
    first = findings.first
    lines = [f"{place}: the optimizer makes step {step}." if place else "", origin]
    if isinstance(first, Measure) and first.replicas_differ:
        lines.append(f"The ranks' own copies of {subject(first)} differ from each other.")
    if isinstance(first, Measure) and first.kind == BEFORE:
        lines.append(
            SEEDS
            if step == 1
            else f"The parameters were right when step {step - 1} ended, and changed since."
        )
    for setting in findings.settings[:_MOST_ROWS]:
        where = f" on {ranks(setting.ranks)}" if setting.ranks else ""
        lines.append(f"The optimizer's {_setting(setting, reference, where)}.")
    tables = (_table(kind, findings) for kind in KINDS if findings.differing(kind))
    return "\n\n".join(filter(None, ("\n".join(filter(None, lines)), *tables)))


def _table(kind: str, findings: Findings) -> str:
    differing = sorted(findings.differing(kind), key=lambda measure: -measure.excess)
    total = sum(measure.kind == kind for measure in findings.measures)
    noun = "gradient" if kind == GRADIENT else "parameter"
    when = "" if kind == GRADIENT else f" {kind} the step"
    rows = [
        (f"{len(differing)} of {counted(total, noun)}{when}", "differs by", "rounding", "on"),
        *(
            (
                f"  {one.name}",
                figure(one.difference),
                figure(one.tolerance),
                ranks(one.ranks) if one.ranks else "",
            )
            for one in differing[:_MOST_ROWS]
        ),
    ]
    width = max(len(row[0]) for row in rows)
    lines = [
        f"{name:{width}}  {difference:>10}  {noise:>8}  {on}".rstrip() for name, difference, noise, on in rows
    ]
    more = [f"  and {len(differing) - _MOST_ROWS} more"] if len(differing) > _MOST_ROWS else []
    return "\n".join([*lines, *more])
