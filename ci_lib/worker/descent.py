"""Keeps new interpreters under the gang's watch when a test gives them a PYTHONPATH of its own."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from ci_lib.linux import boot
from ci_lib.model.gang import GANG_VARIABLE

_ENV = 5  # its place among the arguments of `Popen._execute_child`


def follow_subprocesses(module: ModuleType) -> None:
    execute, handle_exit = module.Popen._execute_child, module.Popen._handle_exitstatus

    @functools.wraps(execute)
    def followed_execute(self: Any, *args: Any) -> None:
        if mended := _mended(os.environ if args[_ENV] is None else args[_ENV]):
            args = (*args[:_ENV], mended, *args[_ENV + 1 :])
        execute(self, *args)

    @functools.wraps(handle_exit)
    def followed_exit(self: Any, *args: Any, **kwargs: Any) -> None:
        handle_exit(self, *args, **kwargs)
        if self.returncode:  # its caller knows that it failed, and so need not hear of deaths inside it
            with contextlib.suppress(Exception):  # this also runs while the interpreter shuts down
                from ci_lib.worker import watch

                watch.notice(self.pid)

    module.Popen._execute_child, module.Popen._handle_exitstatus = followed_execute, followed_exit


def follow_spawns(module: ModuleType) -> None:
    spawn = module.spawnv_passfds

    @functools.wraps(spawn)
    def followed_spawn(*args: Any) -> Any:
        with _own_path_mended():
            return spawn(*args)

    module.spawnv_passfds = followed_spawn  # type: ignore[attr-defined]


def _mended(env: Mapping[Any, Any]) -> dict[str, str] | None:
    """None if there is nothing to mend. An environment made from nothing is meant to be just that."""
    if GANG_VARIABLE not in env:
        return None
    mended = boot.environment({**env, "PYTHONPATH": os.fsdecode(env.get("PYTHONPATH", ""))})
    return None if mended["PYTHONPATH"] == env.get("PYTHONPATH") else mended


@contextlib.contextmanager
def _own_path_mended() -> Iterator[None]:
    path, mended = os.environ.get("PYTHONPATH"), _mended(os.environ)
    if mended:
        os.putenv("PYTHONPATH", mended["PYTHONPATH"])  # behind the back of `os.environ`, which the test reads
    try:
        yield
    finally:
        if mended:
            os.unsetenv("PYTHONPATH") if path is None else os.putenv("PYTHONPATH", path)
