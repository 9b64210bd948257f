"""How a forked process ends."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from ci_lib.linux.processes import libc

_STARTED_AS = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _STARTED_AS


def run_then_exit(body: Callable[[], object]) -> NoReturn:
    """Does all that an interpreter's exit does for a program, but for tearing torch down.

    That would take longer than most tests, and touch every page that the fork shares.
    """
    code = 1
    try:
        code = _status_of(body)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        # What the warm parent made is frozen, so these are only this process's own objects.
        for file in [sys.stdout, sys.stderr, *filter(_is_file, gc.get_objects())]:
            with contextlib.suppress(Exception):
                file.flush()
        libc.fflush(None)
    finally:
        os._exit(code)


def _is_file(thing: object) -> bool:
    return type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def _status_of(body: Callable[[], object]) -> int:
    try:
        body()
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) & 0xFF
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0
