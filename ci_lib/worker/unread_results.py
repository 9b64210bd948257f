"""Fails a script whose tests ran out of our sight and failed, unless it has looked at their result."""

from __future__ import annotations

import contextlib
import sys
import unittest
from collections.abc import Iterator
from typing import Any

_unread: dict[object, list[str]] = {}  # tracebacks, by their result


class _Unread(unittest.TestResult):
    """A bare result has this class from a failure until the script looks at it."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("failures", "errors", "wasSuccessful"):
            self.__class__ = unittest.TestResult  # type: ignore[assignment]
            _unread.pop(self, None)
        return object.__getattribute__(self, name)


def is_bare(result: object) -> bool:
    """With such a result the script judges the tests itself, and may want them to fail."""
    return type(result) in (unittest.TestResult, _Unread)


@contextlib.contextmanager
def watching(result: Any) -> Iterator[None]:
    earlier = len(_failures(result))
    yield
    if len(failures := _failures(result)) > earlier:
        _unread[result] = failures
        if is_bare(result):
            result.__class__ = _Unread


@contextlib.contextmanager
def failing_the_script() -> Iterator[None]:
    try:
        yield
    except SystemExit as leaving:
        if leaving.code or not _unread:
            raise
    if _unread:
        print(*(text for texts in _unread.values() for text in texts), sep="\n", file=sys.stderr)
        sys.exit("ci-lib: these tests failed, and the script went on as if they had passed")


def _failures(result: object) -> list[str]:
    state = getattr(result, "__dict__", {})
    return [f"{test}\n{text}" for name in ("failures", "errors") for test, text in state.get(name, ())]
