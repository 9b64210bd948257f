"""Brings a Python process under its gang's watch, at next to no cost until it needs watching."""

from __future__ import annotations

import faulthandler
import importlib
import os
import site
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from ci_lib.model.ipc.gang_files import COVER_VARIABLE, STACK_SIGNAL, stack_file
from ci_lib.worker import gang_env
from ci_lib.worker.patches import imports

# After the module on the left is imported, the function on the right patches it.
_PATCHES = {
    "multiprocessing.process": ("child_processes", "watch_processes"),
    "multiprocessing.popen_fork": ("child_processes", "watch_exits"),
    "multiprocessing.popen_forkserver": ("child_processes", "watch_exits"),
    "multiprocessing.util": ("subprocess_env", "follow_spawns"),
    "multiprocessing.reduction": ("subprocess_env", "keep_last_pickle"),
    "subprocess": ("subprocess_env", "follow_subprocesses"),
    "torch.multiprocessing.spawn": ("child_processes", "watch_torch_spawn"),
    "torch.testing._internal.common_distributed": ("child_processes", "watch_torch_harness"),
    "torch.distributed": ("tcpstore_ports", "map_store_ports"),
    "socket": ("socket_ports", "map_socket_ports"),
}

# The interpreter as it started.
START_ENV = dict(os.environ)
STARTING_FINDERS = tuple(sys.meta_path)
_GIVEN = set(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
INSTALLED = tuple(entry for entry in sys.path if entry not in _GIVEN or entry in site.getsitepackages())

_stack_file = -1


def install() -> None:
    gang_env.note()
    record_stacks(on_crash=False)
    imported = [sys.modules[name] for name in _PATCHES if name in sys.modules]
    sys.meta_path.insert(0, _PatchingFinder())
    imports.install()
    if COVER_VARIABLE in os.environ:
        importlib.import_module("ci_lib.worker.patches.covered_entries").watch()
    for module in imported:
        _patch(module)


def record_stacks(on_crash: bool = True) -> None:
    """Lets the runner ask for this process's stack, even while it is stuck in native code."""
    global _stack_file
    try:
        path = stack_file(gang_env.gang(), os.getpid())
        _stack_file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    except OSError:
        return
    faulthandler.register(STACK_SIGNAL, _stack_file)
    if on_crash:
        faulthandler.enable(_stack_file)


def stop_recording_stacks() -> None:
    global _stack_file
    faulthandler.unregister(STACK_SIGNAL)
    faulthandler.disable()
    if _stack_file >= 0:
        os.close(_stack_file)
        _stack_file = -1


def _patch(module: ModuleType) -> None:
    ours, function = _PATCHES[module.__name__]
    getattr(importlib.import_module(f"ci_lib.worker.patches.{ours}"), function)(module)


class _PatchingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)  # type: ignore[attr-defined]
        _patch(module)
