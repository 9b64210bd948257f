"""Modules that a warm parent has imported, kept out of sight until a program imports them.

So `sys.modules` holds what it would hold cold. When the program does import one, all that the real import
depended on is checked, and all that it did to the process is done again.
"""

from __future__ import annotations

import _imp
import contextlib
import functools
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from typing import Any

from ci_lib.imports import kinds
from ci_lib.worker.forking import side_effects, variables
from ci_lib.worker.patches import imports
from ci_lib.worker.patches.import_hook import INSTALLED, STARTING_FINDERS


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
class NativeCode:
    """The environment in which a package's native code was loaded."""

    order: int
    env: Mapping[str, str]
    libraries: list[str]


@dataclass
class Trace:
    """What one module's import depended on, and what it did."""

    needs: set[str] = field(default_factory=set)
    reads: dict[str, Read] = field(default_factory=dict)
    writes: dict[str, list[tuple[int, str | None]]] = field(default_factory=dict)  # order and value
    effects: list[Effect] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)  # that it adds to `sys.path`
    native: NativeCode | None = None
    origin: str | None = None  # None: the module was looked for, and not found


traces: dict[str, Trace] = {}
hidden: dict[str, Any] = {}
detached: set[str] = set()  # hidden modules that are no attribute of their package meanwhile
noteworthy: set[str] = set()  # those whose trace holds more than `needs`
top_level: set[str] = set()
untrusted: set[str] = set()
files: dict[str, int] = {}  # that untrusted imports read, with the time of their last change
patches: set[side_effects.Patch] = set()
# The runner has checked these values against the imports, so they count as no change.
accepted: dict[str, str] = {}
is_preloading = False
is_a_guess = False  # this process was given its modules without knowing which it would import
on_conflict: Callable[[str], None] = lambda why: None  # noqa: E731
_exit_handlers: list[Effect] = []


def loaded(name: str) -> Any:
    """The module, whether it is hidden or not."""
    return sys.modules.get(name) or hidden.get(name)


@functools.cache
def closure(name: str) -> frozenset[str]:
    """All that importing the module imports. Clear this cache when a trace is added."""
    found, pending = {name}, [name]
    while pending:
        if trace := traces.get(pending.pop()):
            pending += (new := trace.needs - found)
            found |= new
    return frozenset(found)


def reveal(name: str) -> bool:
    """Imports the module from among the hidden ones, if it is there."""
    if name not in hidden:
        return False
    with _import_lock():
        everything = closure(name)
        names = hidden.keys() & everything
        if why := _moved(names, everything):
            for other in names:  # they are imported anew, from where they are now
                del hidden[other]
            on_conflict(why)
            return False
        if why := changed_variable(names, os.environ) or _changed_torch(names, everything):
            on_conflict(why)
        sys.modules.update(zip(names, map(hidden.pop, names)))
        for other in names & detached:
            detached.remove(other)
            package, _, attribute = other.rpartition(".")
            with contextlib.suppress(KeyError, AttributeError):
                setattr(sys.modules[package], attribute, sys.modules[other])
    side_effects.renew_loggers(names & top_level)
    effects = (effect for other in names & noteworthy for effect in traces[other].effects)
    for effect in sorted(effects, key=lambda effect: effect.order):
        if effect.kind == "state" or not is_preloading:
            effect.repeat()
            if effect.kind == "exit":
                _exit_handlers.append(effect)
    return True


imports.reveal = reveal


def when_loaded(name: str, use: Callable[[Any], None]) -> None:
    """Calls `use` with the module now, if it is there or hidden, and otherwise once it has been imported."""
    if module := loaded(name):
        use(module)
    else:
        imports.after_import[name] = lambda: use(sys.modules[name])


def register_exit_handlers_again() -> None:
    """After `atexit` has been cleared. A backend's handler gives its device back."""
    for effect in _exit_handlers:
        effect.repeat()


def check_patches() -> None:
    """Call it when the program has done its imports. It must have imported whatever changed its modules."""
    for patch in patches:
        if patch.by in hidden and (patch.target or "torch") in sys.modules.keys() & traces.keys():
            on_conflict(f"{patch.by} was preloaded and not imported, and it changes {patch.what}")
            return


def variables_read() -> set[str]:
    return {variable for name in untrusted & noteworthy for variable in traces[name].reads}


