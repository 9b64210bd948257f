"""Keeps new interpreters under the gang's watch when a test gives them an environment of its own."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from ci_lib.linux import boot
from ci_lib.model.gang import GANG_VARIABLE
from ci_lib.worker import gang_env


def follow_subprocesses(module: ModuleType) -> None:
    execute, handle_exit = module.Popen._execute_child, module.Popen._handle_exitstatus
    at = execute.__code__.co_varnames.index("env") - 1  # less `self`

    @functools.wraps(execute)
    def followed_execute(self: Any, *args: Any) -> None:
        given = os.environ if args[at] is None else args[at]
        env = {os.fsdecode(name): value for name, value in given.items()}
        # For any other program, an environment that is made from nothing stays just that.
        if (GANG_VARIABLE in env or _is_python(args[0])) and (lacking := _lacking(env)):
            args = (*args[:at], {**env, **lacking}, *args[at + 1 :])
        execute(self, *args)

    @functools.wraps(handle_exit)
    def followed_exit(self: Any, *args: Any, **kwargs: Any) -> None:
        handle_exit(self, *args, **kwargs)
        if self.returncode:  # its caller knows that it failed, and so need not hear of deaths inside it
            with contextlib.suppress(Exception):  # this also runs while the interpreter shuts down
                from ci_lib.worker.patches import child_processes

                child_processes.notice(self.pid)

    module.Popen._execute_child, module.Popen._handle_exitstatus = followed_execute, followed_exit


def follow_spawns(module: ModuleType) -> None:
    spawn = module.spawnv_passfds

    @functools.wraps(spawn)
    def followed_spawn(*args: Any) -> Any:
        with _own_environment_mended():
            return spawn(*args)

    module.spawnv_passfds = followed_spawn  # type: ignore[attr-defined]


def _is_python(command: Any) -> bool:
    words = os.fsdecode(command).split() if isinstance(command, (str, bytes, os.PathLike)) else command
    program = os.fsdecode(words[0]) if isinstance(words, Sequence) and words else ""
    return os.path.basename(program).startswith(("python", "torchrun", "pytest"))


def _lacking(env: Mapping[Any, Any]) -> dict[str, str]:
    """What must be set in `env` for an interpreter to find the gang."""
    path = boot.environment({"PYTHONPATH": os.fsdecode(env.get("PYTHONPATH", ""))})
    lacking = {name: value for name, value in gang_env.variables.items() if name not in env}
    return lacking if path["PYTHONPATH"] == env.get("PYTHONPATH") else {**lacking, **path}


@contextlib.contextmanager
def _own_environment_mended() -> Iterator[None]:
    lacking = _lacking(os.environ)
    for name, value in lacking.items():
        os.putenv(name, value)  # behind the back of `os.environ`, which the test reads
    try:
        yield
    finally:
        for name in lacking:
            os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)
