"""Modules of the base that a warm parent has imported, kept out of sight until a program imports them.

So `sys.modules` holds what it would hold cold. When the program does import one, what the real import
depended on is checked, and what it did to the process is done again.
"""

from __future__ import annotations

import _imp
import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from types import FunctionType
from typing import Any

from ci_lib.imports import kinds
from ci_lib.warm import imports, variables
from ci_lib.warm.imports import INSTALLED, STARTING_FINDERS


@dataclass(frozen=True)
class Effect:
    order: int
    repeat: Callable[[], object]
    kind: str  # "state": later imports may depend on it; "output"; "exit": it registers a handler


@dataclass(frozen=True)
class Read:
    order: int
    value: str | None


@dataclass(frozen=True)
class Walk:
    """The environment that an import has walked over."""

    order: int
    env: Mapping[str, str]


@dataclass(frozen=True)
class NativeCode:
    """The environment in which a package's native code was loaded."""

    order: int
    env: Mapping[str, str]
    libraries: list[str]


@dataclass
class ImportTrace:
    """What one module's import depended on, and what it did."""

    needs: set[str] = field(default_factory=set)
    reads: dict[str, Read] = field(default_factory=dict)
    prefixes: dict[str, Walk] = field(
        default_factory=dict
    )  # it looked for the variables that begin with each
    writes: dict[str, list[tuple[int, str | None]]] = field(default_factory=dict)  # order and value
    effects: list[Effect] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)  # that it adds to `sys.path`
    native: NativeCode | None = None
    origin: str | None = None  # None: the module was looked for, and not found


traces: dict[str, ImportTrace] = {}
modules: dict[str, Any] = {}
unbound_submodules: set[str] = set()  # hidden modules that are no attribute of their package meanwhile
modules_with_effects: set[str] = set()  # those whose trace holds more than `needs`
top_level: set[str] = set()
# Modules that an import has written before it imported them. It would do so again, so their place does not matter.
generated: set[str] = set()
# The supervisor has checked these values against the imports, so they count as no change.
accepted_variables: dict[str, str] = {}
is_preloading = False
is_revealing = False
on_conflict: Callable[[str], None] = lambda why: None  # noqa: E731
_exit_handlers: list[Effect] = []


def loaded(name: str) -> Any:
    """Return the module, whether it is hidden or not."""
    return sys.modules.get(name) or modules.get(name)


@functools.cache
def closure(name: str) -> frozenset[str]:
    """Return all that importing the module imports. Clear this cache when a trace is added."""
    found, pending = {name}, [name]
    while pending:
        if trace := traces.get(pending.pop()):
            pending += (new := trace.needs - found)
            found |= new
    return frozenset(found)


def reveal(name: str) -> bool:
    """Import the module from among the hidden ones, if it is there."""
    if name not in modules:
        return False
    with _revealing():
        everything = closure(name)
        names = modules.keys() & everything
        if why := _replaced_module(names, everything):
            for other in names:  # they are imported anew, from where they are now
                del modules[other]
            on_conflict(why)
            return False
        if why := changed_variable(names, os.environ) or _patched_before(name):
            on_conflict(why)
        sys.modules.update(zip(names, map(modules.pop, names)))
        for other in names & unbound_submodules:
            unbound_submodules.remove(other)
            package, _, attribute = other.rpartition(".")
            with contextlib.suppress(KeyError, AttributeError):
                setattr(sys.modules[package], attribute, sys.modules[other])
    _renew_loggers(names & top_level)
    effects = (effect for other in names & modules_with_effects for effect in traces[other].effects)
    for effect in sorted(effects, key=lambda effect: effect.order):
        if effect.kind == "state" or not is_preloading:
            effect.repeat()
            if effect.kind == "exit":
                _exit_handlers.append(effect)
    return True


imports.reveal = reveal


def when_loaded(name: str, use: Callable[[Any], None]) -> None:
    """Call `use` with the module now, if it is there or hidden, and otherwise once it has been imported."""
    if module := loaded(name):
        use(module)
    else:
        imports.after_import.setdefault(name, []).append(lambda: use(sys.modules[name]))


def register_exit_handlers_again() -> None:
    """Call this after `atexit` has been cleared, since a backend's handler gives its device back."""
    for effect in _exit_handlers:
        effect.repeat()


def changed_variable(names: Collection[str], env: Mapping[str, str]) -> str:
    """Return why these modules might import differently in `env` than in the warm parent, or nothing."""
    noted = sorted(modules_with_effects.intersection(names))
    if not noted:
        return ""
    now = dict(env)

    def differs(variable: str, read: Read) -> bool:
        value = now.get(variable)
        if value == read.value or (value and accepted_variables.get(variable) == value):
            return False
        # Either the imports would set this value themselves, or they read only what they had set before.
        writes = (write for name in noted for write in traces[name].writes.get(variable, ()))
        return not any(text == value or (text == read.value and order < read.order) for order, text in writes)

    for name in noted:
        trace, package = traces[name], name.partition(".")[0]
        for variable, read in trace.reads.items():
            if differs(variable, read):
                return f"{variable} was changed, and importing {package} reads it"
        for prefix, walk in trace.prefixes.items():
            for variable in variables.changed(walk.env, now):
                if variable.startswith(prefix) and differs(
                    variable, Read(walk.order, walk.env.get(variable))
                ):
                    return f"{variable} was changed, and importing {package} reads it"
        if native := trace.native:
            for variable in variables.changed(native.env, now):
                is_changed = differs(variable, Read(native.order, native.env.get(variable)))
                if is_changed and variables.may_be_read_by_base(variable, package, native.libraries):
                    return f"{variable} was changed, and importing {package} may read it"
    return ""


