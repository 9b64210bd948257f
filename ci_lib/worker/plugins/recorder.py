"""Runs one pytest item, and sums its reports up as one `RankResult`."""

from __future__ import annotations

import contextlib
import unittest
import warnings
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import pytest

from ci_lib.children import ledger
from ci_lib.debugging import places, tracebacks
from ci_lib.debugging.plugin import place_of
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.protocol import Discarded, Failing, Message, Raising
from ci_lib.model.results.records import Fate, Phase, RankResult
from ci_lib.model.text import clip, headline
from ci_lib.worker.plugins import markers, session_end

_DETAIL_LIMIT, _WARNING_LIMIT, _MOST_WARNINGS = 16_000, 4000, 20
_NO_FAILURES = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)
_BAD = (Fate.FAILED, Fate.ERROR)
_PHASES = {"collect": Phase.IMPORT, "setup": Phase.SETUP, "teardown": Phase.TEARDOWN}


def from_report(report: Any, rank: int | None, at: float = 0.0) -> RankResult:
    """Return the result of one phase of a test, or of the collection of a file."""
    xfail = getattr(report, "wasxfail", None)
    if report.passed:
        return RankResult(rank, Fate.PASSED, at=at, xfail=xfail)
    if report.skipped and xfail is None:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else str(report.longrepr)
        return RankResult(rank, Fate.SKIPPED, headline(reason.removeprefix("Skipped: ")), at=at)
    detail = report.longreprtext
    # Whether a pass was unexpected is for the joint verdict to say: another rank may have failed.
    for mark in ("[XPASS(strict)]", "Unexpected success"):
        if detail.startswith(mark):
            return RankResult(rank, Fate.PASSED, at=at, xfail=detail.removeprefix(mark).strip(), strict=True)
    crash = getattr(report.longrepr, "reprcrash", None)
    errors = [line[1:] for line in detail.splitlines() if line.startswith("E ")]
    message = headline(crash.message if crash else errors[0] if errors else detail)
    if hasattr(report, "context"):
        subtest = headline(f"in subtest {report.head_line.removeprefix(report.location[2]).strip()}")
        message, detail = f"{message}, {subtest}", f"{subtest}:\n{detail}"
    logged = "".join(f"\n--- {title} ---\n{text}" for title, text in report.sections if " log " in title)
    fate = Fate.FAILED if report.when == "call" else Fate.ERROR
    detail = clip(detail, _DETAIL_LIMIT) + clip(logged, 4000)
    phase = _PHASES.get(report.when, Phase.TEST)
    return RankResult(rank, fate, message, detail, at=at, xfail=xfail, phase=phase, place=place_of(report))


def combine(earlier: RankResult | None, later: RankResult) -> RankResult:
    """The first failure leads, unless it was expected and the next is not."""
    if earlier and earlier.strict and later.xfail is not None:  # its xfail covers the teardown, not the pass
        return earlier
    if earlier is None or earlier.fate is Fate.PASSED:
        return later if later.fate is not Fate.PASSED or earlier is None or earlier.xfail is None else earlier
    if later.fate not in _BAD:
        return earlier
    if earlier.fate not in _BAD or (earlier.xfail is not None and later.xfail is None):
        return later
    return replace(earlier, detail=clip(f"{earlier.detail}\n\nand then:\n{later.detail}", 2 * _DETAIL_LIMIT))


def _from_exception(error: BaseException, rank: int | None, when: str) -> RankResult:
    """Return a result quickly, by showing no values in the traceback."""
    at, message, detail, first, first_place = monotonic(), type(error).__name__, "", "", ""
    with contextlib.suppress(Exception):  # its `__str__` may raise, and the test may have mocked anything
        message = headline(f"{message}: {error}")
        detail = clip(tracebacks.format_exception(error), _DETAIL_LIMIT)
        first, first_place = ledger.first_error(error)
    fate, phase = Fate.FAILED if when == "call" else Fate.ERROR, _PHASES.get(when, Phase.TEST)
    result = RankResult(rank, fate, message, detail, at=at, phase=phase, place=places.of_exception(error))
    is_waiting = ledger.ends_in_failed_wait(error)
    return replace(result, is_waiting=is_waiting, first_error=first, first_place=first_place)


def _reruns_of(item: pytest.Item) -> int:
    """Return the number of reruns, as the usual plugins spell it. Any other plugin gets one rerun."""
    mark, option = item.get_closest_marker("flaky"), vars(item.config.option)
    marked = {**dict(zip(["reruns"], mark.args)), **mark.kwargs} if mark else {}
    counts = [source.get(name) for source in (marked, option) for name in ("reruns", "retries")]
    with contextlib.suppress(ValueError):  # no plugin has that key
        counts.append(item.config.getini("reruns"))
    return next((int(str(count)) for count in counts if str(count).isdecimal() and int(str(count))), 1)


def _reruns_any_error(item: pytest.Item) -> bool:
    """Say whether pytest-rerunfailures would rerun the test after any error."""
    mark, option = item.get_closest_marker("flaky"), vars(item.config.option)
    settings = {**option, **(mark.kwargs if mark else {})}
    is_filtered = any(map(settings.get, ("only_rerun", "rerun_except"))) or "condition" in settings
    is_wanted = settings.get("reruns") or (mark and "reruns" not in mark.kwargs and mark.args != (0,))
    return "reruns" in option and bool(is_wanted) and not is_filtered


class _Rerun(pytest.exit.Exception):  # type: ignore[misc,name-defined]
    """It stops a plugin from running a test again on one rank alone. pytest lets only this kind through."""


