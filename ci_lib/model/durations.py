"""Lengths of time as people write them."""

from __future__ import annotations

import re

from ci_lib.model.errors import UsageError

MAX_SECONDS = 30 * 24 * 3600

_NUMBER = r"(\d{1,9}(?:\.\d+)?|\.\d+)"
_DURATION = re.compile(rf"(?:{_NUMBER} ?h ?)?(?:{_NUMBER} ?m(?:in)? ?)?(?:{_NUMBER} ?s)?", re.ASCII)


def parse_duration(text: str) -> float:
    """Return the seconds in `90`, `90s`, `5m` or `1h30m`. Anything else raises UsageError."""
    lower = text.strip().lower()
    # Only a lone number goes without its unit: 1h30 does not mean an hour and 30 seconds.
    found = _DURATION.fullmatch(lower + "s" if re.fullmatch(_NUMBER, lower) else lower)
    if not found or not lower:
        raise UsageError(f"{text!r} is not a duration. Write it like 90, 90s, 5m or 1h30m.")
    hours, minutes, seconds = (float(part or 0) for part in found.groups())
    total = hours * 3600 + minutes * 60 + seconds
    if not 0 < total <= MAX_SECONDS:
        raise UsageError(f"The duration {text!r} is out of range. Give more than 0 and at most 720h.")
    return total
