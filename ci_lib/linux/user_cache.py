"""The folder for what ci-lib builds once and keeps for the user's later runs."""

from __future__ import annotations

import os
from pathlib import Path


def folder(name: str) -> Path | None:
    """Return nothing if the user has no home, as in some containers."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "ci-lib", name) if os.path.isabs(caches) else None
