"""Starting our code in an interpreter that does not have it installed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent


def command(python: str, module: str) -> list[str]:
    """Calls the module's `main`, with the current folder off the path, where it could hide any module."""
    return [python, "-c", f"import sys; del sys.path[:sys.path[0] == '']; from {module} import main; main()"]


def environment(env: Mapping[str, str], package: Path = PACKAGE) -> dict[str, str]:
    """`env`, with the `sitecustomize` that makes this package, and nothing beside it, importable."""
    site = str(package / "worker" / "site")
    others = [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry and entry != site]
    return {**env, "PYTHONPATH": os.pathsep.join([site, *others])}
