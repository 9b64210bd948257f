"""A pytest plugin that tells the runner what a session has collected."""

from __future__ import annotations

import time
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from ci_lib.linux.channel import Channel
from ci_lib.model.errors import UsageError
from ci_lib.model.protocol import Collecting, Collection, Failing, Task, Test, Uncollected
from ci_lib.worker.plugins import coverage, markers, recorder


class Collector:
    def __init__(self, task: Task, channel: Channel) -> None:
        self._task, self._channel = task, channel
        self._uncollected: list[Uncollected] = []
        self._deselected: list[pytest.Item] = []
        self.items: dict[str, pytest.Item] = {}

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        file = str(collector.path)
        if isinstance(collector, pytest.Session) or collector.nodeid == ".":
            self._channel.send(Collecting())
        elif "::" not in collector.nodeid:
            self._channel.send(Collecting(collector.nodeid, file))
        report = (yield).get_result()
        if not report.passed:
            result = recorder.from_report(report, self._task.rank, time.monotonic())
            self._uncollected.append(Uncollected(collector.nodeid or ".", file, result))
            if report.failed and self._task.rank is not None:
                self._channel.send(Failing(result))  # the other ranks may be waiting for this one

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self) -> None:
        self._channel.send(Collecting())

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected.extend(items)

    def collection(self, session: pytest.Session, error: BaseException | None) -> Collection:
        config = session.config
        tests: list[Test] = []
        misuses = [str(error)] if isinstance(error, pytest.UsageError) and not self._uncollected else []
        for item in session.items:
            try:
                tests.append(self._register(item))
            except UsageError as misuse:
                misuses.append(str(misuse))
        deselected = {item.nodeid: item for item in self._deselected if item.nodeid not in self.items}
        self.items.update(deselected)
        return Collection(
            tuple(tests),
            tuple(deselected),
            tuple(self._uncollected),
            rootdir=str(config.rootpath),
            inifile=str(config.inipath or ""),
            misuse="\n".join(dict.fromkeys(misuses)),
            maxfail=config.getoption("maxfail") or 0,
            coverage=coverage.is_measuring(config),
        )

    def _register(self, item: pytest.Item) -> Test:
        """pytest lets two tests have one id. Here each needs its own, or one would hide the other."""
        test = markers.describe(item)
        name, copies = test.id, 1
        while name in self.items:
            copies += 1
            name = f"{test.id} (copy {copies})"
        self.items[name] = item
        return Test(name, test.file, test.ranks, test.gates, test.reuse, test.timeout)
