"""This keeps new interpreters under the gang's watch, whatever their environment, and lets them start warm."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from ci_lib.linux import boot, gang_env
from ci_lib.model.ipc.gang_files import GANG_VARIABLE
from ci_lib.warm import startup


def follow_subprocesses(module: ModuleType) -> None:
    execute, handle_exit = module.Popen._execute_child, module.Popen._handle_exitstatus
    at, shell = (execute.__code__.co_varnames.index(name) - 1 for name in ("env", "shell"))  # less `self`
    for name in ("returncode", "stdout", "stderr"):
        for owner in (module.Popen, module.CompletedProcess):
            setattr(owner, name, _Watched(name))

    @functools.wraps(execute)
    def followed_execute(self: Any, *args: Any) -> None:
        given = os.environ if args[at] is None else args[at]
        env = {os.fsdecode(name): value for name, value in given.items()}
        # For any other program, an environment that is made from nothing stays just that.
        lacking = _lacking(env) if GANG_VARIABLE in env or _is_python(args[0]) else {}
        if gang_env.has_devices():
            from ci_lib.worker.patches import device_masks

            args = (device_masks.in_command(args[0], args[shell]), *args[1:])
            if lacking or args[at] is not None:
                lacking.update(device_masks.for_program(env))
        if lacking:
            args = (*args[:at], {**env, **lacking}, *args[at + 1 :])
        execute(self, *args)
        if gang_env.recorder:
            _record_start(self.pid, args[0], args[1], args[shell], args[at - 1], given)
        asked = sys._getframe(1).f_locals  # of `Popen.__init__`
        with contextlib.suppress(Exception):
            _programs().report_start(self, asked.get("stdout"), asked.get("stderr"))

    @functools.wraps(handle_exit)
    def followed_exit(self: Any, *args: Any, **kwargs: Any) -> None:
        handle_exit(self, *args, **kwargs)
        with contextlib.suppress(Exception):
            _programs().report_end(self.pid, vars(self)["returncode"])

    module.Popen._execute_child, module.Popen._handle_exitstatus = followed_execute, followed_exit
    module._USE_POSIX_SPAWN = False  # type: ignore[attr-defined]
    startup.start_children_warm(module)


def _record_start(pid: int, command: Any, program: Any, is_shell: bool, folder: Any, env: Any) -> None:
    first = command if isinstance(command, (str, bytes, os.PathLike)) else command[0]
    name = os.fsdecode(program or ("sh" if is_shell else first))
    paths = [name] if "/" in name else [os.path.join(entry, name) for entry in os.get_exec_path(env)]
    gang_env.recorder.start_program(name, pid, startup.may_be_python(list(map(os.fsencode, paths)), folder))


class _Watched:
    """This attribute of `Popen` or of `run`'s result tells the ledger of a look at a bad status or the output."""

    def __init__(self, name: str) -> None:
        self._name, self._mark = name, f"_ci_lib_has_read_{name}"

    def __get__(self, popen: Any, owner: type) -> Any:
        if popen is None or self._name not in popen.__dict__:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        self._report(popen)
        return popen.__dict__[self._name]

    def __set__(self, popen: Any, value: Any) -> None:
        popen.__dict__[self._name] = value
        if self._name != "returncode":
            return
        maker = sys._getframe(1).f_back
        if maker and maker.f_code.co_name == "run" and maker.f_globals.get("__name__") == "subprocess":
            popen.__dict__.setdefault("_ci_lib_pid", getattr(maker.f_locals.get("process"), "pid", 0))
        elif sys._getframe(1).f_globals.get("__name__") != "subprocess":  # asyncio waits by itself
            self._report(popen)

    def __delete__(self, popen: Any) -> None:
        del popen.__dict__[self._name]

    def _report(self, popen: Any) -> None:
        state = popen.__dict__
        pid = state.get("pid") if state.get("_child_created") else state.get("_ci_lib_pid")
        try:
            if type(pid) is int and state[self._name] and self._mark not in state:
                if _programs().report_look(pid, self._name, sys._getframe(2)):
                    state[self._mark] = True
        except Exception:  # this also runs while the interpreter shuts down
            return


def _programs() -> Any:
    """The module is not imported before it is needed, since most processes start no program."""
    from ci_lib.children.patches import programs

    return programs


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
    """Return what must be set in `env` for an interpreter to find the gang."""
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
