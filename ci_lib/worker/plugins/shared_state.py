"""What one pytest session would share between files: session fixtures, and the state of the project's plugins."""

from __future__ import annotations

import inspect
import os
from collections.abc import Sequence

import pytest

from ci_lib.imports import kinds

CACHES = frozenset(("__pycache__", ".pytest_cache", ".hypothesis", ".benchmarks"))
_END_HOOKS = ("pytest_sessionfinish", "pytest_unconfigure")
_SIZED = (list, dict, set)


def file_of(function: object) -> str:
    return str(getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", ""))  # type: ignore[arg-type]


def end_hook(config: pytest.Config) -> str:
    """Such a hook may remove what the start of the session has made, so it cannot run once for each fork."""
    return next(iter(_project_hooks(config, _END_HOOKS)), "")


def between_files(config: pytest.Config, items: Sequence[pytest.Item]) -> dict[str, tuple[str, ...]]:
    users: dict[str, dict[str, None]] = {}
    for item in items:
        info = getattr(item, "_fixtureinfo", None)
        for name, (*_, fixture) in info.name2fixturedefs.items() if info else ():
            if fixture.scope in ("session", "package") and _is_projects(fixture.func):
                users.setdefault(f"the {fixture.scope} fixture `{name}`", {})[str(item.path)] = None
    for hook in _project_hooks(config, (*_END_HOOKS, "pytest_terminal_summary")):
        users[hook] = dict.fromkeys(str(item.path) for item in items)
    return {what: tuple(files) for what, files in users.items() if len(files) > 1}


def plugin_state(config: pytest.Config) -> dict[str, object]:
    """The sizes of the collections, and the numbers, that the project's plugins hold."""
    state: dict[str, object] = {}
    for plugin in config.pluginmanager.get_plugins():
        module = plugin if inspect.ismodule(plugin) else inspect.getmodule(type(plugin))
        file = kinds.path_of(module)
        if kinds.is_project(file) and not kinds.is_trusted(getattr(module, "__name__", "")):
            for name, value in list(getattr(plugin, "__dict__", {}).items()):
                if not name.startswith("__") and (
                    issubclass(type(value), _SIZED) or type(value) in (int, bool)
                ):
                    title = f"`{name}` in {os.path.relpath(file, config.rootpath)}"
                    state[title] = len(value) if isinstance(value, _SIZED) else value
    return state


def _project_hooks(config: pytest.Config, names: Sequence[str]) -> list[str]:
    return [
        f"`{name}` in {os.path.relpath(file_of(hook.function), config.rootpath)}"
        for name in names
        for hook in (getattr(config.hook, name).get_hookimpls() if hasattr(config.hook, name) else ())
        if _is_projects(hook.function)
    ]


def _is_projects(function: object) -> bool:
    return kinds.is_project(file_of(function)) and not kinds.is_trusted(getattr(function, "__module__", ""))