def changed_variable(names: Collection[str], env: Mapping[str, str]) -> str:
    """Why importing these modules in `env` may give something else than the warm parent got, or nothing."""
    modules = sorted(noteworthy.intersection(names))
    now = dict(env)

    def differs(variable: str, read: Read) -> bool:
        value = now.get(variable)
        if value == read.value or (value and accepted.get(variable) == value):
            return False
        # Either the imports would set this value themselves, or they read only what they had set before.
        writes = (write for name in modules for write in traces[name].writes.get(variable, ()))
        return not any(text == value or (text == read.value and order < read.order) for order, text in writes)

    for name in modules:
        trace, package = traces[name], name.partition(".")[0]
        for variable, read in trace.reads.items():
            if differs(variable, read):
                return f"{variable} was changed, and importing {package} reads it"
        if native := trace.native:
            for variable in variables.changed(native.env, now):
                is_changed = differs(variable, Read(native.order, native.env.get(variable)))
                if is_changed and variables.may_be_read_natively(variable, package, native.libraries):
                    return f"{variable} was changed, and importing {package} may read it"
    return ""


def shadowed(path: Sequence[str]) -> str:
    """A module of this process that a program with this `sys.path` would find elsewhere, or nothing."""
    for name in sorted(_local_names(path)):
        origin = traces[name].origin if name in traces else _origin(sys.modules.get(name))
        is_known = name in traces or (origin or "").startswith("/")
        if is_known and name != "ci_lib" and _where(PathFinder.find_spec(name, list(path))) != origin:
            return name
    return "sitecustomize" if "sitecustomize" in _local_names(path) else ""


def changed_file() -> str:
    return next((file for file, changed in files.items() if modified(file) != changed), "")


def modified(file: str) -> int:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return 0


def _moved(names: set[str], everything: frozenset[str]) -> str:
    """Whether the program has put something else in the place of a module."""
    for name in names & sys.modules.keys():
        return f"the program replaced {name} in sys.modules"
    packages = everything & top_level
    for name in packages - names:
        if name in sys.modules and _origin(sys.modules[name]) != traces[name].origin:
            return f"the program replaced {name} in sys.modules"
    if names.isdisjoint(packages):
        return ""
    # Asking the finders is slow, so they are asked only where the answer may have changed.
    is_usual = set(INSTALLED) <= set(sys.path) and all(map(_is_usual_finder, sys.meta_path))
    local = _local_names(sys.path)
    added = {folder for name in names & noteworthy for folder in traces[name].folders}
    for name in packages - sys.modules.keys():
        origin = traces[name].origin
        if name not in local and os.path.dirname(origin or "") in added:  # torch generates such a module
            continue
        if not is_usual or name in local or kinds.is_project(origin or ""):
            try:
                found = _where(importlib.util.find_spec(name))
            except ImportError:
                found = None
            if found != origin:
                return f"the program finds {name} in another place"
    return ""


def _changed_torch(names: set[str], everything: frozenset[str]) -> str:
    if names.isdisjoint(untrusted) or is_preloading or not (what := side_effects.change_to_torch(traces)):
        return ""
    may_import_torch = "torch" in everything or "torch" not in traces
    if may_import_torch or any(_looks_up_torch(traces[name].origin or "") for name in everything & untrusted):
        return f"the program changed {what} before it imported {min(names & untrusted)}"
    return ""


def _looks_up_torch(file: str) -> bool:
    """A look into `sys.modules` cannot be watched, so the source is searched for one."""
    try:
        with open(file, "rb") as source:
            return re.search(rb"modules\W+(get\W+)?torch\b", source.read()) is not None
    except OSError:
        return True


def _is_usual_finder(finder: object) -> bool:
    module = getattr(finder, "__module__", "")
    return finder in STARTING_FINDERS or module in traces or kinds.is_trusted(module)


def _local_names(path: Iterable[str]) -> set[str]:
    names: set[str] = set()
    for folder in set(path).difference(INSTALLED):
        with contextlib.suppress(OSError, TypeError):
            names.update(name.partition(".")[0] for name in os.listdir(folder or "."))
    return names


def _where(spec: Any) -> str | None:
    return spec and (spec.origin or "")


def _origin(module: Any) -> str | None:
    """Empty for a namespace package, and for a stand-in that no import has made."""
    try:
        return module and str(object.__getattribute__(module, "__dict__")["__spec__"].origin or "")
    except (AttributeError, KeyError):
        return ""


def note_origin(name: str) -> None:
    traces[name].origin = _origin(sys.modules.get(name))


@contextlib.contextmanager
def _import_lock() -> Iterator[None]:
    _imp.acquire_lock()
    try:
        yield
    finally:
        _imp.release_lock()
