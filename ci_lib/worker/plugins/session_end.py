"""A pytest plugin for the end of a session: what its last hooks say, and whether they change its exit status."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pytest
from _pytest.config import create_terminal_writer

from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.text import clip

# They write pytest's cache, and must hear of every test to do it right.
_CACHE_PLUGINS = ("lfplugin", "nfplugin", "stepwiseplugin")
# From pytest 8.4: a plugin, the key of its queue, and the function that turns that into warnings.
_LATE_WARNINGS = (
    ("_pytest.unraisableexception", "unraisable_exceptions", "collect_unraisable"),
    ("_pytest.threadexception", "thread_exceptions", "collect_thread_exception"),
)


class SessionEnd:
    def __init__(self, has_terminal: bool) -> None:
        self._has_terminal = has_terminal
        self._said = io.StringIO()
        self._status_of_tests: int | None = None
        self._has_seen_failure = False

    def is_explained(self, status: int) -> bool:
        """Say whether the verdicts already tell all that this exit status does."""
        return status == self._status_of_tests and (self._has_seen_failure or status == pytest.ExitCode.OK)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_seen_failure |= report.failed

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._has_seen_failure |= report.failed

    @property
    def said(self) -> str:
        return clip(self._said.getvalue().strip(), 16_000)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        reporter: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        if reporter and not self._has_terminal:
            reporter._tw = create_terminal_writer(session.config, open(os.devnull, "w"))  # noqa: SIM115

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        is_exit = isinstance(excinfo.value, pytest.exit.Exception)
        print(f"pytest.exit: {excinfo.value}" if is_exit else excinfo.exconly(), file=sys.stderr)

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr)

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Iterator[None]:
        self._status_of_tests = int(exitstatus)
        if exitstatus and (why := session.shouldfail or session.shouldstop) and not self._has_seen_failure:
            print(why, file=self._said)
        with self._listening(session.config):
            yield

    @pytest.hookimpl(hookwrapper=True, trylast=True, optionalhook=True)
    def pytest_terminal_summary(self, config: pytest.Config) -> Iterator[None]:
        """This hook is innermost, so pytest's own account of the failures is left out."""
        with self._listening(config):
            yield

    @contextlib.contextmanager
    def _listening(self, config: pytest.Config) -> Iterator[None]:
        reporter: Any = config.pluginmanager.get_plugin("terminalreporter")
        if reporter is None or self._has_terminal:
            yield
            return
        silent, reporter._tw = reporter._tw, create_terminal_writer(config, self._said)
        try:
            with contextlib.redirect_stdout(self._said):
                yield
        finally:
            reporter._tw = silent


def leave_the_cache_alone(config: pytest.Config) -> None:
    for name in _CACHE_PLUGINS:
        if config.pluginmanager.has_plugin(name):
            config.pluginmanager.unregister(name=name)


def last_failed_file(config: pytest.Config) -> str:
    if not hasattr(config, "cache"):
        return ""
    folder = config.rootpath / os.path.expandvars(os.path.expanduser(config.getini("cache_dir")))
    if not folder.exists():
        config.cache.set("cache/nodeids", [])  # pytest makes the folder, with its .gitignore
    return str(folder / "v/cache/lastfailed")


def raise_late_warnings(config: pytest.Config) -> None:
    """An object in a cycle is destroyed only now, and pytest would print its destructor's exception itself."""
    gc.collect()
    for name, queue, collect in _LATE_WARNINGS:
        plugin: Any = sys.modules.get(name)
        if not config.stash.get(getattr(plugin, queue, None), None):  # type: ignore[arg-type]
            continue
        with warnings.catch_warnings(record=True) as caught:
            getattr(plugin, collect)(config)
        for warning in caught:
            arguments = {"warning_message": warning, "when": "runtest", "nodeid": "", "location": None}
            config.hook.pytest_warning_recorded.call_historic(kwargs=arguments)


def replay(verdicts: Iterable[Verdict], items: Mapping[str, pytest.Item]) -> None:
    """Tell the session's plugins of tests that ran elsewhere, as xdist tells its controller's."""
    for verdict in (verdict for verdict in verdicts if verdict.test in items):
        item = items[verdict.test]
        item.user_properties[:] = {**dict(item.user_properties), **verdict.properties}.items()
        for phase in ("setup", "call", "teardown"):
            call = pytest.CallInfo.from_call(lambda: None, phase)
            report: Any = pytest.TestReport.from_item_and_call(item, call)
            if phase == "call":
                report.duration = verdict.seconds
                if verdict.outcome.is_bad:
                    report.outcome, report.longrepr = "failed", verdict.message
                elif verdict.outcome is not Outcome.PASSED:
                    report.outcome = "skipped"
                    report.longrepr = (str(item.path), (item.location[1] or 0) + 1, verdict.message)
                if verdict.outcome is Outcome.XFAILED:
                    report.wasxfail = verdict.message
            item.ihook.pytest_runtest_logreport(report=report)
