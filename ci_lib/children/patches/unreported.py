"""Writes to the ledger the exceptions that a process lives through, although nothing has handled them.

Every watched process imports this, so the ledger is imported only when there is something to write.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from types import ModuleType

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

__hypothesistracebackhide__ = True


def watch_threads(module: ModuleType) -> None:
    """Report the exceptions of threads from below `threading.excepthook`, which pytest and the tests replace."""
    make = module._make_invoke_excepthook

    def make_watched() -> Any:
        invoke = make()

        def report_and_invoke(thread: Any) -> None:
            error = sys.exc_info()[1]
            if error is not None and not (isinstance(error, SystemExit) and not error.code):
                _report(error, thread.name or "?")
            invoke(thread)

        return report_and_invoke

    vars(module)["_make_invoke_excepthook"] = make_watched


def watch_examples(module: ModuleType) -> None:
    """hypothesis reports a failing example only after it has run many more, which its rank's peers do not."""
    state, errors = module.StateForActualGivenExecution, sys.modules["hypothesis.errors"]
    execute = state.execute_once

    @functools.wraps(execute)
    def watched_execute(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            return execute(self, *args, **kwargs)
        except BaseException as error:
            is_failure = isinstance(error, Exception) or type(error).__name__ == "Failed"  # pytest's
            is_signal = isinstance(error, errors.HypothesisException)  # as from `assume`
            if is_failure and not is_signal and not hasattr(self, "_ci_lib_has_failed"):
                self._ci_lib_has_failed = True
                _report(error)
            raise

    state.execute_once = watched_execute


def _report(error: BaseException, thread: str = "") -> None:
    with contextlib.suppress(Exception):  # the test may have mocked anything, and Python may be shutting down
        from ci_lib.children import ledger

        ledger.report_survived(error, thread)
