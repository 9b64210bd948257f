"""torch cannot be imported twice, and `patch.dict(sys.modules)` takes it out again if it was imported within."""

from __future__ import annotations

import sys
from typing import Any

from ci_lib.warm import imports


class KeptModules:
    def __init__(self, package: str) -> None:
        self._package = package
        self._modules: dict[str, Any] = {}
        imports.after_import.setdefault(package, []).append(lambda: self._modules.update(sys.modules))
        self._earlier = set(sys.modules)

    def put_back(self) -> None:
        """Call it before our own code imports the package."""
        if self._package not in sys.modules:
            for name, module in self._modules.items():
                if name not in self._earlier and isinstance(module, type(sys)) and "__spec__" in vars(module):
                    sys.modules.setdefault(name, module)
