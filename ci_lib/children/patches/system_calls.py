"""Watches `os.system`. Every watched process imports this, so the rest is imported only when it is called."""

from __future__ import annotations

import contextlib
import os
import posix
import sys
from types import ModuleType

from ci_lib.model.unbound import Unbound


def watch_system(module: ModuleType) -> None:
    system = posix.system

    def watched_system(command: str) -> int:
        status = system(command)
        with contextlib.suppress(Exception):
            from ci_lib.children.patches import programs

            programs.report_shell(os.waitstatus_to_exitcode(status), sys._getframe(2))
        return status

    vars(posix)["system"] = Unbound(watched_system, system)  # the patch for device masks calls this one
    if module.system is system:
        vars(module)["system"] = posix.system