def shadowed(path: Sequence[str]) -> str:
    """Return a module of this process that a program with this `sys.path` would find elsewhere, or nothing."""
    for name in sorted(local_names(path) - generated):
        origin = traces[name].origin if name in traces else _origin(sys.modules.get(name))
        is_known = name in traces or (origin or "").startswith("/")
        if (
            is_known
            and name != "ci_lib"
            and _origin_of_spec(PathFinder.find_spec(name, list(path))) != origin
        ):
            return name
    return "sitecustomize" if "sitecustomize" in local_names(path) else ""


def _replaced_module(names: set[str], everything: frozenset[str]) -> str:
    """Return how the program has put something else in the place of a module, or nothing."""
    for name in names & sys.modules.keys():
        return f"the program replaced {name} in sys.modules"
    packages = (everything & top_level) - generated
    for name in packages - names:
        if name in sys.modules and _origin(sys.modules[name]) != traces[name].origin:
            return f"the program replaced {name} in sys.modules"
    if names.isdisjoint(packages):
        return ""
    # Asking the finders is slow, so they are asked only where the answer may have changed.
    is_usual = set(INSTALLED) <= set(sys.path) and all(map(_is_usual_finder, sys.meta_path))
    local = local_names(sys.path)
    added = {folder for name in names & modules_with_effects for folder in traces[name].folders}
    for name in packages - sys.modules.keys():
        origin = traces[name].origin
        if name not in local and os.path.dirname(origin or "") in added:
            continue
        if not is_usual or name in local or kinds.is_project(origin or ""):
            try:
                found = _origin_of_spec(importlib.util.find_spec(name))
            except ImportError:
                found = None
            if found != origin:
                return f"the program finds {name} in another place"
    return ""


def _patched_before(name: str) -> str:
    """The first import of a package would see, and might keep, what the program has put in the standard library."""
    package = name.partition(".")[0]
    if is_preloading or package in sys.modules or package in ("pytest", "_pytest", "pluggy"):
        return ""
    what = patched(other for other, module in list(sys.modules.items()) if _is_standard(other, module))
    return what and f"the program changed {what} before it imported {package}"


def _is_standard(name: str, module: object) -> bool:
    return name in sys.builtin_module_names or kinds.is_standard(kinds.path_of(module))


def patched(names: Iterable[str]) -> str:
    """Return a name in these modules that holds a mock, or a function of neither Python nor the base."""
    for name in names:
        for key, value in list(getattr(sys.modules.get(name), "__dict__", {}).items()):
            kind = type(value)
            if kind is FunctionType:
                if (
                    value.__globals__.get("__name__") != name
                    and _is_foreign(value)
                    and not key.endswith("hook")
                ):
                    return f"{name}.{key}"
            elif kind.__module__ == "unittest.mock" and name != "unittest.mock":
                return f"{name}.{key}"
    return ""


def _is_foreign(function: FunctionType) -> bool:
    """Judge by the function's globals, since a wrapper copies `__module__` from the function that it wraps."""
    module = str(function.__globals__.get("__name__"))
    if module == "__main__":
        return True
    if kinds.is_base(module) or module in traces:
        return False
    file = str(function.__globals__.get("__file__") or "")
    return kinds.is_project(file) or kinds.is_library(file)


def _renew_loggers(packages: Container[str]) -> None:
    """Cold, these packages would make their loggers only now: enabled, and writing to the present `sys.stderr`."""
    logging: Any = sys.modules.get("logging")
    if not packages or not logging or ("logging.config" not in sys.modules and sys.stderr is sys.__stderr__):
        return
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.partition(".")[0] in packages and isinstance(logger, logging.Logger):
            logger.disabled = False
            for handler in logger.handlers:
                if vars(handler).get("stream") is sys.__stderr__:
                    handler.stream = sys.stderr


def _is_usual_finder(finder: object) -> bool:
    module = getattr(finder, "__module__", "")
    return finder in STARTING_FINDERS or module in traces or kinds.is_base(module)


def local_names(path: Iterable[str]) -> set[str]:
    names: set[str] = set()
    for folder in set(path).difference(INSTALLED):
        with contextlib.suppress(OSError, TypeError):
            names.update(name.partition(".")[0] for name in os.listdir(folder or "."))
    return names


def _origin_of_spec(spec: Any) -> str | None:
    return spec and (spec.origin or "")


def _origin(module: Any) -> str | None:
    """The origin is empty for a namespace package, and for a stand-in that no import has made."""
    try:
        return module and str(object.__getattribute__(module, "__dict__")["__spec__"].origin or "")
    except (AttributeError, KeyError):
        return ""


def note_origin(name: str) -> None:
    traces[name].origin = _origin(sys.modules.get(name))


@contextlib.contextmanager
def _revealing() -> Iterator[None]:
    global is_revealing
    _imp.acquire_lock()
    was_revealing, is_revealing = is_revealing, True
    try:
        yield
    finally:
        is_revealing = was_revealing
        _imp.release_lock()
