"""What a device name in a gate or a cell stands for.

Matching goes by the shape of a name, so that a chip newer than the families' lists still works. The
lists only serve to doubt a name, and to plan without a machine.
"""

from __future__ import annotations

import functools

from ci_lib.devices import families
from ci_lib.devices.families import FAMILIES
from ci_lib.devices.family import matches_glob
from ci_lib.model.errors import closest

CPU = families.CPU.name
KNOWN = tuple(name for family in FAMILIES for name in family.known_names)
_GROUPS = tuple(group for family in FAMILIES for group in family.groups)
_SPELLINGS = {
    name.lower(): name for family in FAMILIES for name in (*family.known_names, *family.product_names)
}


@functools.cache
def matches(pattern: str, name: str) -> bool:
    """Return whether the device `name` is among those that a name, a group or a glob stands for."""
    if owners := families.owners(pattern):
        return any(family.matches(pattern, name) for family in owners)
    return matches_glob(pattern, name)


@functools.cache
def overlap(first: str, second: str) -> bool:
    """Return whether some device could match both patterns."""
    shared = (family for family in families.owners(first) if family.owns(second))
    return (
        matches(first, second)
        or matches(second, first)
        or any(family.overlap(first, second) for family in shared)
    )


def spell(name: str) -> str:
    """Return a known name in its vendor's capitals."""
    return _SPELLINGS.get(name.lower(), name)


def doubt(pattern: str) -> str | None:
    """Return a warning if `pattern` matches no known device."""
    if any(family.known_matches(pattern) or not family.known_names for family in families.owners(pattern)):
        return None
    guesses = (family.guess_name(pattern) for family in FAMILIES)
    meant = next(filter(None, guesses), None) or closest(pattern, (*_GROUPS, *KNOWN))
    advice = "Use a name from `ci-lib doctor`, a short name such as A2 or H100, or a glob."
    return f"No known device matches {pattern!r}. " + (f"Did you mean {meant!r}?" if meant else advice)


def image_chip(name: str) -> str | None:
    return next(filter(None, (family.image_chip(name) for family in families.owners(name))), None)
