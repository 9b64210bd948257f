"""A worker's life, from its task to its exit."""

from __future__ import annotations

import functools
import gc
import importlib
import os
import sys

from ci_lib.children import entries
from ci_lib.linux import processes, scratch
from ci_lib.linux.channel import Channel
from ci_lib.model import import_log
from ci_lib.model.import_log import Import
from ci_lib.model.ipc.gang_files import GANG_VARIABLE
from ci_lib.model.ipc.protocol import MESSAGES, Message, Ready, Task
from ci_lib.warm import warm_start
from ci_lib.worker import keeper, process_setup

# What pytest and `multiprocessing` would otherwise import in every process.
_STANDARD = (
    "unittest.mock",
    "pdb",
    "multiprocessing.popen_spawn_posix",
    "multiprocessing.queues",
    "encodings.idna",
    "ci_lib.warm.starting",
    "ci_lib.ports.table",
)


def main() -> None:
    """Run as a new interpreter. The arguments are the descriptors of its channel and, but for the root, its task."""
    channel, task_file = Channel(int(sys.argv[1])), sys.argv[2:]
    del sys.argv[1:]
    if task_file:
        with open(int(task_file[0]), "rb") as file:
            task: Message | None = MESSAGES.decode(file.read())
    else:
        preload_pytest()
        task = channel.receive()
    if not isinstance(task, Task):  # the supervisor has gone
        scratch.remove(os.environ[GANG_VARIABLE])
        return
    begin(task, channel)


def begin(task: Task, channel: Channel) -> None:
    """Take up the task in a new interpreter, or in a root that `--watch` has forked."""
    processes.die_with_parent()
    process_setup.apply_task(task)
    extend_path(task)
    if task.keeper and not task.session:
        _serve_as_keeper(task, channel, "" if task.is_root and task.why_cold else _preload_required(task))
    _run_task(task, channel)


def extend_path(task: Task) -> None:
    """These come last, so that a source folder cannot hide the built package of the same name."""
    sys.path += (folder for folder in dict.fromkeys((task.cwd, task.root)) if folder not in sys.path)


def preload_pytest() -> None:
    gc.disable()
    for module in _STANDARD:
        importlib.import_module(module)
    warm_start.preload_modules(["ci_lib.worker.plugins.session"])
    plugins = getattr(warm_start.loaded("_pytest.config"), "default_plugins", ())
    warm_start.preload_modules(f"_pytest.{name}" for name in plugins)
    for codec in (MESSAGES, entries.ENTRIES, import_log.ENTRIES, import_log.LEARNED):
        codec.prepare()
    gc.enable()


def _preload_required(task: Task) -> str:
    """Return what makes a fork unsafe, or nothing."""
    if not task.is_root:
        preload_pytest()
    if not task.required:
        return ""
    hazard = warm_start.preload([Import(module) for module in task.required], is_required=True)
    process_setup.preload_for_ranks()
    return hazard


def _run_forked_task(task: Task, channel: Channel) -> None:
    inherited = dict(os.environ)
    process_setup.apply_task(task)
    if task.command:
        process_setup.run_command(task.command)
    if why := warm_start.why_not_a_fork(task, inherited):
        process_setup.restart_cold(task, channel, dict(os.environ), why)
    if task.keeper and not task.session:
        _serve_as_keeper(task, channel)
    _run_task(task, channel)


def _run_task(task: Task, channel: Channel) -> None:
    if task.warm_parent:
        warm_start.fork_parent([channel.fileno()])
    if task.keeper and (ready := process_setup.prepare_keeper(task)).misuse:
        channel.send(ready)
    elif task.trial:
        for module in task.required:
            importlib.import_module(module)
        importlib.import_module("ci_lib.worker.process_group").try_device(task)
    elif task.script:
        importlib.import_module("ci_lib.worker.script").run(task, channel)
    else:
        warm_start.begin_program(import_log.PLUGINS, why_cold=task.why_cold)
        sys.exit(importlib.import_module("ci_lib.worker.plugins.session").run(task, channel))


def _serve_as_keeper(task: Task, channel: Channel, hazard: str = "") -> None:
    ready = Ready(hazard) if hazard else process_setup.prepare_keeper(task)
    channel.send(ready)
    served = keeper.serve(channel)
    if isinstance(served, tuple):
        warm_start.run_then_exit(
            functools.partial(_run_forked_task, *served), is_program=bool(served[0].script)
        )
    # Also when the supervisor was killed, and cannot do it. A forked root's folder is its parent's.
    if task.is_root and not warm_start.is_forked():
        scratch.remove(os.environ[GANG_VARIABLE])
    os._exit(0)
