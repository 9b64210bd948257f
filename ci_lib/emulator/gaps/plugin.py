"""A pytest plugin. An import or a cached fixture runs once, so it records their gaps again for each test."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any

import pytest

from ci_lib.emulator.gaps import NotEmulated, record
from ci_lib.emulator.gaps.reader import GapLog
from ci_lib.emulator.gaps.rules import Gap, Gaps
from ci_lib.linux import clock, gang_env


class SharedGaps:
    def __init__(self) -> None:
        self._log = GapLog(gang_env.gang())
        self._collecting: list[pytest.Collector] = []
        self._of_collectors: dict[object, list[Gap]] = {}  # None stands for plugins and the first conftests
        self._of_fixtures: dict[Any, Gaps] = {}  # while their values are cached
        self._has_begun: pytest.Item | None = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        self._charge_collector()
        self._collecting.append(collector)
        yield
        self._charge_collector()
        self._collecting.pop()

    def pytest_collection_finish(self) -> None:
        self._charge_collector()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        began = clock.monotonic()
        yield
        if fixturedef.scope != "function" and (gaps := self._own_log().since(began)):
            self._of_fixtures[fixturedef] = gaps

    def pytest_fixture_post_finalizer(self, fixturedef: Any) -> None:
        self._of_fixtures.pop(fixturedef, None)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """This runs after the skip markers have been read, and before any fixture."""
        self._has_begun = item
        if gaps := [gap for node in (None, *item.listchain()) for gap in self._of_collectors.get(node, ())]:
            _record_again(gaps)
            pytest.skip(f"not emulated: {gaps[0].name}")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, None]:
        """Only now is it known which values the test has got from the cache, and which were made anew."""
        if item is self._has_begun and call.when != "teardown":
            # The request also knows the fixtures that the test has asked for while it ran.
            names = getattr(getattr(item, "_request", None) or item, "fixturenames", ())
            for fixture, gaps in self._of_fixtures.items():
                _record_again(gaps if fixture.argname in names else ())
            if call.excinfo and isinstance(error := call.excinfo.value, NotEmulated):  # it may be a kept one
                record(error.name, error.at)
        yield

    def _charge_collector(self) -> None:
        collector = self._collecting[-1] if self._collecting else None
        if gaps := self._log.take():
            self._of_collectors.setdefault(collector, []).extend(gaps)

    def _own_log(self) -> GapLog:
        """A fork of this session is in another gang."""
        if self._log.gang != gang_env.gang():
            self._log = GapLog(gang_env.gang())
        return self._log


def _record_again(gaps: Iterable[Gap]) -> None:
    for gap in {gap.name: gap for gap in gaps}.values():
        record(gap.name, gap.at)
