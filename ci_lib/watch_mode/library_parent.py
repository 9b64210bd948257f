"""The process that keeps the libraries imported between rounds, and forks each round's root.

It starts as a root does, in the same environment and with the same temporary folder as its forks. So a round's root
is a root that has got as far as its task, and has preloaded more.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import itertools
import os
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ci_lib.imports import kinds
from ci_lib.linux import gang_env, memory, processes, scratch
from ci_lib.linux.channel import Channel
from ci_lib.model.import_log import Import
from ci_lib.model.ipc.protocol import Task
from ci_lib.warm import hidden, warm_start
from ci_lib.watch_mode import messages
from ci_lib.watch_mode.loaded_files import LoadedFiles
from ci_lib.watch_mode.messages import BeginRound, Check, EndRound
from ci_lib.worker import main as worker
from ci_lib.worker import process_setup


def main() -> None:
    """Run as a new interpreter, whose argument is the descriptor of its connection."""
    parent = _LibraryParent(socket.socket(fileno=int(sys.argv.pop())))
    try:
        task, channel = parent.serve()
    except (OSError, EOFError):  # the resident has gone
        processes.end_descendants()
        scratch.remove(gang_env.gang())
        os._exit(0)
    for folder in filter(kinds.is_project, list(sys.path_importer_cache)):
        del sys.path_importer_cache[folder]  # it may not even have existed then
    if gang_env.recorder:
        gang_env.recorder.join_job()
    required = tuple(item.module for item in warm_start.lacking(map(Import, task.required)))
    worker.begin(replace(task, required=required), channel)


class _LibraryParent:
    def __init__(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)
        self._connection, self._folder = connection, gang_env.gang()
        self._loaded = LoadedFiles(since=os.stat(self._folder).st_mtime_ns)
        self._loaded.before_imports()
        worker.preload_pytest()
        self._loaded.after_imports()
        self._may_preload = False
        self._unsuitable: set[str] = set()
        self._own_paths: set[str] = set()  # in its folder, where its forks' logs continue its own
        self._root = 0

    def serve(self) -> tuple[Task, Channel]:
        """Return only in a round's root."""
        processes.adopt_orphans()
        while True:
            request, fds = messages.receive(self._connection)
            if isinstance(request, Check):
                lost = (path for path in self._own_paths if not os.path.lexists(path))
                messages.send(self._connection, self._loaded.changed() or next(lost, ""))
            elif isinstance(request, BeginRound):
                self._own_paths = set(_paths_in(self._folder))
                messages.send(self._connection, "")
                channel = Channel(fds[0])
                if isinstance(task := channel.receive(), Task) and self._fork_root(task, request.imports):
                    return task, channel
                channel.close()
            elif isinstance(request, EndRound):
                self._clean_up()
                messages.send(self._connection, "")
                if self._may_preload:  # while nobody waits for it
                    self._preload(request.imports)

    def _fork_root(self, task: Task, imports: Sequence[Import]) -> bool:
        """Return True in the root."""
        earlier = set(_paths_in(self._folder))
        process_setup.apply_task(task)
        worker.extend_path(task)
        self._loaded.before_imports()
        # `preload` may name modules of the project. The root imports those, and all that follow them.
        libraries = list(itertools.takewhile(_is_library, task.required))
        self._may_preload = not task.why_cold and self._preload(
            list(map(Import, libraries)), is_required=True
        )
        self._may_preload &= len(libraries) == len(task.required)
        if self._may_preload:
            self._preload(imports)
        self._own_paths |= set(_paths_in(self._folder)) - earlier
        self._root = os.fork()
        if not self._root:
            self._connection.close()
        return not self._root

    def _preload(self, imports: Sequence[Import], is_required: bool = False) -> bool:
        """Import in a fork, which takes this process's place if all goes well. Say whether all are there."""
        wanted = [item for item in warm_start.lacking(imports) if item.module not in self._unsuitable]
        if not wanted:
            return not warm_start.lacking(imports)
        outcome, report = os.pipe()
        if pid := os.fork():
            os.close(report)
            with open(outcome, "rb") as file:
                if file.read(1):
                    os._exit(0)
            processes.send(pid, signal.SIGKILL)
            processes.end_descendants()
            self._unsuitable.update(item.module for item in wanted)
            return False
        os.close(outcome)
        processes.adopt_orphans()
        processes.die_with_parent()
        try:
            if warm_start.preload(wanted, is_required):
                os._exit(1)
            process_setup.preload_for_ranks()
        except BaseException:  # the round's own import will show what is wrong
            os._exit(1)
        self._loaded.after_imports()
        _index_modules()
        memory.use_huge_pages()
        processes.die_with_parent(False)
        os.write(report, b".")
        os.close(report)
        return True

    def _clean_up(self) -> None:
        """End the round's processes, and leave the folder as the root found it."""
        if self._root:
            processes.send(self._root, signal.SIGKILL)
        self._root = 0
        processes.end_descendants()
        scratch.remove_gangs(self._folder)
        for path in _paths_in(self._folder):
            if path not in self._own_paths:
                with contextlib.suppress(OSError):
                    os.rmdir(path) if os.path.isdir(path) and not os.path.islink(path) else os.unlink(path)


def _index_modules() -> None:
    """`inspect` resolves every module's path for the first traceback that pytest shows. Spare each rank that."""
    unseen = {name: module for name, module in hidden.modules.items() if name not in sys.modules}
    sys.modules.update(unseen)
    with contextlib.suppress(Exception):
        inspect.getmodule(_index_modules.__code__, os.devnull)
    for name in unseen:
        del sys.modules[name]


def _paths_in(folder: str) -> Iterator[str]:
    """Yield each path before its folder. A gang's folder is left out: if it is still there, it must stay."""
    for parent, folders, files in os.walk(folder, topdown=False):
        for path in (f"{parent}/{name}" for name in (*files, *folders)):
            if not os.path.relpath(path, folder).partition("/")[0].isdecimal():
                yield path


@functools.cache
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if kinds.is_base(package):
        return True
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    return bool(spec and spec.origin and not kinds.is_project(spec.origin))
