"""A worker's life, from its task to its exit."""

from __future__ import annotations

import functools
import os
import shutil
import sys

from ci_lib.linux import network, processes
from ci_lib.linux.channel import Channel
from ci_lib.model.errors import UsageError
from ci_lib.model.gang import GANG_VARIABLE, KEEPER_VARIABLE
from ci_lib.model.protocol import MESSAGES, Collection, Task
from ci_lib.worker import process_setup
from ci_lib.worker.forking import fast_exit, fork_safety, keeper


def main() -> None:
    """A fresh interpreter. Its arguments are the descriptors of its channel and of its task."""
    channel = Channel(int(sys.argv[1]))
    with open(int(sys.argv[2]), "rb") as file:
        task = MESSAGES.decode(file.read())
    assert isinstance(task, Task)
    del sys.argv[1:]
    processes.die_with_parent()
    process_setup.take_up(task)
    _carry_out(task, channel)


def _forked(task: Task, channel: Channel) -> None:
    inherited = dict(os.environ)
    process_setup.take_up(task)
    if task.private_network:
        try:
            network.enter_private_network()
        except UsageError as error:
            channel.send(Collection(misuse=str(error)))
            return
    if task.command:
        process_setup.run_command(task.command)
    if task.cold or fork_safety.is_outdated(inherited, {**inherited, **task.suite_env}):
        process_setup.start_afresh(task, channel, dict(os.environ))
    _carry_out(task, channel)


def _carry_out(task: Task, channel: Channel) -> None:
    if task.keeper:
        os.environ[KEEPER_VARIABLE] = str(os.getpid())
    # Last, so that a source folder cannot hide the built package of the same name.
    if task.root not in sys.path:
        sys.path.append(task.root)
    if any(module not in sys.modules for module in task.preload):
        fork_safety.preload(task.preload)
    if task.trial:
        from ci_lib.worker import process_group

        process_group.try_device(task.device_type)
    elif task.session:
        from ci_lib.worker.plugins import session

        session.run(task, channel)
    else:
        _keep(channel)


def _keep(channel: Channel) -> None:
    scratch = os.environ[GANG_VARIABLE]
    channel.send(Collection(fork_hazard=fork_safety.device_hazard()))
    child = keeper.serve(channel)
    if child:
        fast_exit.run_then_exit(functools.partial(_forked, *child))
    # Also when the runner was killed, and cannot do it.
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)
