"""Turns a fork of a warm parent into the Python program that was asked for."""

from __future__ import annotations

import builtins
import fcntl
import io
import os
import runpy
import signal
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType
from typing import Any

from ci_lib.linux import boot, processes
from ci_lib.model.ipc.import_log import Import
from ci_lib.worker import gang_env
from ci_lib.worker.forking import preloaded, variables
from ci_lib.worker.forking.python_command import PythonCommand
from ci_lib.worker.patches import import_hook


@dataclass(frozen=True)
class ProgramRequest:
    command: PythonCommand
    env: dict[str, str]
    folder: str
    fds: tuple[int, ...]  # the numbers that the descriptors sent with it must have
    group: int | None  # the process group to join: 0 for its own, None for its own session
    parent: int
    program: str
    path: tuple[str, ...]  # where it will look for modules
    certain: tuple[Import, ...] = ()  # what it imports, by its source
    learned: tuple[Import, ...] = ()  # what it imported before, or its children will import
    per_process: frozenset[str] = (
        frozenset()
    )  # variables in which it, or its children, differ from their peers
    may_grow: bool = False
    has_children: bool = False
    ignored_signals: frozenset[int] = frozenset()


def start_path(command: PythonCommand, env: dict[str, str], folder: str) -> list[str]:
    """The `sys.path` that a new interpreter would have."""
    given = env.get("PYTHONPATH", "").split(os.pathsep)
    entries = [
        os.path.normpath(os.path.join(folder, entry)) for entry in given if entry != boot.site_folder()
    ]
    first = [] if getattr(sys.flags, "safe_path", False) else [command.first_path_entry(folder)]
    return [*first, *dict.fromkeys([*entries, *import_hook.INSTALLED])]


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
    """Sets again all that the interpreter and its modules took from their surroundings."""
    command = request.command
    processes.set_name(os.path.basename(command.executable))
    if not command.is_multiprocessing or command.is_fork_server:  # a `spawn` child's says nothing
        processes.set_command_line(command.words, request.env)
    os.chdir(request.folder)
    variables.replace_all(request.env)
    import_hook.keep_to_lease(request.env)
    sys.executable, sys.argv = command.executable, [command.kind, *command.arguments]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv = list(command.words)
    sys.path[:] = start_path(command, request.env, request.folder)
    for entry in ("", *sys.path):
        if entry not in import_hook.INSTALLED:
            sys.path_importer_cache.pop(entry, None)
    for fd, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        _reopen(stream, fd)
    threading.main_thread()._set_native_id()  # type: ignore[attr-defined]
    import_hook.record_stacks(on_crash=False)
    import_hook.watch_if_ranked()
    gang_env.note_outputs()
    if gang_env.recorder:
        gang_env.recorder.begin_program(command.words)
    tempfile.tempdir = None
    if process := sys.modules.get("multiprocessing.process"):
        vars(process).update(ORIGINAL_DIR=request.folder)
        process.current_process().authkey = os.urandom(32)
    reseed()


def _reopen(stream: Any, fd: int) -> None:
    """In place, since preloaded modules hold the stream. It remembers things about its old file, such as a position."""
    is_buffered = not isinstance(stream.buffer, io.FileIO)
    buffer: Any = open(fd, "wb" if fd else "rb", buffering=-1 if is_buffered else 0, closefd=False)  # noqa: SIM115
    getattr(buffer, "raw", buffer).name = ("<stdin>", "<stdout>", "<stderr>")[fd]
    is_by_line = is_buffered and (fd == 2 or buffer.isatty())
    stream.__init__(buffer, stream.encoding, stream.errors, "\n", is_by_line, stream.write_through)


def reseed() -> None:
    """Python's own generator is reseeded by any fork."""
    if numpy := preloaded.loaded("numpy.random"):
        numpy.seed()
    if torch := preloaded.loaded("torch"):
        torch.default_generator.seed()


def run(command: PythonCommand) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    if command.kind == "-m":
        runpy._run_module_as_main(command.target)  # type: ignore[attr-defined]
    elif command.kind == "-c":
        exec(compile(command.target, "<string>", "exec", dont_inherit=True), vars(main))
    else:
        file = os.path.join(os.getcwd(), command.target)
        sys.argv[0] = command.target
        vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
        with io.open_code(file) as source:
            code = compile(source.read(), file, "exec", dont_inherit=True)
        exec(code, vars(main))
