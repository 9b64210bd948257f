"""Records the stops of pydevd, which is the debugger in debugpy, and so in VS Code, and in PyCharm."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from ci_lib.debugging import stops


def watch_pydevd(module: ModuleType) -> None:
    """A thread waits in the first at a breakpoint, and in the second while an editor attaches to a new subprocess.

    A wait for an editor that may never come is no stop, or a forgotten `wait_for_client` would hang a CI job.
    """
    for name in ("do_wait_suspend", "wait_for_ready_to_run"):
        if hasattr(module.PyDB, name):
            setattr(module.PyDB, name, _as_stop(getattr(module.PyDB, name)))


def _as_stop(wait: Any) -> Any:
    @functools.wraps(wait)
    def recorded_wait(*args: Any, **kwargs: Any) -> Any:
        with stops.stopped():
            return wait(*args, **kwargs)

    return recorded_wait
