"""Records the stops of pydevd, which is the debugger in debugpy, and so in VS Code, and in PyCharm."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from ci_lib.debugging import stops


def watch_pydevd(module: ModuleType) -> None:
    """A thread waits in the first at a breakpoint, and in the others for the editor to connect."""
    waits = (
        (module.PyDB, "do_wait_suspend"),
        (module.PyDB, "wait_for_ready_to_run"),
        (module, "_wait_for_attach"),
    )
    for owner, name in waits:
        if hasattr(owner, name):
            setattr(owner, name, _as_stop(getattr(owner, name)))


def _as_stop(wait: Any) -> Any:
    @functools.wraps(wait)
    def recorded_wait(*args: Any, **kwargs: Any) -> Any:
        with stops.stopped():
            return wait(*args, **kwargs)

    return recorded_wait
