"""Calls a function when a module has been imported, before its importer sees it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def call_after_import(names: Container[str], function: Callable[[ModuleType], None]) -> None:
    sys.meta_path.insert(0, _Finder(names, function))


class _Finder:
    def __init__(self, names: Container[str], function: Callable[[ModuleType], None]) -> None:
        self._names, self._function = names, function

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]  # an earlier one may be asking this one
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._function)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: object, function: Callable[[ModuleType], None]) -> None:
        self._loader, self._function = loader, function

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self._loader  # type: ignore[assignment]
        self._loader.exec_module(module)  # type: ignore[attr-defined]
        self._function(module)
