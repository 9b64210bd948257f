"""What this process's children are expected to import of the base, and which of them begin alike."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import FunctionType

from ci_lib.imports import kinds, sources
from ci_lib.linux import gang_env
from ci_lib.model.import_log import ENTRIES, LEARNED, ImportLog, Learned, children_of
from ci_lib.model.ipc.gang_files import import_log_file, learned_file
from ci_lib.model.ipc.protocol import Task
from ci_lib.model.slugs import digest
from ci_lib.warm import entry, guesses, hash_seeds, imports, program
from ci_lib.warm.program import ProgramRequest
from ci_lib.warm.python_command import TORCH_LAUNCHERS, PythonCommand

_SNAPSHOT_SECONDS = 2.0  # about what new snapshots for both hash seeds cost


class _KnownImports:
    """What the job knew when this gang started, and what the gang has logged since."""

    def __init__(self) -> None:
        self.gang = gang_env.gang()
        self.log, self._read_to = ImportLog(), 0
        self.learned = Learned()
        with contextlib.suppress(OSError, ValueError), open(learned_file(self.gang), "rb") as file:
            self.learned = LEARNED.decode(file.read())

    def update(self) -> None:
        with contextlib.suppress(OSError), open(import_log_file(self.gang), "rb") as file:
            file.seek(self._read_to)
            for line in (line for line in file if line.endswith(b"\n")):
                self._read_to += len(line)
                with contextlib.suppress(ValueError):
                    self.log.record(ENTRIES.decode(line))
        self.learned.add(self.log.programs)


_program = ""
test_file = ""  # of the test that this process is running
_starters: dict[int, str] = {}  # of a `spawn` child, by its pid, since its forks are none
_known_imports: _KnownImports | None = None
_guessed: dict[str, list[str]] = {}  # by test file
_expected: tuple[str, ...] = ()  # what this program was expected to import of the base


def begin_program(name: str, parent: int = 0, why_cold: str = "") -> None:
    global _program
    if name != _program or parent:
        _program = name
        imports.log_program(name, os.getpid(), parent, why_cold)


def begin_child(request: ProgramRequest) -> None:
    global _expected
    _expected = request.base
    if request.spawn:
        _starters[os.getpid()] = request.starter
    begin_program(request.program, request.parent)


def note_child() -> None:
    """This process is about to start a child. If it is a `spawn` child itself, its siblings may do so too."""
    if starter := _starters.pop(os.getpid(), ""):
        imports.log_program(guesses.launchers_of(starter), pid=-1)  # no process runs that one


def begin_test(file: object, task: Task) -> None:
    global test_file
    hash_seeds.begin_test()
    if test_file != str(file):
        test_file = str(file)
        begin_program(os.path.relpath(test_file, task.root), why_cold=task.why_cold)


def _known() -> _KnownImports:
    global _known_imports
    if _known_imports is None or _known_imports.gang != gang_env.gang():
        _known_imports = _KnownImports()
    _known_imports.update()
    return _known_imports


def of_forks() -> list[str]:
    return [*_known().learned.programs.get(children_of(_program), ()), *_on_use(test_file)]


def guess_for(file: str, used: Iterable[str]) -> None:
    """Guess from the source files that a test file uses what its tests will import, and tell the supervisor."""
    if modules := sorted({module for source in used for module in _on_use_in(source)}):
        _guessed[file] = modules
        imports.log_guess(file, modules)


def _on_use(file: str) -> list[str]:
    return _guessed.get(file) or _on_use_in(file)


@functools.cache
def _on_use_in(file: str) -> list[str]:
    return guesses.on_use(sources.read(file))


def why_cold(name: str) -> str:
    return _known().learned.cold.get(name, "")


def name_of(command: PythonCommand) -> str:
    """Scripts are often in a new temporary folder each time, so the folder is no part of the name."""
    if command.is_multiprocessing or command.is_launched_rank:
        return children_of(_program)
    if command.kind == "-c":
        return f"python -c {digest(re.sub(r'/[^ ]*|[0-9]+', '', command.target))}"
    files = [os.path.basename(word) for word in command.arguments if word.endswith(".py")]
    return " ".join(["python", *filter(None, [os.path.basename(command.target)]), *files[:1]])


def add_expectations(request: ProgramRequest, fds: Sequence[int]) -> ProgramRequest:
    """Return the request with what its program is expected to import and to start."""
    known = _known()
    command, programs = request.command, known.learned.programs
    if command.is_multiprocessing:
        path, (base, first), has_children = sys.path, _of_multiprocessing(request), False
    elif command.is_launched_rank:  # it imports modules of this process, and reads from a file which they are
        base = [*_of_multiprocessing(request)[0], "ci_lib.launching.rank", "ci_lib.launching.transfer"]
        path, first, has_children = sys.path, command.target, False
    else:
        path = program.start_path(command, request.env, request.folder)
        base, first, has_children = _of_program(request)
    # `multiprocessing`'s children and launched ranks have the very name that their own children would have.
    had_children = (
        request.program != children_of(request.program) and children_of(request.program) in programs
    )
    has_children |= had_children
    # A `spawn` child keeps its snapshot, of which its standbys are then copies.
    is_driver = bool(request.spawn) and (
        guesses.launchers_of(_program) in programs or _seems_to_launch(request)
    )
    base = list(dict.fromkeys((*base, *programs.get(request.program, ()))))
    costly = (module for module, seconds in known.log.seconds.items() if seconds > _SNAPSHOT_SECONDS)
    request = replace(
        request,
        path=tuple(folder or request.folder for folder in path),
        base=tuple(base),
        slow_base=tuple(guesses.SLOW_MODULES.union(costly).intersection(base)),
        has_children=has_children,
        starter=_program,
        is_launcher=is_driver
        or had_children
        or (has_children and any(module.startswith(TORCH_LAUNCHERS) for module in base)),
        has_one_output=os.path.sameopenfile(fds[1], fds[2]),
    )
    # A launcher must be forked before any import, so that a warm parent for its own children can be.
    if not first or has_children or (len(fds) > 3 and not request.spawn):
        return request
    folder, kinds_of_streams = os.stat(request.folder), [stat.S_IFMT(os.fstat(fd).st_mode) for fd in fds[:3]]
    place = (request.folder, folder.st_ino, request.path, command.executable, command.options)
    streams = (kinds_of_streams, request.has_one_output, sorted(request.ignored_signals))
    return replace(request, beginning=hashlib.sha256(ascii((first, place, streams)).encode()).hexdigest())


def _seems_to_launch(request: ProgramRequest) -> bool:
    assert request.spawn
    named = (vars(sys.modules[module]).get(name) for module, name in request.spawn.own_names)
    return any(
        type(thing) is FunctionType and guesses.code_starts_processes(thing.__code__) for thing in named
    )


def _of_multiprocessing(request: ProgramRequest) -> tuple[list[str], str]:
    """Return the expected base, and a text that stands for the first imports. A child resembles its parent."""
    spawn, main = request.spawn, getattr(sys.modules.get("__main__"), "__file__", None)
    base = [name for name, _ in imports.base_imports if name in sys.modules]
    if "torch" in sys.modules:
        base = ["torch", *base, *_on_use(main or test_file)]
    return base, repr(spawn.preparation) if spawn and (main or spawn.modules) else ""


def _of_program(request: ProgramRequest) -> tuple[list[str], str, bool]:
    """Return the expected base, a text for the first imports, and whether it seems to start Python programs."""
    command = request.command
    if command.kind == "-m":
        source, modules, first = command.target, [command.target], f"-m {command.target}"
    else:
        source = _source_of(command, request.folder)
        statements = entry.first_imports(source)
        modules = _modules_in(statements)
        first = "\n".join([command.kind, *(ast.dump(item, include_attributes=True) for item in statements)])
        first += command.target if command.kind == "script" else ""
    is_launcher = any(module.startswith(TORCH_LAUNCHERS) for module in modules)
    paths = (os.path.join(request.folder, word) for word in command.arguments if word.endswith(".py"))
    scripts = [sources.read(path) for path in paths] if is_launcher else []
    texts = "\n".join([source, *scripts])
    base = [*guesses.on_import(texts), *filter(kinds.is_base, modules)]
    if "torch" in base:
        of_scripts = [name for script in scripts for name in _modules_in(entry.first_imports(script))]
        base += [*guesses.on_use(texts), *_imported_by([*modules, *of_scripts])]
    has_children = is_launcher or guesses.starts_processes(source)
    return base, first if any(map(entry.is_library, modules)) else "", has_children


def _imported_by(modules: Iterable[str]) -> list[str]:
    """Guess which parts of torch these modules import, from what this process has needed itself."""
    libraries = {module.partition(".")[0] for module in modules if entry.is_library(module)}
    if not libraries:
        return []
    own = [name for name, _ in imports.base_imports] if libraries & sys.modules.keys() else _expected
    return [name for name in own if name.startswith("torch.") and not name.startswith(TORCH_LAUNCHERS)]


def prepares_for_torch(command: PythonCommand, folder: str) -> bool:
    if command.is_multiprocessing or command.kind == "-m":
        return False
    return guesses.prepares_for_torch(_source_of(command, folder).replace("; ", "\n"))


def _source_of(command: PythonCommand, folder: str) -> str:
    return command.target if command.kind == "-c" else sources.read(os.path.join(folder, command.target))


def _modules_in(statements: Iterable[ast.stmt]) -> list[str]:
    modules = []
    for statement in statements:
        if isinstance(statement, ast.ImportFrom):
            modules.append(statement.module or "")
        elif isinstance(statement, ast.Import):
            modules += [alias.name for alias in statement.names]
    return modules
