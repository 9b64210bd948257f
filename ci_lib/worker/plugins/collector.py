"""A pytest plugin that tells the supervisor what a session has collected, and keeps a session to some files."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ci_lib.imports import kinds
from ci_lib.linux import clock
from ci_lib.linux.channel import Channel
from ci_lib.model.batches import is_within
from ci_lib.model.errors import UsageError
from ci_lib.model.ipc.protocol import Collecting, Collection, Failing, Session, Test, Uncollected
from ci_lib.worker.orders import unique_name
from ci_lib.worker.plugins import coverage, markers, recorder, timeouts


class Collector:
    def __init__(self, session: Session, rank: int | None, channel: Channel) -> None:
        self._session, self._rank, self._channel = session, rank, channel
        self._needed = {str(place) for file in session.files for place in (Path(file), *Path(file).parents)}
        self._uncollected: list[Uncollected] = []
        self._made: list[pytest.Item] = []
        self._files: dict[str, None] = {}
        self.items: dict[str, pytest.Item] = {}

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, None]:
        """pytest has read all the arguments by now, so their conftests and options are those of the whole."""
        session.config.args[:] = filter(self._may_hold_a_file, session.config.args)
        sys.path += (entry for entry in self._session.path if entry not in sys.path)
        yield

    def _may_hold_a_file(self, argument: str) -> bool:
        path = os.path.abspath(argument.partition("::")[0])
        if self._needed:
            return path in self._needed or not os.path.exists(path)
        return path not in self._session.ignored

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        is_needed = not self._needed or str(collection_path) in self._needed
        return None if is_needed or collection_path.name == "__init__.py" else True

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, None]:
        file, began = str(collector.path), clock.monotonic()
        if isinstance(collector, pytest.Session) or collector.nodeid == ".":
            self._channel.send(Collecting())
        elif "::" not in collector.nodeid:
            self._channel.send(Collecting(collector.nodeid, file, began))
        report = (yield).get_result()
        if isinstance(collector, pytest.Session):
            self._pass_over_uncollected_ids(collector)
        if type(collector) is pytest.Module and report.passed:
            self._files[file] = None
        if not report.passed:
            result = recorder.from_report(report, self._rank, clock.monotonic())
            self._uncollected.append(Uncollected(collector.nodeid or ".", file, result, began))
            if report.failed and self._rank is not None:
                self._channel.send(Failing(result))  # the other ranks may be waiting for this one

    def _pass_over_uncollected_ids(self, session: pytest.Session) -> None:
        """pytest would collect nothing at all. The file that failed or skipped has a case of its own."""
        names = [problem.file + "".join(problem.id.partition("::")[1:]) for problem in self._uncollected]
        missing = getattr(session, "_notfound", [])
        missing[:] = [entry for entry in missing if not any(is_within(entry[0], name) for name in names)]

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._made.append(item)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._made.extend(items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self) -> None:
        self._channel.send(Collecting())

    def collection(self, session: pytest.Session, error: BaseException | None) -> Collection:
        config = session.config
        tests: list[Test] = []
        misuses = [str(error)] if isinstance(error, pytest.UsageError) else []
        misuses += _own_loops(session)
        for item in session.items:
            try:
                tests.append(self._register(item))
            except UsageError as misuse:
                misuses.append(str(misuse))
        dropped = {item.nodeid: item for item in self._made if item.nodeid not in self.items}
        self.items.update(dropped)
        return Collection(
            tuple(tests),
            tuple(map(self._describe_dropped, dropped.values())),
            tuple(self._uncollected),
            tuple(self._files),
            rootdir=str(config.rootpath),
            inifile=str(config.inipath or ""),
            misuse="\n".join(dict.fromkeys(misuses)),
            timeout=timeouts.of_unmarked_tests(config),
            coverage=coverage.is_measuring(config),
            measures_libraries=coverage.measures_libraries(config),
        )

    def _describe_dropped(self, item: pytest.Item) -> Test:
        try:
            return markers.describe(item)
        except UsageError:
            return Test(item.nodeid, str(item.path))

    def _register(self, item: pytest.Item) -> Test:
        test = markers.describe(item)
        name = unique_name(test.id)
        self.items[name] = item
        return test if name == test.id else replace(test, id=name)


class _NoTestMayRun:
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self) -> None:
        raise _RunsTests

    pytest_runtest_setup = pytest_runtest_protocol


class _RunsTests(pytest.exit.Exception):  # type: ignore[misc,name-defined]
    """pytest lets only this kind through."""


def _leaves_the_tests_to_us(hook: Any, session: pytest.Session) -> bool:
    """Call the hook, as pytest would before its own loop."""
    plugins, guard = session.config.pluginmanager, _NoTestMayRun()
    plugins.register(guard)
    try:
        return hook.function(*[session] * len(hook.argnames)) is None
    except _RunsTests:
        return False
    finally:
        plugins.unregister(guard)


def _own_loops(session: pytest.Session) -> Iterator[str]:
    """A hook that runs the tests may repeat, choose or judge them, so a run without it would be another run."""
    for hook in reversed(session.config.hook.pytest_runtestloop.get_hookimpls()):
        is_wrapper = hook.hookwrapper or getattr(hook, "wrapper", False)
        is_theirs = not is_wrapper and not kinds.is_base(getattr(hook.function, "__module__", ""))
        if is_theirs and not _leaves_the_tests_to_us(hook, session):
            file = kinds.file_of(hook.function)
            remedy = "Make it a wrapper" if kinds.is_project(file) else f"Pass `-- -p no:{hook.plugin_name}`"
            yield (
                f"ci-lib cannot honour `pytest_runtestloop` in {file}, since it runs the tests itself. "
                f"{remedy}, or run pytest as a suite's `command`."
            )
