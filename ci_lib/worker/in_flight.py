"""Tells the supervisor of an exception that a rank is still handling.

A rank that raises inside `try: ... finally: dist.barrier()` hangs before pytest hears of it. Its
main thread is then in native code, where no signal handler runs, so another thread must answer.

The answer is a headline, a place and a traceback. For an exception that the rank only keeps in a variable, as it
does while it tries again, the headline is empty and the rest is as in a result's `first_error`.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import traceback
from pathlib import Path

from ci_lib.children import ledger
from ci_lib.debugging import places, tracebacks
from ci_lib.imports import kinds
from ci_lib.linux import atomic
from ci_lib.model.ipc.gang_files import GANG_VARIABLE, in_flight_files
from ci_lib.model.text import clip, headline


def answer_when_asked() -> None:
    if hasattr(sys, "_current_exceptions"):  # from Python 3.10
        question, answer = in_flight_files(os.environ[GANG_VARIABLE], os.getpid())
        os.mkfifo(question)
        # Not through `threading`, whose list of threads tests check for leaks.
        _thread.start_new_thread(_answer, (question, answer, _thread.get_ident()))


def _answer(question: str, answer: str, main_thread: int) -> None:
    with contextlib.suppress(OSError):
        os.close(os.open(question, os.O_RDONLY))
        found = sys._current_exceptions().get(main_thread)
        error = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
        text = ""
        if error is not None:
            message, detail = headline(f"{type(error).__name__}: {error}"), tracebacks.format_exception(error)
            text = f"{message}\n{places.of_exception(error)}\n{clip(detail, 8000)}"
        elif (kept := _kept(main_thread)) is not None:
            text = f"\n{places.of_exception(kept)}\n{ledger.describe(kept)}"
        with atomic.replacing(Path(answer), is_only_writer=True) as draft:
            draft.write(text.encode(errors="backslashreplace"))


def _kept(thread: int) -> BaseException | None:
    """Return an exception that has been raised, and that the user's code keeps in a local variable."""
    for frame, _ in traceback.walk_stack(sys._current_frames()[thread]):
        if kinds.is_users(frame.f_code.co_filename) and frame.f_code.co_name != "<module>":
            for value in list(frame.f_locals.values()):
                if issubclass(type(value), Exception) and value.__traceback__:
                    if not ledger.is_skip(value) and not ledger.is_failed_wait(value):
                        return value  # type: ignore[no-any-return]
    return None
