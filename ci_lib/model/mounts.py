"""A path of the host that a container gets, because a suite names it or a device needs it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Mount:
    source: str  # absolute, from the home folder (~), or relative to the root
    target: str
    read_only: bool = False
