"""What one pytest session would share between files: session fixtures, and the state of plugins."""

from __future__ import annotations

import inspect
import os
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FunctionType
from typing import Any

import pytest

from ci_lib.imports import kinds

_END_HOOKS = ("pytest_sessionfinish", "pytest_unconfigure")
_SIZED = (list, dict, set, deque)
_MOST_PARTS = 100
_RERUNS = "pytest_rerunfailures"  # it counts each test's own runs, which `recorder` follows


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
    """Return the sizes of the collections, and the numbers, that the plugins hold. pytest's own are left out."""
    state: dict[str, object] = {}
    for plugin in config.pluginmanager.get_plugins():
        module = plugin if inspect.ismodule(plugin) else inspect.getmodule(type(plugin))
        file, name = kinds.path_of(module), getattr(module, "__name__", "")
        if not file or kinds.is_base(name) or name == _RERUNS:
            continue
        package = name.partition(".")[0]
        place = os.path.relpath(file, config.rootpath) if kinds.is_project(file) else f"the plugin {name}"
        for key, value in _variables(plugin).items():
            state[f"`{key}` in {place}"] = _outline(value, package)
        state[f"the state of {place}"] = [
            _outline(kept, package) for kept in _left_with_pytest(plugin, package, config)
        ]
    return state


def _left_with_pytest(plugin: object, package: str, config: pytest.Config) -> Iterator[object]:
    """Yield what the plugin keeps in the config or the session, under a key of its own, or in an attribute."""
    holders = [config, *filter(None, [config.pluginmanager.get_plugin("session")])]
    members = _variables(plugin if inspect.ismodule(plugin) else type(plugin)).values()
    names = {name for member in members if type(member) is FunctionType for name in member.__code__.co_names}
    for holder in holders:
        yield from (holder.stash.get(key, None) for key in members if type(key) is pytest.StashKey)
        for name, value in _variables(holder).items():
            if _is_made_by(package, value) or (name in names and issubclass(type(value), _SIZED)):
                yield value


def _outline(value: Any, package: str, depth: int = 3) -> object:
    """It goes by types alone, since a lazy object would do its work for any question."""
    if type(value) in (int, bool):
        return value
    if issubclass(type(value), _SIZED):
        parts = (
            list(islice(dict.values(value), _MOST_PARTS)) if issubclass(type(value), dict) and depth else []
        )
        return len(value), [_outline(part, package, depth - 1) for part in parts]
    if _is_made_by(package, value) and depth:
        return [_outline(part, package, depth - 1) for part in _variables(value).values()]
    return None


def _is_made_by(package: str, value: object) -> bool:
    """Say whether it is one of the package's classes, or an instance of one."""
    cls = value if issubclass(type(value), type) else type(value)
    return str(cls.__module__).partition(".")[0] == package


def _variables(owner: Any) -> dict[str, Any]:
    try:
        found = vars(owner) if issubclass(type(owner), type) else object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
    return {name: value for name, value in list(found.items()) if not name.startswith("__")}


def _project_hooks(config: pytest.Config, names: Sequence[str]) -> list[str]:
    return [
        f"`{name}` in {os.path.relpath(kinds.file_of(hook.function), config.rootpath)}"
        for name in names
        for hook in (getattr(config.hook, name).get_hookimpls() if hasattr(config.hook, name) else ())
        if _is_projects(hook.function)
    ]


def _is_projects(function: object) -> bool:
    return kinds.is_project(kinds.file_of(function)) and not kinds.is_base(
        getattr(function, "__module__", "")
    )
