"""What a run must agree with at each step, and how closely.

The noise of a tensor is how far the perturbed runs are from the reference. Two runs are few, so it is never
taken to be less than what is usual in the model, or than the last digit of the numbers themselves.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ci_lib.training.rules import origins
from ci_lib.training.rules.origins import Profile
from ci_lib.training.rules.records import AFTER, BEFORE, FLOAT32, GRADIENT, Step
from ci_lib.training.rules.tensors import Tensors, Whole, assemble, distance

MARGIN = 4.0  # a tolerance is this many times the noise
_LAST_DIGIT = 4 * FLOAT32  # of a sketch, which is a long sum itself
_COARSE = 1e-4  # with gradients this noisy, some element is likely to change its sign
_BLIND = 0.5  # of the whole gradient


@dataclass(frozen=True)
class Expectation:
    tensors: Tensors
    tolerances: Mapping[str, Mapping[str, float]]  # by kind and name, as a distance of sketches
    settings: Mapping[str, Mapping[str, Any]]  # by name
    setting_tolerances: Mapping[str, float] = field(
        default_factory=dict
    )  # of those that the optimizer adapts
    profile: Profile = field(default_factory=dict)
    profile_tolerances: Mapping[origins.Key, float] = field(default_factory=dict)
    size: int = 0  # the reference's number of ranks

    @property
    def shows_nothing(self) -> bool:
        """Say whether noise alone could hide a gradient that is half wrong."""
        finite = [
            (name, whole.norm) for name, whole in self.tensors[GRADIENT].items() if whole.norm < math.inf
        ]
        tolerance = math.hypot(*(self.tolerances[GRADIENT][name] for name, _ in finite))
        return not tolerance < _BLIND * math.hypot(*(norm for _, norm in finite))


def settings_of(step: Step) -> dict[str, Mapping[str, Any]]:
    return {
        name: settings for own in reversed(list(step.values())) for name, settings in own.settings.items()
    }


def setting_gap(one: Any, other: Any) -> float:
    """Return how far two numbers or lists of numbers are apart, relative to the larger. Switches count as equal."""
    if isinstance(one, list) and isinstance(other, list):
        return max(map(setting_gap, one, other), default=0.0) if len(one) == len(other) else 1.0
    if type(one) is not float or type(other) is not float or repr(one) == repr(other) or one == other:
        return 0.0
    gap = abs(one - other) / max(abs(one), abs(other))
    return gap if math.isfinite(gap) else 1.0


class NoiseModel:
    """Give it the steps in order. What has got into a parameter stays there."""

    def __init__(self) -> None:
        self._of_parameters: dict[str, float] = {}
        self._stepped: Mapping[str, Whole] = {}  # the parameters after the last step
        self._last: dict[str, tuple[float, float]] = {}  # each gradient's measured noise, and its norm

    def expect(self, reference: Step, perturbed: Sequence[Step]) -> Expectation:
        tensors, others = assemble(reference), [assemble(step) for step in perturbed]
        measured = {
            kind: {
                name: _measured(whole, [other[kind].get(name) for other in others])
                for name, whole in own.items()
            }
            for kind, own in tensors.items()
        }
        noise = {
            BEFORE: self._in_parameters(tensors[BEFORE], measured[BEFORE]),
            GRADIENT: _in_gradients(
                tensors[GRADIENT], self._with_last(tensors[GRADIENT], measured[GRADIENT])
            ),
        }
        self._allow_for_signs(tensors, measured, noise[GRADIENT])
        noise[AFTER] = self._in_parameters(tensors[AFTER], measured[AFTER])
        settings, profile = settings_of(reference), origins.profile(reference)
        return Expectation(
            tensors,
            {kind: {name: MARGIN * value for name, value in own.items()} for kind, own in noise.items()},
            settings,
            _setting_tolerances(settings, [settings_of(step) for step in perturbed]),
            profile,
            origins.tolerances(profile, [origins.profile(step) for step in perturbed]),
            len(reference),
        )

    def _with_last(self, wholes: Mapping[str, Whole], measured: Mapping[str, float]) -> dict[str, float]:
        """Some noise comes in rare jumps, as when a ReLU's input crosses zero. The last step is one more sample."""
        noise = dict(measured)
        for name in wholes.keys() & self._last.keys():
            last, norm = self._last[name]
            noise[name] = max(
                noise[name], _or_zero(last * min(1.0, wholes[name].norm / norm)) if norm else 0.0
            )
        self._last = {name: (measured[name], whole.norm) for name, whole in wholes.items()}
        return noise

    def _in_parameters(self, wholes: Mapping[str, Whole], measured: Mapping[str, float]) -> dict[str, float]:
        noise = {}
        for name, whole in wholes.items():
            self._keep(name, measured[name] * _for_few(whole))
            # In a short type, most elements round as they did, and a few round the other way.
            digit = max(_LAST_DIGIT, whole.precision / math.sqrt(whole.elements))
            noise[name] = max(self._of_parameters[name], _or_zero(digit * whole.norm))
        return noise

    def _allow_for_signs(
        self, tensors: Tensors, measured: Mapping[str, Mapping[str, float]], noise: Mapping[str, float]
    ) -> None:
        """Adam moves an element by a whole step in the direction of its gradient, however small that is."""
        start = {**tensors[BEFORE], **self._stepped}  # a master copy is finer than the model's parameter
        self._stepped = tensors[AFTER]
        updates = {
            name: _or_zero(distance(whole.first, start[name].first)) / math.sqrt(whole.elements)
            for name, whole in tensors[AFTER].items()
            if name in start
        }
        usual = statistics.median(updates.values()) if updates else 0.0
        moves = {
            name: size * math.sqrt(tensors[AFTER][name].elements) for name, size in updates.items() if size
        }
        share = (
            statistics.median(measured[AFTER][name] / move for name, move in moves.items()) if moves else 0.0
        )
        for name, gradient in tensors[GRADIENT].items():
            if measured[GRADIENT][name] and gradient.norm <= MARGIN * noise[name]:  # it is only rounding
                self._keep(name, usual * math.sqrt(gradient.elements) / MARGIN * 2)
            elif noise[name] > _COARSE * gradient.norm:
                self._keep(name, max(updates.get(name, usual), _or_zero(share * moves.get(name, 0.0))))

    def _keep(self, name: str, noise: float) -> None:
        self._of_parameters[name] = max(self._of_parameters.get(name, 0.0), noise)


