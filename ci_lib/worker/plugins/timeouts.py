"""pytest-timeout's marker, in all its forms, whether or not that plugin is installed."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator

import pytest

from ci_lib.model.ipc.protocol import RestartClock

# Where the plugin is installed it goes first, since it can fail a test and keep its process.
_PLUGINS_TURN = 5.0


def of_whole_test(item: pytest.Item, marks: Iterable[pytest.Mark], is_marked: bool) -> float | None:
    """Return None if the marker sets no limit for the test with its fixtures, and 0 if it lifts the limit."""
    seconds, is_for_call = _setting(marks)
    if seconds is None or (is_for_call and seconds):
        return None
    return seconds + _PLUGINS_TURN if seconds and _has_plugin(item.config) and not is_marked else seconds


def of_unmarked_tests(config: pytest.Config) -> float:
    if not _has_plugin(config):
        return 0.0
    given = (config.getoption("timeout", None), os.environ.get("PYTEST_TIMEOUT"), config.getini("timeout"))
    seconds = _seconds(next((value for value in given if value not in (None, "")), None))
    return seconds + _PLUGINS_TURN if seconds else 0.0


class CallOnly:
    """This pytest plugin serves `func_only=True`, whose limit is for the test's function, and not for its fixtures."""

    def __init__(self, send: Callable[[RestartClock], None]) -> None:
        self._send = send

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Iterator[None]:
        seconds, is_for_call = _setting(item.iter_markers("timeout"))
        if seconds and is_for_call:
            self._send(RestartClock(seconds + _PLUGINS_TURN if _has_plugin(item.config) else seconds))
        yield
        if seconds and is_for_call:
            self._send(RestartClock())


def _setting(marks: Iterable[pytest.Mark]) -> tuple[float | None, bool]:
    mark = next((mark for mark in marks if mark.name == "timeout"), None)
    if mark is None:
        return None, False
    given = {**dict(zip(("timeout", "method", "func_only"), mark.args)), **mark.kwargs}
    return _seconds(given.get("timeout", given.get("seconds"))), bool(given.get("func_only"))


def _seconds(value: object) -> float | None:
    with contextlib.suppress(TypeError, ValueError):
        seconds = float(value)  # type: ignore[arg-type]
        return seconds if 0 < seconds < math.inf else 0.0
    return None


def _has_plugin(config: pytest.Config) -> bool:
    """Its hook's name alone shows nothing, since other plugins implement that in case it is there."""
    return (
        hasattr(config.hook, "pytest_timeout_set_timer") and config.hook.pytest_timeout_set_timer.has_spec()
    )
