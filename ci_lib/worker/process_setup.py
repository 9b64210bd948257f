"""What a new process does to take up its task: streams, environment and folder."""

from __future__ import annotations

import os
import signal
import sys
import tempfile
from collections.abc import Collection
from dataclasses import replace
from typing import NoReturn

from ci_lib.linux import boot, gang_env, namespaces
from ci_lib.linux.channel import Channel
from ci_lib.linux.shell import strict_shell
from ci_lib.model.errors import UsageError
from ci_lib.model.ipc.gang_files import GANG_VARIABLE, KEEPER_VARIABLE, LEASE_VARIABLE
from ci_lib.model.ipc.protocol import MESSAGES, Ready, Task
from ci_lib.warm import warm_start
from ci_lib.worker.patches import device_masks


def apply_task(task: Task, kept: Collection[str] = ()) -> None:
    """Give this process the task's surroundings. `kept` are the variables that the tests' own imports have set.

    Each process on the way from the root to a rank calls this, so it must set things, and never add to them.
    """
    log = os.open(task.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    if LEASE_VARIABLE in task.env:
        gang_env.variables[GANG_VARIABLE] = task.env[GANG_VARIABLE]
        device_masks.take_lease(task.env)
    os.environ.update({k: v for k, v in {**task.env, **task.suite_env}.items() if k not in kept})
    os.chdir(task.cwd)
    tempfile.tempdir = None
    warm_start.begin_task(task)
    gang_env.note()
    if gang_env.recorder:
        gang_env.recorder.join_gang()
    device_masks.apply_again()
    gang_env.worker_pid, gang_env.task = os.getpid(), task
    gang_env.stop_recording_stacks()
    gang_env.record_stacks()
    if task.debug and task.has_terminal:
        os.dup2(os.open(task.debug.stdin, os.O_RDONLY | os.O_NOCTTY), 0)
        os.dup2(os.open(task.debug.stdout, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY), 1)
    elif task.debug and not task.debug.is_for_any_rank and "PYTHONBREAKPOINT" in os.environ:
        os.environ["PYTHONBREAKPOINT"] = "0"  # only pdb asks whose turn it is


def prepare_keeper(task: Task) -> Ready:
    try:
        if task.private_network:
            namespaces.enter_private_network()
    except UsageError as error:
        return Ready(misuse=str(error))
    os.environ[KEEPER_VARIABLE] = str(os.getpid())
    wanted = [] if warm_start.has_patched_torch() else warm_start.lacking(task.preload)
    if not wanted:
        return Ready()
    if hazard := warm_start.preload(wanted):
        return Ready(hazard)
    preload_for_ranks()
    has_backend = gang_env.has_devices() and warm_start.loaded("torch")
    return Ready(variables=tuple(warm_start.fixed_mask(task)) if has_backend else ())


def preload_for_ranks() -> None:
    """Preload what would otherwise be imported in every rank."""
    if warm_start.loaded("torch"):
        warm_start.preload_modules(["ci_lib.worker.process_group", "numpy.random"])


def restart_cold(task: Task, channel: Channel, env: dict[str, str], why: str) -> NoReturn:
    """Replace this process with a new interpreter that has the same task."""
    env = warm_start.prepare_to_restart(env)
    os.chdir(task.cwd)
    with tempfile.TemporaryFile() as file:
        file.write(MESSAGES.encode(replace(task, why_cold=why)))
        file.seek(0)
        for fd in (channel.fileno(), file.fileno(), task.store_fd):
            if fd >= 0:
                os.set_inheritable(fd, True)
        command = boot.command(sys.executable, "ci_lib.worker.main")
        os.execve(command[0], [*command, str(channel.fileno()), str(file.fileno())], env)


def run_command(command: str) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    words = strict_shell(device_masks.in_command(command, is_shell_line=True))
    os.execv(words[0], words)
