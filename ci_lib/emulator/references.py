"""Users' references: plain functions on CPU tensors that stand for operators on emulated chips.

A process that a test starts may never import the file that has them, such as conftest.py. So a variable tells it
where each one is, and it imports that file when the operator is first called.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import sys
from typing import Any, Callable, TypeVar

from ci_lib.model.hardware.emulation import VARIABLE as EMULATION_VARIABLE

VARIABLE = "CI_LIB_EMULATOR_REFERENCES"  # JSON: {operator: [module, file]}

Function = TypeVar("Function", bound=Callable[..., Any])

listeners: list[Callable[[str], None]] = []  # each is told the operator of every new reference
_functions: dict[str, Callable[..., Any]] = {}


def decorator_for(operator: str) -> Callable[[Function], Function]:
    if not isinstance(operator, str) or not re.fullmatch(r"(\w+::)?\w+(\.\w+)?", operator, re.ASCII):
        raise ValueError(f'{operator!r} is not the name of an operator. Write @reference("my_ops::scale").')
    name = operator if "::" in operator else f"npu::{operator}"

    def register(function: Function) -> Function:
        _functions[name] = function
        _publish(name)
        for listener in listeners:
            listener(name)
        return function

    return register


def operators() -> set[str]:
    """Return the operators that have a reference, in this process or in one above it."""
    return {*_functions, *_published()}


def find(operator: str) -> Callable[..., Any] | None:
    if operator not in _functions and (place := _published().get(operator)):
        _import(*place)
    return _functions.get(operator)


def _published() -> dict[str, list[str]]:
    places: dict[str, list[str]] = json.loads(os.environ.get(VARIABLE, "{}"))
    return places


def _publish(operator: str) -> None:
    # The file that applies the decorator counts, since the function may be another module's, such as torch.sin.
    module = sys._getframe(2).f_globals
    name, file = module.get("__name__"), module.get("__file__")
    # Importing a script would run it again, and multiprocessing gives it to its children anyway.
    if EMULATION_VARIABLE in os.environ and file and name not in ("__main__", "__mp_main__"):
        os.environ[VARIABLE] = json.dumps({**_published(), operator: [name, os.path.abspath(file)]})


def _import(name: str, file: str) -> None:
    """Run the file under its own name if that is free, so that relative imports and a later import both work."""
    if name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == file:
            return
        name = f"{name}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, file)
    if spec and spec.loader:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
