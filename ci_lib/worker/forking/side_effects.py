"""What an import does to other modules. Hiding a module does not undo that, so it limits who may be forked."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import signal
import sys
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

from ci_lib.imports import kinds

# What tests and libraries most often replace, and what libraries most often ask on import.
_TORCH_NAMESPACES = ("torch", "torch.cuda", "torch.npu", "torch.distributed")
_TORCH_SETTINGS = (
    *("get_default_dtype", "is_grad_enabled", "are_deterministic_algorithms_enabled", "initial_seed"),
    *("get_float32_matmul_precision", "get_num_threads", "backends.cudnn.allow_tf32"),
    *("backends.cudnn.benchmark", "backends.cudnn.deterministic", "backends.cudnn.enabled"),
)
_CODE = (FunctionType, BuiltinFunctionType, MethodDescriptorType, type, classmethod, staticmethod, property)


@dataclass(frozen=True)
class Patch:
    """Only a program that imports `by` may see it."""

    by: str
    target: str  # a module; empty for the whole process
    what: str


def settings(modules: Mapping[str, Any]) -> dict[str, object]:
    """The process's global settings, by name. `modules` holds the hidden ones too."""
    mask = os.umask(0o022)
    os.umask(mask)
    found: dict[str, object] = {
        "the umask": mask,
        "the recursion limit": sys.getrecursionlimit(),
        "the standard streams": (sys.stdout, sys.stderr),
        "a signal's handler": [signal.getsignal(number) for number in range(1, signal.SIGRTMIN - 2)],
    }
    if logging := modules.get("logging"):
        found["the root logger"] = (
            logging.root.level,
            list(logging.root.handlers),
            logging.root.manager.disable,
        )
    if context := modules.get("multiprocessing.context"):
        found["the start method"] = context._default_context._actual_context
    for name in _TORCH_SETTINGS if "torch" in modules else ():
        with contextlib.suppress(AttributeError, RuntimeError):
            setting = operator.attrgetter(name)(modules["torch"])
            found[f"torch.{name}"] = setting() if callable(setting) else setting
    return found


class Bindings:
    """The names in modules and in their classes, as each module's own import left them."""

    def __init__(self) -> None:
        self._namespaces: list[tuple[str, str, Mapping[str, Any], dict[str, Any]]] = []

    def note(self, name: str, module: Any) -> None:
        with contextlib.suppress(AttributeError):
            names = object.__getattribute__(module, "__dict__")
            self._namespaces.append((name, name, names, names.copy()))
            for value in list(names.values()):
                if type(value) is not FunctionType and issubclass(type(value), type):
                    members = type.__dict__["__dict__"].__get__(value)
                    if members.get("__module__") == name:
                        self._namespaces.append((name, f"{name}.{value.__name__}", members, members.copy()))

    def replaced(self, suspects: Container[str], default: str) -> Iterator[Patch]:
        """Functions and classes that another package has replaced. `default` stands for an unknown one."""
        for target, title, now, then in self._namespaces:
            if all(map(operator.is_, then.values(), now.values())):
                continue
            for key, old in then.items():
                new = now.get(key, old)
                if new is not old and issubclass(type(old), _CODE):
                    by = _module_of(new)
                    by = by if by in suspects or kinds.is_trusted(by) else default
                    if not kinds.is_trusted(by) and _package_of(by) != _package_of(target):
                        yield Patch(by, target, f"{title}.{key}")


def _package_of(module: str) -> str:
    """setuptools ships the `distutils` that it changes."""
    package = module.partition(".")[0]
    return "setuptools" if package == "distutils" else package


def _module_of(value: Any) -> str:
    """Not by `__module__`, which a wrapper copies from the function that it wraps."""
    if type(value) in (property, classmethod, staticmethod, functools.partial):
        return _module_of(
            next(filter(None, (getattr(value, name, None) for name in ("fget", "__func__", "func"))), None)
        )
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__", ""))
    return str((value if issubclass(type(value), (type, BuiltinFunctionType)) else type(value)).__module__)


def renew_loggers(packages: Container[str]) -> None:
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


def change_to_torch(preloaded: Container[str]) -> str:
    """What the project's code has changed in torch that an import may depend on, or nothing."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "get_default_dtype"):
        return ""
    if torch.get_default_dtype() is not torch.float32:
        return "torch's default dtype"
    for name in _TORCH_NAMESPACES:
        for key, value in list(vars(sys.modules[name]).items()) if name in sys.modules else ():
            if type(value) is FunctionType:
                file, module = value.__code__.co_filename, _module_of(value)
                if kinds.is_project(file) and not kinds.is_trusted(module) and module not in preloaded:
                    return f"{name}.{key}"
            elif type(value).__module__ == "unittest.mock":
                return f"{name}.{key}"
    return ""
