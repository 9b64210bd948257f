"""A pytest plugin that turns off what the supervisor does instead, and says which flags that overrules."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

import pytest

from ci_lib.debugging import plugin as debugging
from ci_lib.debugging import terminal
from ci_lib.model.ipc.protocol import Task
from ci_lib.model.showing import Showing
from ci_lib.worker.plugins import properties, xdist_each

# Output goes straight to the log, where it outlives a crash.
OUR_ARGS = ("-p", "no:ci_lib", "--capture=no", "--color=no")
# With any of these, pytest shows something and runs no test.
_LISTINGS = (
    *("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test"),
    *("markers", "cacheshow", "help", "version"),
)
_CHOICES_BY_HISTORY = (
    "lf",
    "failedfirst",
    "newfirst",
    "stepwise",
    "stepwise_skip",
    "stepwise_reset",
    "cacheclear",
)


class Options:
    def __init__(self, task: Task, unless_listing: Sequence[object] = ()) -> None:
        """`unless_listing` are the plugins to add if the session is to run tests."""
        self._task, self._plugins = task, unless_listing
        self.notices: list[str] = []
        self.is_listing = False
        self.maxfail = 0
        self.xdist_specs: list[str] = []

    def pytest_addoption(self, parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
        """`-p no:capture` takes away an option that we pass."""
        for plugin, flag in (("capture", "--capture"), ("terminal", "--color")):
            if pluginmanager.is_blocked(plugin):
                parser.addoption(flag)

    def pytest_load_initial_conftests(self, parser: pytest.Parser, args: list[str]) -> None:
        """`args` also holds `addopts`."""
        self._parser, self._users_args = parser, args[: -len(OUR_ARGS)]

    def showing(self, config: pytest.Config) -> Showing:
        return debugging.showing(config, self._parser, self._users_args)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        option, session = config.option, self._task.session
        self.is_listing = any(getattr(option, name, False) for name in _LISTINGS)
        if getattr(option, "looponfail", False):
            raise pytest.UsageError("ci-lib cannot honour --looponfail. Remove it.")
        self.xdist_specs = xdist_each.specs(option)
        self.notices += self._overruled(config)
        self.maxfail = option.maxfail or 0
        option.numprocesses, option.dist, option.tx, option.distload, option.xmlpath = (
            0,
            "no",
            [],
            False,
            None,
        )
        option.basetemp = None  # every session would empty it; each gang has a TMPDIR of its own
        if not self.is_listing:
            option.maxfail = 0
            for plugin in self._plugins:
                config.pluginmanager.register(plugin)
            if config.pluginmanager.has_plugin("junitxml"):
                config.pluginmanager.register(properties)
        if session and not session.is_first:
            vars(option).update(dict.fromkeys(_CHOICES_BY_HISTORY, False))
            option.log_file_mode = "a"  # the first session has emptied the file of --log-file
        if session and session.worker_input:
            xdist_each.become_worker(config, json.loads(session.worker_input))
        if self._task.has_terminal:
            option.no_header = option.no_summary = True  # the supervisor sums up
        elif not (self._task.debug and self._task.debug.is_for_any_rank):
            option.usepdb = option.trace = False
        if self._task.debug:
            config.pluginmanager.register(debugging.NoTimers())
        yield

    def _overruled(self, config: pytest.Config) -> Iterator[str]:
        option: Any = config.option
        is_spread = getattr(option, "numprocesses", 0) or getattr(option, "tx", [])
        if is_spread and not self.xdist_specs:
            yield "xdist's workers are not started. To run files side by side, give ci-lib --jobs auto."
        if getattr(option, "xmlpath", None):
            yield f"pytest's --junitxml is not written. ci-lib's own --junit {option.xmlpath} writes that file."
        if getattr(option, "basetemp", None):
            yield "pytest's --basetemp is not used: each file's processes have a TMPDIR of their own."
        if (getattr(option, "usepdb", False) or getattr(option, "trace", False)) and not terminal.is_lent():
            yield "pytest's debugger has no terminal. Give ci-lib --debug-rank."
