"""The line of the user's code that this thread is working for. Every operator asks, so it must be quick."""

from __future__ import annotations

import sys
import threading
from types import FrameType

from ci_lib.debugging.places import name_of


def users_line() -> tuple[str, int]:
    """Return the innermost one. A thread that has none, such as autograd's, works for the main thread."""
    frame = _innermost(sys._getframe(1))
    if frame is None and (main := threading.main_thread().ident) != threading.get_ident():
        frame = _innermost(sys._current_frames().get(main or 0))
    return (frame.f_code.co_filename, frame.f_lineno or 0) if frame else ("", 0)


def _innermost(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not name_of(frame.f_code.co_filename):
        frame = frame.f_back
    return frame
