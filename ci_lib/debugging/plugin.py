"""A pytest plugin that finds a failure's place, folds its traceback, and serves pytest's options for debugging."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import pytest

from ci_lib.debugging import places, stops, terminal, tracebacks
from ci_lib.imports import kinds
from ci_lib.model.showing import Showing

_PLACE = "ci_lib_place"
_USUAL_RECAP = "fE"


def place_of(report: Any) -> str:
    """A report on a collection has its call, for as long as pytest's hooks work on it."""
    raised = getattr(getattr(report, "call", None), "excinfo", None)
    return places.of_exception(raised.value) if raised else str(getattr(report, _PLACE, ""))


def showing(config: pytest.Config, parser: pytest.Parser, args: Sequence[str]) -> Showing:
    """`args` are the user's own. Ours, which follow them, have overruled some in `config`."""
    option, asked = vars(config.option), vars(parser.parse_known_args(list(args)))
    recap = option.get("reportchars", _USUAL_RECAP)
    if option.get("no_summary"):
        recap = ""
    elif recap == _USUAL_RECAP:
        recap = Showing.recap
    else:  # pytest has resolved the letters that stand for several
        recap = getattr(config.pluginmanager.get_plugin("terminalreporter"), "reportchars", recap)
    return Showing(
        option.get("verbose", 0),
        option.get("tbstyle", Showing.tracebacks),
        option.get("showcapture", Showing.capture),
        recap,
        is_live=asked.get("capture") in ("no", "tee-sys") or _live_log_handler(config) is not None,
        has_colour=asked.get("color") != "no",
    )


class Failures:
    """This pytest plugin takes part in every report on a failure."""

    def __init__(self) -> None:
        self._stop = contextlib.ExitStack()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, None]:
        self._stop.close()
        # From pytest 7.4, this chooses the frames of each exception in a chain, unless --full-trace is given.
        if call.excinfo or hasattr(item, "addFailure"):
            if hasattr(item, "_traceback_filter") and "_traceback_filter" not in vars(item):
                vars(item)["_traceback_filter"] = functools.partial(_folded, item._traceback_filter, item)
        outcome = yield
        if outcome.excinfo or not call.excinfo:
            return
        report, option = outcome.get_result(), vars(item.config.option)
        if not report.skipped or hasattr(report, "wasxfail"):
            setattr(report, _PLACE, places.of_exception(call.excinfo.value))
        if option.get("showcapture", "all") not in ("all", "log"):
            report.sections = [section for section in report.sections if " log " not in section[0]]
        if report.failed and option.get("usepdb") and terminal.is_lent():
            # From now on, or the peers might be stopped before pdb has started.
            self._stop.enter_context(stops.stopped())

    @pytest.hookimpl(hookwrapper=True)
    def pytest_exception_interact(self, node: pytest.Item, report: Any) -> Iterator[None]:
        with self._stop:
            if vars(node.config.option).get("usepdb") and _is_silenced(node.config) and terminal.may_stop():
                self._stop.enter_context(terminal.borrowed())
                print(report.longreprtext)
            yield

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        if (handler := _live_log_handler(session.config)) and _is_silenced(session.config):
            handler.stream = _LiveLog()


class NoTimers:
    """This pytest plugin keeps pytest-timeout from ending the ranks that wait for a debugged one."""

    @pytest.hookimpl(tryfirst=True, optionalhook=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True


class _LiveLog:
    """It stands for pytest's terminal, which leads nowhere, and writes to the process's own log."""

    def write(self, text: str, **_markup: bool) -> None:
        if text.strip():
            print(text, end="", file=sys.__stderr__, flush=True)

    def section(self, *_title: object, **_style: object) -> None:
        pass

    def flush(self) -> None:
        pass


def _live_log_handler(config: pytest.Config) -> Any:
    handler = getattr(config.pluginmanager.get_plugin("logging-plugin"), "log_cli_handler", None)
    return handler if vars(config.option).get("log_cli_level") and hasattr(handler, "stream") else None


def _is_silenced(config: pytest.Config) -> bool:
    """A process that has the terminal for all its life shows pytest's own output there."""
    reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
    return getattr(getattr(getattr(reporter, "_tw", None), "_file", None), "name", "") == "/dev/null"


def _folded(choose: Callable[[Any], Any], item: pytest.Item, raised: Any) -> Any:
    """Only the user's functions are shown whole. A library's would push the cause off the screen."""
    chosen, shortens = choose(raised), vars(item.config.option).get("tbstyle") == "auto"
    if isinstance(raised.value, pytest.fail.Exception) and not raised.value.pytrace:
        return chosen  # only its message is shown
    entries = []
    for entry in chosen:
        file = str(entry.path)
        if file == str(item.path) or kinds.is_users(file):
            entries.append(entry)
        elif not tracebacks.is_folded(file) or (not entries and entry is chosen[-1]):
            entries.append(entry.with_repr_style("short") if shortens else entry)
    return type(chosen)(entries)