def _measured(whole: Whole, others: Sequence[Whole | None]) -> float:
    """A tensor that a perturbed run has not used, such as an expert that got no token, is all noise."""
    gaps = (
        distance(sketch, other.on(rank)) if other and other.shape == whole.shape else _or_zero(whole.norm)
        for other in others
        for rank, sketch in whole.sketches.items()
    )
    return max(gaps, default=0.0)


def _in_gradients(wholes: Mapping[str, Whole], measured: Mapping[str, float]) -> dict[str, float]:
    finite = {name: whole for name, whole in wholes.items() if 0 < whole.norm < math.inf}
    usual = (
        statistics.median(measured[name] / whole.norm for name, whole in finite.items()) if finite else 0.0
    )
    per_element = math.hypot(*(whole.norm for whole in finite.values())) / math.sqrt(
        sum(whole.elements for whole in finite.values()) or 1
    )
    return {
        name: max(
            measured[name] * _for_few(whole),
            _or_zero(max(usual, _LAST_DIGIT) * whole.norm),
            FLOAT32 * per_element * math.sqrt(whole.elements),  # a sum that is zero here need not be there
        )
        for name, whole in wholes.items()
    }


def _for_few(whole: Whole) -> float:
    """The noise of a few elements may have been small twice by chance."""
    return 1 + 4 / whole.elements


def _or_zero(value: float) -> float:
    return value if math.isfinite(value) else 0.0


def _setting_tolerances(
    settings: Mapping[str, Mapping[str, Any]], others: Sequence[Mapping[str, Mapping[str, Any]]]
) -> dict[str, float]:
    tolerances: dict[str, float] = {}
    for other in others:
        for name, own in settings.items():
            for key in own if own != other.get(name, own) else ():
                gap = MARGIN * setting_gap(own[key], other[name].get(key))
                tolerances[key] = max(tolerances.get(key, 0.0), gap)
    return tolerances
