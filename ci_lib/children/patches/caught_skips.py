"""Finds out whether a child's harness has caught a skip, and has then let the child end as if it had passed.

A skip that the project's code catches stands until the child runs an assertion. So a harness may report and tidy
up in any way, and a child that goes on with its test passes. In doubt the test is a skip, which hides no failure.
"""

from __future__ import annotations

import functools
import sys
import traceback
from _thread import get_ident
from types import CodeType, FrameType, ModuleType
from typing import Any

from ci_lib.imports import kinds

_thread = 0  # that runs the child's target
_skip: BaseException | None = None  # the last one, if no assertion has run since


def listen() -> None:
    global _thread
    _thread = get_ident()
    _forget_skip()


def watch_skips(module: ModuleType) -> None:
    skip = getattr(module, "SkipTest", None) or module.Skipped
    init = skip.__init__

    @functools.wraps(init)
    def watched_init(self: BaseException, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if get_ident() == _thread:
            _await_assertion(self, sys._getframe(1))

    skip.__init__ = watched_init


def standing_skip() -> BaseException | None:
    caught = _skip.__traceback__ if _skip else None
    return _skip if caught and _is_users(caught.tb_frame) else None


def _await_assertion(skip: BaseException, raiser: FrameType) -> None:
    global _skip
    _skip = skip
    if sys.gettrace() in (None, _on_call):  # a debugger or a measure of coverage keeps its place
        for frame, _ in traceback.walk_stack(raiser):
            if _is_users(frame):
                frame.f_trace = _on_line
        sys.settrace(_on_call)


def _forget_skip() -> None:
    global _skip
    _skip = None
    if sys.gettrace() is _on_call:
        sys.settrace(None)


def _on_call(frame: FrameType, _event: str, _argument: object) -> Any:
    """unittest, mock, numpy and torch all name their assertions alike."""
    if frame.f_code.co_name.startswith("assert") and frame.f_back and _is_users(frame.f_back):
        _forget_skip()
    return _on_line if _is_users(frame) else None


def _on_line(frame: FrameType, event: str, _argument: object) -> Any:
    if event == "line" and frame.f_lineno in _assertion_lines(frame.f_code):
        _forget_skip()
    return _on_line


@functools.cache
def _assertion_lines(code: CodeType) -> set[int]:
    """Return the lines that can raise an AssertionError, whether or not pytest has rewritten them."""
    import dis

    starts, line = dict(dis.findlinestarts(code)), 0
    naming, raising = set(), set()
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname == "LOAD_ASSERTION_ERROR" or "AssertionError" in instruction.argrepr:
            naming.add(line)
        elif instruction.opname == "RAISE_VARARGS":
            raising.add(line)
    return naming & raising


def _is_users(frame: FrameType) -> bool:
    return kinds.is_users(frame.f_code.co_filename)
