"""Keeps the lock of an extension's build from outliving its builder."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from types import ModuleType
from typing import Any

from ci_lib.linux import build_locks, gang_env
from ci_lib.model.ipc.gang_files import build_locks_file


def watch_batons(module: ModuleType) -> None:
    acquire, release = module.FileBaton.try_acquire, module.FileBaton.release

    @functools.wraps(acquire)
    def try_acquire(self: Any) -> bool:
        path = os.path.abspath(self.lock_file_path)
        # This caller would wait next, and then load what may never have been built.
        will_wait = str(sys._getframe(1).f_globals.get("__name__")).endswith("cpp_extension")
        while not acquire(self):
            if not build_locks.remove_if_abandoned(path, will_wait):
                return False
        with contextlib.suppress(OSError):
            self._ci_lib_held = build_locks.hold(path)
            gang_env.append(build_locks_file(gang_env.gang()), os.fsencode(path) + b"\0")
        return True

    @functools.wraps(release)
    def watched_release(self: Any) -> None:
        if (held := vars(self).pop("_ci_lib_held", None)) is not None:
            build_locks.release(held)
        release(self)

    module.FileBaton.try_acquire, module.FileBaton.release = try_acquire, watched_release
