"""A step in a few lines of text, whatever the model's size.

Neighbouring tensors are folded into groups, and each group of all ranks into four random sums. The fewer
steps a run has, the more groups it can afford.
The layout is the same as when it was recorded, so each rank's copy counts by itself.
"""

from __future__ import annotations

import hashlib
import json
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ci_lib.training.rules import differences, noise
from ci_lib.training.rules.differences import Findings, Measure, Setting
from ci_lib.training.rules.noise import Expectation
from ci_lib.training.rules.records import AFTER, BEFORE, GRADIENT, KINDS, Activation, Incomparable, Step
from ci_lib.training.rules.tensors import Tensors, Whole

Lines = Mapping[str, str]  # a label, and what is recorded under it

_GROUPS_IN_ALL, _FEWEST_GROUPS, _MOST_VALUES = 240, 12, 12
_SUMS, _MOMENTS = 4, 7
_LABELS = {BEFORE: "initial ", GRADIENT: "gradient ", AFTER: "parameter "}
_DATA, _SETTING, _WITHIN = "data", "setting ", " +- "


def _groups(names: Sequence[str], steps: int) -> dict[str, Sequence[str]]:
    ordered = sorted(names, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name))
    length = -(-len(ordered) // max(_FEWEST_GROUPS, _GROUPS_IN_ALL // steps)) or 1
    chunks = (ordered[start : start + length] for start in range(0, len(ordered), length))
    return {chunk[0] if len(chunk) == 1 else f"{chunk[0]} to {chunk[-1]}": chunk for chunk in chunks}


def _fold(label: str, wholes: Sequence[Whole]) -> Whole:
    """The sums are about as long as all the sketches together."""
    sums = [0.0] * _SUMS
    for whole in wholes:
        for rank, sketch in whole.sketches.items():
            weights = hashlib.shake_128(f"{whole.names[0]} {rank}".encode(errors="replace")).digest(
                _SUMS * len(sketch)
            )
            for at in range(_SUMS):
                signed = ((byte - 127.5) / 73.9 for byte in weights[at::_SUMS])
                sums[at] += sum(map(operator.mul, sketch, signed)) / math.sqrt(_SUMS)
    return Whole([label], (), {0: sums}, {0: -1})


def _kinds(number: int) -> Sequence[str]:
    return KINDS if number == 1 else (GRADIENT, AFTER)


def _settings(settings: Mapping[str, Mapping[str, object]]) -> dict[str, list[object]]:
    """Return the different values of each setting that is a number or several, in the order of the names."""
    values: dict[str, list[object]] = {}
    for _, own in sorted(settings.items()):
        for key, value in own.items():
            if not isinstance(value, bool) and value not in values.setdefault(key, []):
                values[key].append(value)
    return {key: found[:_MOST_VALUES] for key, found in values.items()}


def write(steps: int, number: int, expected: Expectation) -> dict[str, str]:
    lines = {}
    for data in list(expected.profile.values())[:1]:
        lines[_DATA] = json.dumps(
            [*data[:5], data.elements, data.width, *map(_short, (data.square, *data.sums))]
        )
    for key, values in _settings(expected.settings).items():
        tolerance = expected.setting_tolerances.get(key)
        lines[_SETTING + key] = json.dumps(values) + (f"{_WITHIN}{tolerance:.2g}" if tolerance else "")
    for kind in _kinds(number):
        wholes, allowed = expected.tensors[kind], expected.tolerances[kind]
        for label, names in _groups(list(wholes), steps).items():
            sums = _fold(label, [wholes[name] for name in names]).first
            tolerance = math.hypot(*(allowed[name] * math.sqrt(len(wholes[name].sketches)) for name in names))
            lines[_LABELS[kind] + label] = (
                f"{' '.join(_digits(value, tolerance) for value in sums)}{_WITHIN}{tolerance:.2g}"
            )
    return lines


def _short(value: float) -> float:
    return float(f"{value:.7g}")


def _digits(value: float, tolerance: float) -> str:
    """Keep no digit that is far below the noise."""
    is_plain = 0 < tolerance < math.inf and 0 < abs(value) < math.inf
    return f"{value:.{max(1, math.ceil(math.log10(abs(value) / tolerance)) + 2) if is_plain else 9}g}"


def read(lines: Lines) -> Expectation:
    """Raise ValueError for lines that are not as `write` makes them."""
    tensors: dict[str, dict[str, Whole]] = {kind: {} for kind in KINDS}
    tolerances: dict[str, dict[str, float]] = {kind: {} for kind in KINDS}
    settings, setting_tolerances, profile = {}, {}, {}
    for label, text in lines.items():
        values, _, tolerance = text.partition(_WITHIN)
        kind = next((kind for kind, prefix in _LABELS.items() if label.startswith(prefix)), None)
        if kind and len(sums := [float(word) for word in values.split()]) == _SUMS and float(tolerance) >= 0:
            name = label.removeprefix(_LABELS[kind])
            tensors[kind][name], tolerances[kind][name] = (
                Whole([name], (), {0: sums}, {0: -1}),
                float(tolerance),
            )
        elif label.startswith(_SETTING):
            key = label.removeprefix(_SETTING)
            settings[key], setting_tolerances[key] = json.loads(values), float(tolerance or 0)
            if not isinstance(settings[key], list):
                raise ValueError(f"{label!r} is {text!r}")
        elif label == _DATA:
            data = _activation(text)
            profile[data.key] = data
        else:
            raise ValueError(f"{label!r} is {text!r}")
    return Expectation(
        tensors, tolerances, {"": settings}, setting_tolerances, profile, dict.fromkeys(profile, 1e-4)
    )


def _activation(text: str) -> Activation:
    try:
        module, kind, side, _, is_data, elements, width, *numbers = json.loads(text)
        moments = [float(number) for number in numbers]
        if len(moments) == _MOMENTS and int(elements) > 0 <= int(width):
            about = (str(module), str(kind), str(side), False, bool(is_data), 0.0, int(elements), int(width))
            return Activation(*about, moments[0], moments[1:])
    except (TypeError, OverflowError):
        pass
    raise ValueError(f"{_DATA!r} is {text!r}")


def compare(steps: int, number: int, step: Step, tensors: Tensors, expected: Expectation) -> Findings:
    measures: list[Measure] = []
    for kind in _kinds(number):
        groups = _groups(list(tensors[kind]), steps)
        if groups.keys() != expected.tensors[kind].keys():
            changed = sorted(groups.keys() ^ expected.tensors[kind].keys())
            raise Incomparable(f"its tensors are not those of the baseline, at {differences.some(changed)}")
        for label, names in groups.items():
            ours = _fold(label, [tensors[kind][name] for name in names])
            measure = differences.measure(
                kind, ours, expected.tensors[kind][label], expected.tolerances[kind][label]
            )
            measures.append(replace(measure, ranks=()))
    found, theirs = noise.settings_of(step), expected.settings[""]
    settings = [
        Setting(key, _alone(ours), _alone(theirs[key]), tuple(found), ())
        for key, ours in _settings(found).items()
        if differences.is_beyond(key, ours, theirs.get(key), expected)
    ]
    return Findings(measures, settings, lambda name: name)


def _alone(values: Sequence[object]) -> object:
    return values[0] if len(values) == 1 else values
