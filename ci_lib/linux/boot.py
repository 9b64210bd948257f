"""Starting our code in an interpreter that does not have it installed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
_START = "import sys; del sys.path[:sys.path[0] == '']; "


def command(python: str, module: str) -> list[str]:
    """Return a command that calls the module's `main`. The current folder could hide modules, so it is off the path."""
    return [python, "-c", f"{_START}import gc; gc.disable(); from {module} import main; gc.enable(); main()"]


def is_ours(code: str) -> bool:
    return code.startswith(_START)


def site_folder(package: Path = PACKAGE) -> str:
    return str(package / "worker" / "site")


def environment(env: Mapping[str, str], package: Path = PACKAGE) -> dict[str, str]:
    """Return `env` with the `sitecustomize` that makes this package, and nothing beside it, importable."""
    site = site_folder(package)
    others = [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry and entry != site]
    return {**env, "PYTHONPATH": os.pathsep.join([site, *others])}
