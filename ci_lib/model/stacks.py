"""Reading the stacks that `faulthandler` writes: each thread, innermost frame first."""

from __future__ import annotations

import re

_FRAME = re.compile(r'\s*File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)')
_HARNESS = re.compile(r'\s*File "(.*/(_pytest|pluggy|ci_lib/worker|unittest)/[^/]*|.*/_pytest/.*|<string>)"')
_EMPTY_THREAD = re.compile(r"^Thread .*first\):\n\n", re.MULTILINE)


def tidy(dump: str) -> str:
    """Without the frames of pytest and our own, and the list of extension modules."""
    lines = dump.partition("\nExtension modules:")[0].splitlines()
    text = "\n".join(line for line in lines if not _HARNESS.match(line))
    return _EMPTY_THREAD.sub("", text).strip()


def _innermost(stack: str) -> re.Match[str] | None:
    main_thread = stack.rpartition("(most recent call first):")[2]
    return next(filter(None, map(_FRAME.match, main_thread.splitlines())), None)


def place(stack: str) -> str:
    """Where the main thread is, as " in f (file.py:12)", or nothing."""
    frame = _innermost(stack)
    if frame is None:
        return ""
    return f" in {frame['function']} ({frame['file'].rpartition('/')[2]}:{frame['line']})"


def in_collective(stack: str) -> bool:
    frame = _innermost(stack)
    return frame is not None and "/torch/distributed/" in frame["file"]
