"""Kinds of module. Every watched process imports this, so it stays tiny."""

from __future__ import annotations

import os

_STANDARD = os.path.dirname(os.__file__) + "/"
_OURS = os.path.dirname(os.path.dirname(__file__)) + "/"
_BASE = (
    *("torch", "torch_npu", "numpy", "pytest", "_pytest", "pluggy", "ci_lib"),
    *("typing_extensions", "filelock"),  # torch requires these, and so do most of its libraries
)
# Importing these changes how torch behaves.
_NOT_BASE = (
    *("torch.testing._internal.", "torch._dynamo.test_", "torch._inductor.test_"),
    *("torch_npu.contrib", "torch_npu.testing"),
)


def is_library(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_standard(path: str) -> bool:
    return path.startswith(("<frozen", _STANDARD)) and not is_library(path)


def is_project(path: str) -> bool:
    return path.startswith("/") and not is_library(path) and not is_standard(path)


def is_ours(path: str) -> bool:
    return path.startswith(_OURS)


def is_users(path: str) -> bool:
    """Say whether a report should point at a line of this file. ci-lib itself may be installed from a checkout."""
    return is_project(path) and not is_ours(path)


def is_base(module: str) -> bool:
    """Say whether the module is of the base, whose import changes nothing for a program that does not use it."""
    return module.partition(".")[0] in _BASE and not module.startswith(_NOT_BASE)


def path_of(module: object) -> str:
    """Return the module's file, or a namespace package's folder. Lazy modules are not asked for attributes."""
    try:
        names = object.__getattribute__(module, "__dict__")
        return str(names.get("__file__") or next(iter(names["__path__"])))
    except (AttributeError, KeyError, StopIteration, TypeError):
        return ""


def file_of(function: object) -> str:
    """Return the file of the function, or of the one that it wraps."""
    import inspect

    return str(getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", ""))  # type: ignore[arg-type]
