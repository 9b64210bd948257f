"""What this process's children are expected to import: by their source, and by what earlier ones imported."""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType

from ci_lib.imports import kinds, prediction
from ci_lib.imports.prediction import Prediction
from ci_lib.model.ipc.gang_files import import_log_file, learned_file
from ci_lib.model.ipc.import_log import ENTRIES, LEARNED, Import, ImportLog, Learned, children_of
from ci_lib.model.ipc.protocol import Task
from ci_lib.model.slugs import digest
from ci_lib.worker import gang_env
from ci_lib.worker.forking import program, variables
from ci_lib.worker.forking.program import ProgramRequest
from ci_lib.worker.forking.python_command import PythonCommand
from ci_lib.worker.patches import imports, subprocess_env

_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch")
_MOST_ARGUMENTS = 20
_POOLS = frozenset(("multiprocessing.pool", "concurrent.futures.process"))
_PICKLED_NAME = re.compile(rb"(?:\x8c.|X.\0\0\0|c)([A-Za-z_][\w.]*)", re.DOTALL)


class _Knowledge:
    """What the job knew when this gang started, and what the gang has logged since."""

    def __init__(self) -> None:
        self.gang = gang_env.gang()
        self._log, self._read_to = ImportLog(), 0
        self.learned = Learned()
        with contextlib.suppress(OSError, ValueError), open(learned_file(self.gang), "rb") as file:
            self.learned = LEARNED.decode(file.read())

    def update(self) -> None:
        with contextlib.suppress(OSError), open(import_log_file(self.gang), "rb") as file:
            file.seek(self._read_to)
            for line in (line for line in file if line.endswith(b"\n")):
                self._read_to += len(line)
                with contextlib.suppress(ValueError):
                    self._log.record(ENTRIES.decode(line))
        self.learned.add(self._log.programs)


_program = ""
test_file = ""  # of the test that this process is running
_knowledge: _Knowledge | None = None
_predictions: dict[object, tuple[Prediction, list[Import]]] = {}


def begin(name: str, parent: int = 0, why_cold: str = "") -> None:
    global _program
    if name != _program or parent:
        _program = name
        imports.log_program(name, os.getpid(), parent, why_cold)


def begin_test(file: object, task: Task) -> None:
    global test_file
    if test_file != str(file):
        test_file = str(file)
        begin(os.path.relpath(test_file, task.root), why_cold=task.why_cold)


def learned() -> Learned:
    global _knowledge
    if _knowledge is None or _knowledge.gang != gang_env.gang():
        _knowledge = _Knowledge()
    _knowledge.update()
    return _knowledge.learned


def of_forks(process: object) -> list[Import]:
    files = {test_file, *filter(kinds.is_users, _files_of_functions(process))}
    return [
        *learned().imports_of(children_of(_program)),
        *(one for file in sorted(files) for one in _on_use(file)),
    ]


def _files_of_functions(process: object) -> Iterator[str]:
    """Of its target, and of those that its arguments hold, as a launcher's do."""
    found = [getattr(process, "_target", None), getattr(process, "_args", ())]
    for thing in itertools.islice(found, _MOST_ARGUMENTS):
        if type(thing) is FunctionType:
            yield thing.__code__.co_filename
        elif type(thing) is tuple:
            found += thing[:_MOST_ARGUMENTS]
        elif callable(thing) and not issubclass(
            type(thing), type
        ):  # by the collector, so that no code of the test's runs
            held = gc.get_referents(thing)
            found += (*held, *(value for one in held if type(one) is dict for value in one.values()))


@functools.cache
def _on_use(file: str) -> list[Import]:
    return prediction.on_use(prediction.read(file))


def why_cold(name: str) -> str:
    return learned().cold.get(name, "")


def name_of(command: PythonCommand) -> str:
    """Scripts are often in a new temporary folder each time, so the folder is no part of it."""
    if command.is_multiprocessing:
        return children_of(_program)
    if command.kind == "-c":
        return f"python -c {digest(re.sub(r'/[^ ]*|[0-9]+', '', command.target))}"
    files = [os.path.basename(word) for word in command.arguments if word.endswith(".py")]
    return " ".join(["python", *filter(None, [os.path.basename(command.target)]), *files[:1]])


