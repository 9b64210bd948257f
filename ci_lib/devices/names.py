"""What a device name in a gate or a cell stands for.

Matching goes by the shape of a name, so that a chip newer than the families' lists still works. The
lists only serve to doubt a name, and to plan without a machine.
"""

from __future__ import annotations

from ci_lib.devices import families, family
from ci_lib.model.errors import closest

CPU = families.CPU.name
KNOWN = tuple(name for one in families.FAMILIES for name in one.known_names)
_GROUPS = {group: globs for one in families.FAMILIES for group, globs in one.groups.items()}
_SPELLINGS = {
    name.lower(): name for one in families.FAMILIES for name in (*one.known_names, *one.product_names)
}


def matches(pattern: str, name: str) -> bool:
    """Whether the device `name` is among those that a full name, a group or a glob stands for."""
    return family.matches(pattern, name, _GROUPS)


def overlap(one: str, other: str) -> bool:
    """Whether some device could match both patterns."""
    return any(matches(one, name) and matches(other, name) for name in (one, other, *KNOWN))


def spell(name: str) -> str:
    """A known name in its vendor's capitals."""
    return _SPELLINGS.get(name.lower(), name)


def doubt(pattern: str) -> str | None:
    """A warning if `pattern` matches no known device."""
    if any(one.known_matches(pattern) or not one.known_names for one in families.owners(pattern)):
        return None
    guesses = (one.guess_name(pattern) for one in families.FAMILIES)
    meant = next(filter(None, guesses), None) or closest(pattern, (*_GROUPS, *KNOWN))
    advice = "Use a name from `ci-lib doctor`, a group such as A2 or A3, or a glob."
    return f"No known device matches {pattern!r}. " + (f"Did you mean {meant!r}?" if meant else advice)


def image_chip(name: str) -> str | None:
    return next(filter(None, (one.image_chip(name) for one in families.owners(name))), None)
