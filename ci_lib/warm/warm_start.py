"""All that a worker needs of warm starts."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from ci_lib.model.import_log import Import
from ci_lib.model.ipc.protocol import Task
from ci_lib.warm import (
    entry,
    fast_exit,
    generators,
    hash_seeds,
    hidden,
    imports,
    pool,
    preloading,
    program,
    standbys,
    variables,
)
from ci_lib.warm.fast_exit import forget_inherited_handlers, is_forked
from ci_lib.warm.fork_safety import fixed_mask, visible_devices
from ci_lib.warm.hidden import loaded, register_exit_handlers_again, when_loaded
from ci_lib.warm.hints import begin_program, begin_test
from ci_lib.warm.keepers_standby import KeepersStandby
from ci_lib.warm.kept_modules import KeptModules
from ci_lib.warm.parent import fork_parent
from ci_lib.warm.preloading import has_patched_torch, lacking, preload
from ci_lib.warm.python_command import PythonCommand
from ci_lib.warm.recording import in_each_program

__all__ = [
    "KeepersStandby",
    "KeptModules",
    "begin_program",
    "begin_test",
    "fixed_mask",
    "forget_inherited_handlers",
    "fork_parent",
    "has_patched_torch",
    "in_each_program",
    "is_forked",
    "lacking",
    "loaded",
    "preload",
    "register_exit_handlers_again",
    "visible_devices",
    "when_loaded",
]


def run_then_exit(body: Callable[[], object], is_program: bool = False) -> NoReturn:
    fast_exit.run_then_exit(body, is_program, at_last=standbys.hand_over)


def preload_modules(names: Iterable[str]) -> None:
    if wanted := lacking(map(Import, names)):
        preload(wanted)


def begin_task(task: Task) -> None:
    if not task.is_root:
        hidden.accepted_variables.update(task.env)
    if task.keeper and task.why_cold and not task.session and not is_forked():
        imports.log_helper(os.getpid(), f"a warm parent, since {task.why_cold}")
    generators.reseed_own()


def why_not_a_fork(task: Task, inherited: Mapping[str, str]) -> str:
    """Return why the task needs a new interpreter, or nothing if a fork with this environment will do."""
    if task.why_cold:
        return task.why_cold
    name = variables.changed_since_start(inherited, {**inherited, **task.suite_env})
    if not name and "PYTHONPATH" in task.suite_env:
        name = "PYTHONPATH"
    return name and f"{name} differs from process to process, and an interpreter reads it when it starts"


def on_conflict(handler: Callable[[str], None]) -> None:
    """From now on, tell `handler` whenever it turns out that a preloaded module was imported too early."""
    hidden.on_conflict = handler


def note_plugin_threads() -> None:
    """Take the threads that run now for those of pytest's plugins, which do not hinder a fork."""
    preloading.plugin_threads.update(set(threading.enumerate()) - {threading.main_thread()})


def changed_variables(before: Mapping[str, str]) -> set[str]:
    return set(variables.changed(before, dict(os.environ)))


def prepare_to_fork_tests() -> None:
    fast_exit.note_open_files()
    pool.dismiss_parents()


def prepare_to_restart(env: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for the new interpreter that replaces this process and keeps its hash seed."""
    pool.dismiss_parents()
    return {**env, hash_seeds.CHOSEN: "1"}


def prepare_script(name: str, args: Sequence[str], folder: str) -> Callable[[], object]:
    """Set this process up as `python NAME ARGS` would be, and return the function that runs the script."""
    command = PythonCommand(sys.executable, (), "script", name, tuple(args), (sys.executable, name, *args))
    sys.path[:], sys.argv = program.start_path(command, dict(os.environ), folder), command.argv
    return lambda: entry.begin(command)(command)
