"""torch cannot be imported twice, and `patch.dict(sys.modules)` takes it out again if it was imported within."""

from __future__ import annotations

import sys
from typing import Any

from ci_lib.warm import hidden, imports


class KeptModules:
    def __init__(self, package: str) -> None:
        self._package = package
        self._modules: dict[str, Any] = {}
        self._earlier = set(sys.modules)
        self._await_import()

    def _await_import(self) -> None:
        imports.after_import.setdefault(self._package, []).append(self._note)

    def _note(self) -> None:
        if hidden.is_preloading:  # it is about to be hidden, and the program has yet to import it
            self._await_import()
        else:
            self._modules = dict(sys.modules)

    def restore(self) -> None:
        """Call it before our own code imports the package."""
        if self._package not in sys.modules:
            for name, module in self._modules.items():
                if name not in self._earlier and isinstance(module, type(sys)) and "__spec__" in vars(module):
                    sys.modules.setdefault(name, module)
