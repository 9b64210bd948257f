"""Axes and their values: reading them, naming a cell by them, and choosing cells by them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from functools import cache

from ci_lib.devices import names
from ci_lib.devices.ascend import pairings
from ci_lib.model.errors import UsageError
from ci_lib.model.hardware import versions
from ci_lib.model.slugs import slug
from ci_lib.model.suite import CLAIMED_AXES

Axes = Mapping[str, str]
Choices = Mapping[str, Sequence[str]]  # some values for each of some axes

_MAX_ID = 80
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_PREFIXES = {"device": "", "cann": "cann", "torch": "torch", "torch_npu": "npu", "python": "py"}


class _Derived(str):
    """A value that the user did not write."""


def check_axis(axis: str) -> None:
    """A misspelled axis would pass for one of the user's own, and the cell would claim nothing."""
    if axis in CLAIMED_AXES:
        return
    for close in difflib.get_close_matches(axis.lower(), CLAIMED_AXES, n=1, cutoff=0.8):
        raise UsageError(f"Unknown axis {axis!r}. Did you mean {close!r}? Name your own axes less alike.")
    if not re.fullmatch(r"[A-Za-z_]\w*", axis, re.ASCII):
        raise UsageError(f"The axis {axis!r} cannot name a variable. Use letters, digits and _.")


def spell(axis: str, value: str) -> str:
    if axis == "device":
        return names.spell(value.strip())
    return versions.spell(axis, value) if axis in CLAIMED_AXES else value


def completed(axes: Axes) -> dict[str, str]:
    """Return the axes with the torch_npu that follows from them, in one order however they were written."""
    known = dict(axes)
    wheel = _wheel(axes["cann"], axes["torch"]) if "cann" in axes and "torch" in axes else None
    if wheel:
        known.setdefault("torch_npu", _Derived(wheel))
    return {axis: known[axis] for axis in (*CLAIMED_AXES, *sorted(known)) if axis in known}


def cell_id(axes: Axes) -> str:
    """Return an id like 910B3-cann9.0.0-torch2.9.0-py3.11. A torch_npu that follows from the rest is left out."""
    shown = completed(axes)
    wheel = shown.get("torch_npu")
    is_usual = wheel and "cann" in shown and "torch" in shown and wheel == _wheel(axes["cann"], axes["torch"])
    # Ids are stored, and the wheels from 2.13 on once had to be written, and so were part of them.
    if isinstance(wheel, _Derived) or (is_usual and versions.satisfies("torch_npu", str(wheel), "<2.13")):
        del shown["torch_npu"]
    if "device" in shown:
        shown["device"] = re.sub(r"^Ascend(?=\d)", "", shown["device"])
    return slug("-".join(_PREFIXES.get(axis, f"{axis}.") + value for axis, value in shown.items()), _MAX_ID)


def is_listed(axes: Axes) -> bool:
    if "cann" not in axes or "torch" not in axes:
        return True
    return _is_listed(axes["cann"], axes["torch"], axes.get("torch_npu"), axes.get("python"))


def covers(axis: str, wanted: str, value: str) -> bool:
    """Say whether `value` is what was wanted, or lies in that family of devices or line of versions."""
    if axis == "device":
        return wanted == value or names.matches(wanted, value)
    return versions.agrees(axis, wanted, value) if axis in CLAIMED_AXES else wanted == value


def matches(choices: Choices, axes: Axes) -> bool:
    return all(
        axis in axes and any(covers(axis, wanted, axes[axis]) for wanted in values)
        for axis, values in choices.items()
    )


def placeholders(text: str) -> list[str]:
    return _PLACEHOLDER.findall(text)


def fill(text: str, axes: Axes) -> str:
    return _PLACEHOLDER.sub(lambda found: axes.get(found[1], found[0]), text)


# The cells of a matrix ask the same few questions over and over.
_wheel = cache(pairings.torch_npu_for)
_is_listed = cache(pairings.is_listed)