def completed(request: ProgramRequest) -> ProgramRequest:
    command, env, knowledge = request.command, request.env, learned()
    if command.is_multiprocessing:
        path = [entry or request.folder for entry in sys.path]
        certain, likely = _of_multiprocessing(command, path, env)
        has_children = False
    else:
        path = [entry or request.folder for entry in program.start_path(command, env, request.folder)]
        certain, likely, has_children = _of_program(request, path)
    known = [one for one in (*likely, *knowledge.imports_of(request.program)) if one.folder in ("", *path)]
    is_launcher = any(one.module.startswith(_LAUNCHERS) for one in (*certain, *known))
    is_rank = "RANK" in env or "LOCAL_RANK" in env
    return replace(
        request,
        path=tuple(path),
        certain=tuple(one for one in certain if not knowledge.is_unsafe(one.module)),
        learned=tuple(one for one in known if not knowledge.is_unsafe(one.module)),
        per_process=variables.PER_RANK if is_rank or (is_launcher and has_children) else frozenset(),
        has_children=has_children,
    )


def _of_multiprocessing(
    command: PythonCommand, path: list[str], env: dict[str, str]
) -> tuple[list[Import], list[Import]]:
    """A child imports the main module, and the modules that its pickled target names."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    pickled = b"" if command.is_fork_server else subprocess_env.take_last_pickle()
    names = (name.decode() for name in _PICKLED_NAME.findall(pickled))
    modules = tuple(dict.fromkeys(name for name in names if name in sys.modules))
    # A pool's workers get their functions later. `check_patches` shows it if those are not the tests'.
    is_pool = command.is_fork_server or not _POOLS.isdisjoint(modules)
    key = (main, modules, is_pool, test_file, len(path), len(sys.modules) if not test_file else 0)
    if key not in _predictions:
        predicted = Prediction(path, env)
        if main:
            predicted.add_file(main)
        for name in modules:
            if kinds.is_test(name):
                predicted.add_test_file(kinds.path_of(sys.modules[name]))
            else:
                predicted.add_module(name)
        for file in filter(None, [test_file] if test_file else _conftests()) if is_pool else ():
            predicted.add_test_file(file)
        _predictions[key] = predicted, _on_use(main or test_file) if predicted.packages else []
    predicted, on_use = _predictions[key]
    return predicted.imports, [*_seen_here(predicted), *on_use]


def _conftests() -> list[str]:
    """Before any test has run, it is one of these that starts the pool."""
    return [kinds.path_of(module) for name, module in list(sys.modules.items()) if name.endswith("conftest")]


def _of_program(request: ProgramRequest, path: list[str]) -> tuple[list[Import], list[Import], bool]:
    """A launcher's children run the script or the module that its arguments name."""
    command = request.command
    own, theirs = Prediction(path, request.env), Prediction(path, request.env)
    if command.kind == "-m":
        source = command.target
        own.add_module(f"{command.target}.__main__")
    else:
        file = os.path.join(request.folder, command.target)
        source = command.source() if command.kind == "-c" else prediction.read(file)
        own.add_source(source)
    is_launcher = any(one.module.startswith(_LAUNCHERS) for one in own.imports)
    for before, word in zip(("", *command.arguments), command.arguments) if is_launcher else ():
        if word.endswith(".py"):
            theirs.add_test_file(os.path.join(request.folder, word))
            source += prediction.read(os.path.join(request.folder, word))
        elif before in ("-m", "--module"):
            theirs.add_module(word)
    likely = [*theirs.imports, *_seen_here(own), *_seen_here(theirs)]
    likely += prediction.on_use(source) if own.imports else []
    return own.imports, likely, is_launcher or prediction.may_start_processes(source)


def _seen_here(predicted: Prediction) -> list[Import]:
    """What this process was seen to load when it imported the same packages of the project."""
    seen = (one for one in imports.logged if not one.packages.isdisjoint(predicted.packages))
    return [] if predicted.is_cut_short else [Import(one.module, one.folder) for one in seen]
