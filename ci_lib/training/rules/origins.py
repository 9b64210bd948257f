"""Where a difference in the gradients began: the first input or output of a module that differs.

Plain tensors do not say how they are split, so these are compared by means over all ranks and calls. A mean
stays the same however a batch is split, and however often it is repeated.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence

from ci_lib.training.rules.records import FLOAT32, Activation, Step

Key = tuple[str, str, bool]
Profile = Mapping[Key, Activation]  # in the order of execution

_MARGIN, _LEAST = 4.0, 32 * FLOAT32


def profile(step: Step) -> Profile:
    """In a pipeline the ranks run different modules, and what holds those is not the same thing on all ranks."""
    totals: dict[Key, Activation] = {}
    for is_backward, ranks in ((False, list(step.values())), (True, list(step.values())[::-1])):
        for one in (one for own in ranks for one in own.activations if one.is_backward == is_backward):
            totals[one.key] = _added(totals[one.key], one) if one.key in totals else one
    if len({frozenset(one.module for one in own.activations) for own in step.values()}) == 1:
        return totals
    holders = {"", *(name[:at] for name, _, _ in totals for at, letter in enumerate(name) if letter == ".")}
    return {key: one for key, one in totals.items() if one.module not in holders}


def _added(one: Activation, other: Activation) -> Activation:
    return one._replace(
        elements=one.elements + other.elements,
        width=one.width if one.width == other.width else 0,
        sums=list(map(operator.add, one.sums, other.sums)),
        square=one.square + other.square,
    )


def _mean_square(one: Activation) -> float:
    return one.square / one.elements


def gap(ours: Activation, theirs: Activation, scale: float = 1.0) -> float:
    """Return the largest difference of a mean, relative to the size of an element. Ours may be `scale` times theirs."""
    square = _mean_square(theirs) or _mean_square(ours)
    if not 0 < square < math.inf:
        return 0.0
    gaps = [abs(_mean_square(ours) / scale**2 - _mean_square(theirs)) / square / 2]
    # The random sums are comparable only if rows were not split.
    for at in range(len(theirs.sums) if ours.width == theirs.width != 0 else 1):
        mean = ours.sums[at] / scale / ours.elements - theirs.sums[at] / theirs.elements
        gaps.append(abs(mean) * math.sqrt((theirs.width if at else 1) / square))
    return max(gaps) if math.isfinite(sum(gaps)) else math.inf


def tolerances(reference: Profile, perturbed: Sequence[Profile]) -> dict[Key, float]:
    """An input is not perturbed before the first parameter, and yet it may be rounded in another way."""
    found = {}
    for key, one in reference.items():
        noise = max((gap(other[key], one) for other in perturbed if key in other), default=0.0)
        found[key] = max(_MARGIN * noise, _LEAST, one.precision / 4)
    return found


def explain(
    ours: Profile, theirs: Profile, allowed: Mapping[Key, float], rename: Callable[[str], str]
) -> str:
    """Say in a sentence where the difference began, or nothing if no module shows it."""
    by_their_key = {(rename(f"{key[0]}.").removesuffix("."), *key[1:]): one for key, one in ours.items()}
    pairs = [(by_their_key[key], one) for key, one in theirs.items() if key in by_their_key]
    forward, backward = ([pair for pair in pairs if pair[1].is_backward == way] for way in (False, True))
    if (at := _first(forward, allowed, 1.0)) is not None:
        one = forward[at][0]
        if one.is_data and one.side.startswith("input"):
            return (
                f"The data differed: {_named(one)} is the first that differs, and no gradient flows into it."
            )
        return f"It began in the forward pass: {_named(one)} is the first that differs{_after(forward, at)}."
    if not backward:
        return "The forward pass agrees." if forward[1:] else "The data agree." if forward else ""
    if (at := _first(backward, allowed, _scale(*backward[0]))) is None:
        return (
            "Every module's inputs and outputs agree, forwards and backwards. So look at what is done with the "
            "parameters' gradients: how they are reduced, scaled, clipped or cleared."
        )
    if at == 0:
        return (
            f"It began in the loss or its targets: the forward pass agrees, and the gradient of "
            f"{_named(backward[0][0])} differs."
        )
    return (
        f"It began in the backward pass: the gradient of {_named(backward[at][0])} is the first that "
        f"differs{_after(backward, at)}."
    )


def _first(
    pairs: Sequence[tuple[Activation, Activation]], allowed: Mapping[Key, float], scale: float
) -> int | None:
    """Return the place of the first that differs, unless a later module shows that it was only a partial sum."""
    differs = [gap(ours, theirs, scale) > allowed[theirs.key] for ours, theirs in pairs]
    for at, (ours, theirs) in enumerate(pairs):
        has_spread = at + 1 < len(pairs) and all(differs[at:])
        if differs[at] and (has_spread or not _adds_up(ours, theirs, allowed[theirs.key], scale)):
            return at
    return None


def _adds_up(ours: Activation, theirs: Activation, allowed: float, scale: float) -> bool:
    """Say whether some number of ranks' tensors add up to the reference's."""
    if ours.width != theirs.width or ours.elements % theirs.elements:
        return False
    copies = ours.elements // theirs.elements
    square = theirs.square * copies
    return any(
        gap(ours._replace(sums=[value * terms / scale for value in ours.sums], square=square), theirs)
        <= allowed
        for terms in range(2, copies + 1)
        if copies % terms == 0
    )


def _scale(ours: Activation, theirs: Activation) -> float:
    """A loss that is a mean over part of the batch has gradients that are a whole number of times larger."""
    ratio = math.sqrt(_mean_square(ours) / _mean_square(theirs)) if _mean_square(theirs) else 1.0
    if not 0 < ratio < math.inf:
        return 1.0
    return round(ratio) if ratio >= 1 else 1 / round(1 / ratio)


def _named(one: Activation) -> str:
    side = one.side if " " in one.side else f"the {one.side}"
    if one.module.startswith("("):
        return f"{side} of {one.kind}"
    return f"{side} of {one.module or 'the model'} ({one.kind})"


def _after(pairs: Sequence[tuple[Activation, Activation]], at: int) -> str:
    if not at:
        return ""
    one = pairs[at - 1][0]
    return f", after {'that of ' if one.is_backward else ''}{_named(one)}"
