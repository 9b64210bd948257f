"""This turns a fork of a warm parent into the Python program that was asked for."""

from __future__ import annotations

import fcntl
import io
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ci_lib.linux import boot, gang_env, processes
from ci_lib.model.ipc.gang_files import GANG_VARIABLE
from ci_lib.warm import fork_safety, generators, hash_seeds, imports, variables
from ci_lib.warm.entry import Spawn
from ci_lib.warm.python_command import PythonCommand


@dataclass(frozen=True)
class ProgramRequest:
    command: PythonCommand
    env: dict[str, str]
    folder: str
    fds: tuple[int, ...]  # the numbers that the descriptors sent with it must have
    group: int | None  # the process group to join: 0 for its own, None for its own session
    parent: int
    program: str
    starter: str = ""  # the program that asks
    path: tuple[str, ...] = ()  # where it will look for modules
    ignored_signals: frozenset[int] = frozenset()
    spawn: Spawn | None = None
    base: tuple[str, ...] = ()  # the modules of the base that it is expected to import
    slow_base: tuple[str, ...] = ()  # those of them that are worth a new snapshot, if the old one lacks them
    has_children: bool = False  # it is expected to start Python programs
    is_launcher: bool = False  # it is known to start them, and so gets standbys
    # Programs with one digest begin alike, in the same place. Empty: their first imports are not worth sharing.
    beginning: str = ""
    has_one_output: bool = False  # its standard output and error are one file
    # The variables that the supervisor has set for the gang, and no import of the base depends on.
    gang_variables: dict[str, str] = field(default_factory=dict)
    records: bool = False  # it is to become a snapshot, and not to run
    until: str = ""  # the module after which it must do so
    why_repeats: str = ""  # why it has to do some of its first imports itself

    @property
    def modules(self) -> tuple[str, ...]:
        """Return the steps that follow its beginning."""
        return self.spawn.modules if self.spawn else ()

    @property
    def key(self) -> str:
        return self.key_of_steps(len(self.modules))

    def key_of_steps(self, count: int) -> str:
        return self.beginning and "".join(f"{line}\n" for line in (self.beginning, *self.modules[:count]))


def start_path(command: PythonCommand, env: dict[str, str], folder: str) -> list[str]:
    """Return the `sys.path` that a new interpreter would have."""
    given = env.get("PYTHONPATH", "").split(os.pathsep)
    entries = [
        os.path.normpath(os.path.join(folder, entry)) for entry in given if entry != boot.site_folder()
    ]
    first = [] if getattr(sys.flags, "safe_path", False) else [command.first_path_entry(folder)]
    return [*first, *dict.fromkeys([*entries, *imports.INSTALLED])]


def is_another_gang(env: dict[str, str]) -> bool:
    """Standbys and their warm parents serve one gang after another."""
    return env.get(GANG_VARIABLE, gang_env.gang()) != gang_env.gang()


def join_gang(env: dict[str, str]) -> None:
    """Follow the environment into its gang. It is for a process whose own variables do not matter."""
    if is_another_gang(env):
        variables.replace_all(env)
        tempfile.tempdir = None
        note_gang()


def note_gang() -> None:
    gang_env.note()
    if gang_env.recorder:
        gang_env.recorder.join_gang()
    imports.on_parent()


def take_descriptors(numbers: Sequence[int], fds: Sequence[int]) -> None:
    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(*numbers, *fds) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for fd, number in zip(out_of_the_way, numbers):
        os.dup2(fd, number)
        os.close(fd)


def take_signals(ignored: frozenset[int], inherited: frozenset[int]) -> None:
    """`inherited` are those that the warm parent began by ignoring. A library's own handler stays."""
    for number in ignored ^ inherited:
        usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        if signal.getsignal(number) in (usual, signal.SIG_DFL, signal.SIG_IGN):
            signal.signal(number, signal.SIG_IGN if number in ignored else usual)


def prepare(request: ProgramRequest) -> None:
    """Set again what the interpreter took from its surroundings, before any import of the program's."""
    command = request.command
    os.chdir(request.folder)
    variables.replace_all(request.env)
    imports.on_environment(request.env)
    sys.executable, sys.argv = command.executable, command.argv
    sys.path[:] = start_path(command, request.env, request.folder)
    for entry in ("", *sys.path):
        if entry not in imports.INSTALLED:
            sys.path_importer_cache.pop(entry, None)
    tempfile.tempdir = None
    if process := sys.modules.get("multiprocessing.process"):
        vars(process).update(ORIGINAL_DIR=request.folder)
    if hasattr(sys, "orig_argv"):
        sys.orig_argv = list(command.words)
    reopen_streams()


def take_name(request: ProgramRequest) -> None:
    """Call this before the starter hears of its child, or it would take that for a warm parent."""
    processes.set_name(os.path.basename(request.command.executable))


def take_identity(request: ProgramRequest) -> None:
    """Set what no two processes share."""
    command = request.command
    if not command.is_multiprocessing or command.is_fork_server:  # a `spawn` child's says nothing
        processes.set_command_line(command.words, request.env)
    threading.main_thread()._set_native_id()  # type: ignore[attr-defined]
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = request.spawn.authkey if request.spawn else os.urandom(32)
        if request.spawn:
            process.current_process().name = request.spawn.name
            fork_safety.resource_tracker()["_fd"] = command.tracker_fd
    generators.reseed_all()
    hash_seeds.begin_test()
    imports.on_program(command.words)


def reopen_streams() -> None:
    """Each stream remembers things about its old file. Renew them in place, since modules hold them."""
    streams: tuple[Any, ...] = (sys.__stdin__, sys.__stdout__, sys.__stderr__)
    for fd, stream in enumerate(streams):
        is_buffered = not isinstance(stream.buffer, io.FileIO)
        buffer: Any = open(fd, "wb" if fd else "rb", buffering=-1 if is_buffered else 0, closefd=False)  # noqa: SIM115
        getattr(buffer, "raw", buffer).name = ("<stdin>", "<stdout>", "<stderr>")[fd]
        is_by_line = is_buffered and (fd == 2 or stream.line_buffering)
        stream.__init__(buffer, stream.encoding, stream.errors, "\n", is_by_line, stream.write_through)
