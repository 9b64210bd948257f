"""Finds out whether a child's harness has caught a skip, and has then simply returned."""

from __future__ import annotations

import functools
import linecache
import sys
import traceback
from itertools import dropwhile, takewhile
from types import FrameType, ModuleType
from typing import Any

from ci_lib.imports import kinds

_is_listening = False
_last: list[tuple[BaseException, list[tuple[FrameType, int]]]] = []  # with the stack that made it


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
            _last[:] = [(self, list(traceback.walk_stack(sys._getframe(1))))]

    skip.__init__ = watched_init


def that_ended_the_run() -> BaseException | None:
    """The last skip, if it was caught and nothing of a test has followed."""
    if not _last or (caught := _last[0][0].__traceback__) is None:
        return None
    import ast

    from ci_lib.children.rules import skips

    skip, stack = _last[0]
    outer = dropwhile(lambda place: place[0] is not caught.tb_frame, stack)
    inside = takewhile(lambda place: place[0].f_code.co_name != "_watched_run", outer)
    files = ((frame.f_code.co_filename, line) for frame, line in inside)
    places = [(file, line) for at, (file, line) in enumerate(files) if not at or kinds.is_users(file)]
    try:
        trees = [(ast.parse("".join(linecache.getlines(file))), line) for file, line in places]
    except SyntaxError:
        return None
    return skip if trees and skips.ends_the_process(trees) else None
