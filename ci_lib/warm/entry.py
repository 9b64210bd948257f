"""A program in two parts: the imports that it begins with, and the rest. Only the first may be shared."""

from __future__ import annotations
import __future__

import ast
import builtins
import contextlib
import functools
import importlib
import io
import itertools
import os
import pickle
import runpy
import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.machinery import BuiltinImporter, SourceFileLoader
from types import ModuleType
from typing import Any

from ci_lib.imports import kinds
from ci_lib.warm.python_command import PythonCommand


@dataclass(frozen=True)
class Spawn:
    """What `multiprocessing` is about to send to a `spawn` child."""

    preparation: dict[str, Any]  # without the two values that follow
    name: str
    authkey: bytes
    # What the child imports while it reads its target, before it calls any of it, up to the last library.
    modules: tuple[str, ...]
    own_names: tuple[tuple[str, str], ...] = ()  # the program's functions and classes among what it reads


def read_spawn(data: bytes) -> Spawn | None:
    """Read what a `spawn` child is about to get. The data holds two pickles, and may be cut short."""
    file, modules = io.BytesIO(data), dict[str, None]()
    own_names: list[tuple[str, str]] = []

    class Inert:
        def __init__(self, *_: object) -> None:
            pass

        __call__ = __setstate__ = __setitem__ = append = extend = __init__

    class Foreign:
        def __new__(cls, *_: object) -> Foreign:
            raise pickle.UnpicklingError("the program's own code would run here")

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module in sys.modules and is_library(module):
                own_names.append((module, name))
            if module not in sys.modules or module in ("__main__", "__mp_main__"):
                return Foreign
            modules.update(dict.fromkeys(itertools.accumulate(module.split("."), "{}.{}".format)))
            return Foreign if is_library(module) else Inert

    try:
        preparation = pickle.load(file)
        name, authkey = preparation.pop("name"), bytes(preparation.pop("authkey"))
    except Exception:
        return None
    with contextlib.suppress(Exception):
        Reader(file).load()
    while modules and not is_library(next(reversed(modules))):
        modules.popitem()
    return Spawn(preparation, name, authkey, tuple(modules), tuple(own_names))


def is_library(module: str) -> bool:
    """Say whether the module is neither Python's nor of the base. The project's own modules count too."""
    package, folder = module.partition(".")[0], os.path.dirname(os.__file__)
    if kinds.is_base(module) or package in sys.builtin_module_names:
        return False
    return not any(os.path.exists(f"{folder}/{package}{end}") for end in (".py", "/__init__.py"))


def first_imports(source: str | bytes) -> list[ast.stmt]:
    """Return the statements up to the last import that only imports and docstrings come before."""
    try:
        with warnings.catch_warnings():  # the program itself will give them
            warnings.simplefilter("ignore")
            body = ast.parse(source).body
    except (SyntaxError, ValueError, RecursionError):
        return []
    return body[: _count_first(body)]


def _count_first(body: list[ast.stmt]) -> int:
    count = 0
    for number, statement in enumerate(body, 1):
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            count = number
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            break
    return count


def begin(
    command: PythonCommand, spawn: Spawn | None = None, modules: Iterable[str] = ()
) -> Callable[[PythonCommand], object]:
    """Run the first imports, and return the rest. A fork on the way has a command and `modules` of its own."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    if spawn:
        _prepare(command, spawn, modules)
        return lambda own: exec(compile(own.target, "<string>", "exec", dont_inherit=True), vars(main))
    if command.kind == "-c":
        exec(_compiled(command.target, "<string>")[0], vars(main))
        return lambda own: exec(_compiled(own.target, "<string>")[1], vars(main))
    if command.kind == "-m":
        first, rest = _module(command.target, main)
    else:
        first, rest = _script(command.target, main)
    exec(first, vars(main))
    return lambda _: exec(rest, vars(main))


def _prepare(command: PythonCommand, spawn: Spawn, modules: Iterable[str]) -> None:
    """Do what `spawn_main` does first, so that it then finds nothing left to prepare."""
    from multiprocessing import process, resource_tracker
    from multiprocessing import spawn as module

    resource_tracker._resource_tracker._fd = command.tracker_fd  # type: ignore[attr-defined]
    process.current_process()._inheriting = True  # type: ignore[attr-defined]
    prepare, is_forking = module.prepare, module.is_forking
    prepare({**spawn.preparation, "name": spawn.name, "authkey": spawn.authkey})
    for name in modules:
        importlib.import_module(name)
    vars(module).update(
        is_forking=lambda argv: True,  # it has its parent's arguments by now
        prepare=lambda data: vars(module).update(prepare=prepare, is_forking=is_forking),
    )


def _script(path: str, main: ModuleType) -> tuple[Any, Any]:
    file = os.path.join(os.getcwd(), path)
    vars(main).update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
    with io.open_code(file) as source:
        return _compiled(source.read(), file)


def _module(name: str, main: ModuleType) -> tuple[Any, Any]:
    try:
        _, spec, code = runpy._get_module_details(name, runpy._Error)  # type: ignore[attr-defined]
    except runpy._Error as error:  # type: ignore[attr-defined]
        sys.exit(f"{sys.executable}: {error}")
    sys.argv[0] = spec.origin
    vars(main).update(
        __file__=spec.origin,
        __cached__=spec.cached,
        __loader__=spec.loader,
        __package__=spec.parent,
        __spec__=spec,
    )
    if type(spec.loader) is not SourceFileLoader or kinds.is_base(name):
        return compile("", spec.origin, "exec"), code
    return _compiled(spec.loader.get_data(spec.origin), spec.origin)


@functools.lru_cache(maxsize=1)
def _compiled(source: str | bytes, file: str) -> tuple[Any, Any]:
    """Compile both parts, so that an error in the second is raised before the first runs."""
    body = compile(source, file, "exec", ast.PyCF_ONLY_AST, dont_inherit=True).body  # type: ignore[attr-defined]
    count = _count_first(body)
    first = compile(ast.Module(body[:count], []), file, "exec", dont_inherit=True)
    features = (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names)
    flags = first.co_flags & sum(set(features))
    # A text after the imports is no docstring.
    rest = [ast.copy_location(ast.Pass(), body[count - 1]), *body[count:]] if count else body
    return first, compile(ast.Module(rest, []), file, "exec", flags, dont_inherit=True)
