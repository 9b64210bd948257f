"""Lets a rank import modules as the test process has: under the same names, and with pytest's assertions.

`sys.path` is not enough for that, since pytest may import a file under a name that no search would find.
"""

from __future__ import annotations

import ast
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType
from typing import Optional

from ci_lib.imports import kinds
from ci_lib.model.codec import Codec

# A script's name in a rank, so that it does not start its tests again. `multiprocessing` uses the same.
MAIN_IN_RANK = "__mp_main__"


@dataclass(frozen=True)
class Source:
    file: str  # empty for a package that has none
    folders: Optional[tuple[str, ...]]  # of a package
    is_rewritten: bool = False  # by pytest, for its assertions


@dataclass(frozen=True)
class Modules:
    path: tuple[str, ...]
    sources: dict[str, Source]  # by name
    wanted: tuple[str, ...]  # the names that the function and its arguments come from


MODULES: Codec[Modules] = Codec(Modules)


def describe(names: Iterable[str]) -> Modules:
    """Describe this process's modules, for a rank that needs those with these names."""
    files = {name: kinds.path_of(sys.modules.get(name)) for name in names if not kinds.is_base(name)}
    wanted = tuple(name for name, file in files.items() if file and not kinds.is_standard(file))
    rewritten = (name for name, module in list(sys.modules.items()) if _is_rewritten(module))
    lines = (member for name in (*wanted, *rewritten) for member in _with_packages(name))
    sources = {name: source for name in lines if (source := _source_of(name))}
    return Modules(tuple(map(str, sys.path)), sources, wanted)


def prepare(modules: Modules) -> None:
    sys.path[:] = modules.path
    sys.meta_path.insert(0, _Finder(modules.sources))


def import_wanted(modules: Modules) -> None:
    for name in modules.wanted:
        if name == "__main__":
            _import_script(modules.sources[name])
        else:
            importlib.import_module(name)


def _namespace(module: object) -> dict[str, object]:
    """Lazy modules are not asked for attributes."""
    try:
        return dict(object.__getattribute__(module, "__dict__"))
    except AttributeError:
        return {}


def _is_rewritten(module: object) -> bool:
    try:
        loader = object.__getattribute__(module, "__dict__").get("__loader__")
    except AttributeError:
        return False
    return type(loader).__name__ == "AssertionRewritingHook"


def _with_packages(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _source_of(name: str) -> Source | None:
    """Return nothing for a module that the usual search must find, such as a compiled one."""
    module = sys.modules.get(name)
    names = _namespace(module)
    file, is_rewritten = str(names.get("__file__") or ""), _is_rewritten(module)
    folders = tuple(map(str, names["__path__"])) if "__path__" in names else None  # type: ignore[call-overload]
    if kinds.is_base(name):
        return None
    if not file:  # pytest makes up the packages of a test module
        return Source("", folders or ())
    is_source = is_rewritten or name == "__main__" or type(names.get("__loader__")) is SourceFileLoader
    return Source(file, folders, is_rewritten) if is_source else None


def _import_script(source: Source) -> None:
    spec = _spec(MAIN_IN_RANK, source)
    module = sys.modules["__main__"] = sys.modules[MAIN_IN_RANK] = importlib.util.module_from_spec(spec)
    assert spec.loader
    spec.loader.exec_module(module)


def _spec(name: str, source: Source) -> ModuleSpec:
    loader = (_RewritingLoader if source.is_rewritten else SourceFileLoader)(name, source.file)
    spec = ModuleSpec(name, loader, origin=source.file) if source.file else ModuleSpec(name, None)
    spec.has_location = bool(source.file)
    spec.submodule_search_locations = None if source.folders is None else list(source.folders)
    return spec


class _Finder:
    def __init__(self, sources: dict[str, Source]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return _spec(name, self._sources[name]) if name in self._sources else None


class _RewritingLoader(SourceFileLoader):
    """It keeps no bytecode, which a plain import of the same file would take for its own."""

    def get_code(self, fullname: str) -> CodeType:
        from _pytest.assertion.rewrite import rewrite_asserts

        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        rewrite_asserts(tree, source, self.path)
        return compile(tree, self.path, "exec", dont_inherit=True)
