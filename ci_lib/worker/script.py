"""Runs a file as `python FILE` does. When it starts `unittest` or pytest, the supervisor names the tests to run."""

from __future__ import annotations

import functools
import os
import sys
import threading
import unittest
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ci_lib.children import ledger
from ci_lib.children.patches import child_processes
from ci_lib.debugging import places, tracebacks
from ci_lib.linux.channel import Channel
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.protocol import (
    Collecting,
    Collection,
    Failing,
    Finished,
    RunTest,
    SessionEnded,
    Task,
    Test,
)
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.model.text import clip, headline
from ci_lib.warm import warm_start
from ci_lib.worker import process_setup, unread_results
from ci_lib.worker.orders import OrderReader, unique_name
from ci_lib.worker.seeding import Seeder

_BAD = (Fate.FAILED, Fate.ERROR)


def run(task: Task, channel: Channel) -> None:
    assert task.script
    file, args = task.script.file, task.script.args
    channel.send(Collecting())
    run_script = warm_start.prepare_script(os.path.relpath(file), args, task.cwd)
    warm_start.on_conflict(functools.partial(process_setup.restart_cold, task, channel, dict(os.environ)))
    warm_start.begin_test(file, task)
    Seeder(task.script.seed)
    child_processes.answer_about_waits()
    _Frameworks(task, channel).take_over()
    with unread_results.failing_the_script():
        run_script()


class _Frameworks:
    def __init__(self, task: Task, channel: Channel) -> None:
        self._task, self._channel, self._pid = task, channel, os.getpid()
        self._is_running = False

    def take_over(self) -> None:
        run_suite = unittest.TestSuite.run

        def run(suite: unittest.TestSuite, result: Any, debug: bool = False) -> Any:
            if not self._is_outermost():
                return run_suite(suite, result, debug)
            try:
                if unread_results.is_bare(result) or _has_own_suites(suite):  # then the file is one case
                    with unread_results.watching(result):
                        return run_suite(suite, result, debug)
                directed = _DirectedSuite(self._task, self._channel, suite, result)
                run_suite(directed, result, debug)
                directed.end()
            finally:
                self._is_running = False
            return result

        unittest.TestSuite.run = run  # type: ignore[method-assign,assignment]
        warm_start.when_loaded("pytest", self._take_over_pytest)

    def _take_over_pytest(self, module: Any) -> None:
        pytest_main = module.main

        @functools.wraps(pytest_main)
        def main(args: Any = None, plugins: Any = None, **options: Any) -> Any:
            if not self._is_outermost():
                return pytest_main(args, plugins, **options)
            from ci_lib.worker.plugins import session

            def with_their_plugins(words: list[str], plugins: list[object], theirs: Any = plugins) -> Any:
                return pytest_main(words, [*plugins, *(theirs or ())], **options)

            words = sys.argv[1:] if args is None else [args] if isinstance(args, os.PathLike) else args
            try:
                return session.run_within_script(
                    self._task, self._channel, list(map(str, words)), with_their_plugins
                )
            finally:
                self._is_running = False

        module.main = main

    def _is_outermost(self) -> bool:
        """A test may run a suite of its own, and so may a child."""
        if (
            self._is_running
            or os.getpid() != self._pid
            or threading.current_thread() is not threading.main_thread()
        ):
            return False
        self._is_running = True
        warm_start.on_conflict(ledger.report_conflict)
        return True


class _DirectedSuite(unittest.TestSuite):
    """`unittest` sets up and tears down classes and modules as it takes the tests from this suite."""

    _cleanup = False

    def __init__(self, task: Task, channel: Channel, suite: unittest.TestSuite, result: Any) -> None:
        super().__init__()
        assert task.script
        self._orders, self._framework_result = OrderReader(task, channel), result
        self._by_name = {unique_name(_name_of(case, task)): case for case in _cases(suite)}
        self._result: RankResult | None = None
        self._blocked: RankResult | None = None  # what came of setting up the class or the module
        self._teardown_errors: list[str] = []
        self._listen()
        self._orders.send(Collection(tuple(Test(name, task.script.file) for name in self._by_name)))

    def __iter__(self) -> Iterator[unittest.TestCase]:
        for order in self._orders:
            if not isinstance(order, RunTest):
                return
            self._result, self._framework_result.shouldStop = None, False
            yield self._by_name[order.test]
            child_processes.poll_children()
            result = (
                self._result
                or self._blocked
                or RankResult(None, Fate.ERROR, "unittest did not call the test")
            )
            self._orders.finish(
                Finished(result, stop="unittest's failfast" if self._framework_result.shouldStop else "")
            )

    def end(self) -> None:
        self._orders.send(SessionEnded(int(bool(self._teardown_errors)), "\n".join(self._teardown_errors)))

    def _listen(self) -> None:
        outcomes = {
            "addSuccess": lambda: RankResult(None, Fate.PASSED),
            "addSkip": lambda reason: RankResult(None, Fate.SKIPPED, headline(str(reason))),
            "addFailure": _failure,
            "addError": _failure,
            "addSubTest": lambda subtest, error: error and _failure(error, f"{subtest}\n"),
            "addExpectedFailure": lambda error: _failure(error, xfail=""),
            "addUnexpectedSuccess": lambda: RankResult(
                None, Fate.PASSED, xfail="expectedFailure", strict=True
            ),
        }
        for name, outcome in outcomes.items():
            add = getattr(type(self._framework_result), name, None)
            if add:
                setattr(self._framework_result, name, functools.partial(self._hear, add, outcome))

    def _hear(self, add: Any, outcome: Any, case: Any, *args: Any) -> None:
        result = outcome(*args)
        if result and not isinstance(
            case, unittest.TestCase
        ):  # it stands for a class's or a module's fixture
            if str(case).startswith("setUp"):
                self._blocked = self._blocked_by(result)
            elif result.fate in _BAD:
                self._teardown_errors.append(f"{case}: {result.detail}")
        elif result and not (self._result and self._result.fate in _BAD):
            self._result = result
            if result.fate in _BAD:
                self._orders.send(Failing(result))
        add(self._framework_result, case, *args)

    @staticmethod
    def _blocked_by(result: RankResult) -> RankResult:
        return replace(result, fate=Fate.ERROR, xfail=None) if result.fate in _BAD else result


def _cases(suite: Any) -> Iterator[unittest.TestCase]:
    for member in suite:
        yield from _cases(member) if isinstance(member, unittest.BaseTestSuite) else [member]


def _has_own_suites(suite: Any) -> bool:
    """A subclass with its own `run` sets things up for its tests, and would be passed by."""
    inner = [member for member in suite if isinstance(member, unittest.BaseTestSuite)]
    return any(type(member).run is not unittest.TestSuite.run or _has_own_suites(member) for member in inner)


def _name_of(case: Any, task: Task) -> str:
    """Return the test's name as pytest would give it."""
    assert task.script
    parts = (type(case).__name__, getattr(case, "_testMethodName", None) or str(case))
    return "::".join((os.path.relpath(task.script.file, task.root), *parts))


def _failure(error: Any, title: str = "", xfail: str | None = None) -> RankResult:
    detail, place = clip(title + tracebacks.format_exception(error[1]), 16_000), places.of_exception(error[1])
    message = headline(f"{error[0].__name__}: {error[1]}")
    return RankResult(None, Fate.FAILED, message, detail, at=monotonic(), xfail=xfail, place=place)