class Recorder:
    """This is a pytest plugin. `tell` hears of a failure before the teardown, which may hang."""

    def __init__(self, tell: Callable[[Message], None]) -> None:
        self._tell = tell
        self._unlogged: RankResult | None = None  # a failure that no report has made final
        self._has_gang = False
        self.reruns = 0  # that a plugin wants for the whole gang
        self._rank: int | None = None
        self._result: RankResult | None = None
        self._ran = False
        self._at = 0.0
        self._raised: RankResult | None = None  # the exception that is being reported
        self._warnings: dict[str, None] = {}
        self.stop = ""  # why pytest would run no further test

    def run(self, item: pytest.Item, following: pytest.Item | None, rank: int | None) -> RankResult:
        self.begin(item, rank)
        self._has_gang = rank is not None
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if markers.WORLD in item.stash:
                self._collect_garbage(item.config, is_last=following is None)
        except _Rerun:
            self.reruns = _reruns_of(item)
        except (pytest.exit.Exception, KeyboardInterrupt) as error:
            if rank is not None and getattr(error, "returncode", None) == 0:
                raise  # one rank cannot declare the run a success, so this is an early exit like any other
            is_exit = isinstance(error, pytest.exit.Exception)
            self.stop = headline(f"pytest.exit: {error}") if is_exit else "KeyboardInterrupt"
            fate = Fate.SKIPPED if getattr(error, "returncode", None) == 0 else Fate.ERROR
            detail = str(pytest.ExceptionInfo.from_current().getrepr(style="short", tbfilter=True))
            if fate is Fate.ERROR or not self._ran:
                self._result = combine(
                    self._result, RankResult(rank, fate, self.stop, detail, at=monotonic())
                )
        if why := item.session.shouldstop or item.session.shouldfail:
            self.stop = self.stop or f"a plugin stopped the session: {why}"
        return self.end()

    def _collect_garbage(self, config: pytest.Config, is_last: bool) -> None:
        """pytest does so when its session ends, which on a marked test's rank it may never do."""
        if is_last or any(action == "error" for action, *_ in warnings.filters):
            try:
                session_end.raise_late_warnings(config)
            except Exception as error:
                self._result = combine(self._result, _from_exception(error, self._rank, "teardown"))

    def take_warnings(self) -> tuple[str, ...]:
        taken, self._warnings = self._warnings, {}
        return tuple(taken)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage) -> None:
        if len(self._warnings) < _MOST_WARNINGS:
            warning = warning_message
            text = f"{warning.filename}:{warning.lineno}: {warning.category.__name__}: {warning.message}"
            self._warnings[clip(text.strip(), _WARNING_LIMIT)] = None

    def begin(self, item: pytest.Item, rank: int | None) -> None:
        self._rank, self._result, self._ran, self._unlogged, self.reruns = rank, None, False, None, 0
        if hasattr(item, "addFailure") and not item.get_closest_marker("xfail"):
            self._listen_to_unittest(item)

    def end(self) -> RankResult:
        if self._result is None or (self._result.fate is Fate.PASSED and not self._ran):
            return RankResult(self._rank, Fate.ERROR, "pytest did not call the test", at=monotonic())
        return self._result

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, None]:
        self._at = monotonic()  # formatting a traceback takes long enough to change who was first
        earlier, error = self._unlogged, call.excinfo.value if call.excinfo else None
        has_raised = error is not None and not isinstance(error, _NO_FAILURES) and not earlier
        self._raised = None
        if error is not None and has_raised:
            self._unlogged = self._raised = _from_exception(error, self._rank, call.when)
            reruns = _reruns_of(item) if self._has_gang and _reruns_any_error(item) else 0
            self._tell(Raising(self._unlogged, bool(item.get_closest_marker("xfail")), reruns))
        outcome = yield
        if not earlier and not outcome.excinfo:
            report = outcome.get_result()
            self._unlogged = from_report(report, self._rank, self._at) if report.failed else None
            if has_raised and not report.failed:
                self._tell(Raising())

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._discard()  # some plugins run a test again without a word

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.outcome == "rerun":
            self._unlogged = self._unlogged or from_report(report, self._rank, self._at)
            self._discard()
            return
        if hasattr(report, "context") and not report.failed:  # a subtest, which can only spoil its test
            return
        self._ran = self._ran or report.when == "call"
        result = from_report(report, self._rank, self._at or monotonic())
        if result.fate in _BAD and (raised := self._raised):
            result = replace(
                result,
                is_waiting=raised.is_waiting,
                first_error=raised.first_error,
                first_place=raised.first_place,
            )
        self._result = combine(self._result, result)
        if self._unlogged and self._unlogged.phase is _PHASES.get(report.when, Phase.TEST):
            self._unlogged = None
            if result.fate not in _BAD:
                self._tell(Raising())
        if result.fate in _BAD:
            self._tell(Failing(self._result))

    def _discard(self) -> None:
        failure, self._unlogged = self._unlogged, None
        if failure is None or failure.fate not in _BAD:
            return
        self._result = failure if self._has_gang else None
        if self._has_gang:
            raise _Rerun("the whole gang runs the test again")
        self._tell(Discarded(failure, monotonic()))

    def _listen_to_unittest(self, item: Any) -> None:
        """Under `unittest`, `tearDown` runs before pytest reports anything."""

        def listening(add: Any) -> Any:
            def listen(case: object, error: Any) -> None:
                if not isinstance(error[1], _NO_FAILURES):
                    self._tell(Failing(_from_exception(error[1], self._rank, "call")))
                add(case, error)

            return listen

        item.addFailure, item.addError = listening(item.addFailure), listening(item.addError)
