"""Reading the stacks that `faulthandler` writes: each thread, innermost frame first."""

from __future__ import annotations

import re
from collections.abc import Callable

_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+) in (?P<function>.*)(?=(?:\n    (?P<code>.*))?)')
_COLLECTIVE_FILES = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/")  # the last for DDP
_HARNESS = re.compile(r'\s*File "(.*/(pluggy|unittest)/[^/]*|.*/(_pytest|ci_lib/worker)/.*|<string>)"')
_EMPTY_THREAD = re.compile(r"^Thread .*first\):\n\n", re.MULTILINE)


def tidy(dump: str, source: Callable[[str, int], str]) -> str:
    """Without the frames of pytest and our own, or the list of extension modules; with the innermost line."""
    lines = dump.partition("\nExtension modules:")[0].splitlines()
    text = "\n".join(line for line in lines if not _HARNESS.match(line))
    text = _EMPTY_THREAD.sub("", text).strip()
    frame = _innermost(text)
    if frame and (code := source(frame["file"], int(frame["line"])).strip()[:200]):
        text = f"{text[: frame.end()]}\n    {code}{text[frame.end() :]}"
    return text


def _innermost(stack: str) -> re.Match[str] | None:
    """Of the main thread, which comes last."""
    return _FRAME.search(stack, max(0, stack.rfind("(most recent call first):")))


def place(stack: str) -> str:
    """Where the main thread is, as " in f (file.py:12)", or nothing."""
    frame = _innermost(stack)
    if frame is None:
        return ""
    return f" in {frame['function']} ({frame['file'].rpartition('/')[2]}:{frame['line']})"


def in_collective(stack: str) -> bool:
    frame = _innermost(stack)
    if frame is None:
        return False
    # A `wait` that has no frame of its own is native: that of a `Work`, or of its future.
    return any(part in frame["file"] for part in _COLLECTIVE_FILES) or ".wait()" in (frame["code"] or "")
