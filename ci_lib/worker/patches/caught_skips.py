"""Finds out whether a child's harness has caught a skip, and has then simply returned."""

from __future__ import annotations

import functools
import linecache
import traceback
from types import ModuleType
from typing import Any

from ci_lib.imports import kinds

_is_listening = False
_last: list[BaseException] = []


def listen() -> None:
    global _is_listening
    _is_listening = True
    _last.clear()


def watch_skips(module: ModuleType) -> None:
    skip = getattr(module, "SkipTest", None) or module.Skipped
    init = skip.__init__

    @functools.wraps(init)
    def watched_init(self: BaseException, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if _is_listening:
            _last[:] = [self]

    skip.__init__ = watched_init


def that_ended_the_run() -> BaseException | None:
    """The last skip, if the child's own function has caught it, and has ended within that handler."""
    caught = _last[0].__traceback__ if _last else None
    if caught is None:
        return None
    frame = caught.tb_frame
    for caller, _ in traceback.walk_stack(frame.f_back) if frame.f_back else ():
        if caller.f_code.co_name == "_watched_run":
            break
        if kinds.is_users(caller.f_code.co_filename):
            return None
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    return _last[0] if _has_ended_in_handler(source, caught.tb_lineno, frame.f_lineno) else None


def _has_ended_in_handler(source: str, raised_at: int, ended_at: int) -> bool:
    import ast

    def holds(parts: list[Any], line: int) -> bool:
        return any(part.lineno <= line <= part.end_lineno for part in parts)

    try:
        blocks = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Try)]
    except SyntaxError:
        return False
    return any(
        holds(one.body, raised_at) and holds([*one.handlers, *one.finalbody], ended_at) for one in blocks
    )
