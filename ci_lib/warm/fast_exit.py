"""How a forked process ends."""

from __future__ import annotations

import atexit
import ctypes
import gc
import io
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Set
from typing import Any, NoReturn

from ci_lib.imports import kinds
from ci_lib.linux import gang_env
from ci_lib.linux.processes import libc
from ci_lib.warm import hidden

_STARTED_AS = os.getpid()
_FAILED_TO_FLUSH = 120
_open_files: weakref.WeakSet[Any] = weakref.WeakSet()


def is_forked() -> bool:
    return os.getpid() != _STARTED_AS


def forget_inherited_handlers() -> None:
    """What the parent registered is about things that its next forks still need."""
    atexit._clear()
    cancel_finalizers()
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def note_open_files() -> None:
    """Flush the open files, now and at every exit. Call it before a fork freezes them out of the collector's sight."""
    _open_files.update(filter(_is_file, gc.get_objects()))
    for file in list(_open_files):
        _flush(file)


def finalizers() -> set[Any]:
    return set(weakref.finalize._registry)  # type: ignore[attr-defined]


def cancel_finalizers(but: Set[Any] = frozenset()) -> None:
    """torch's finalizers take its operators apart at exit, which would be a third of a short child's server."""
    for finalizer in finalizers() - but:
        finalizer.atexit = False


def run_then_exit(
    body: Callable[[], object], is_program: bool = False, at_last: Callable[[], None] = lambda: None
) -> NoReturn:
    """Run `body`, and then do all that an interpreter's exit does, but for tearing down what the warm parent has made.

    That would take longer than most tests, and touch every page that the fork shares. The modules of a
    program are its own, so their destructors run.
    """
    code, inherited = 1, set(sys.modules) if is_program else set()
    # C's `exit` calls handlers in reverse, so it stops here, after those that this process will add.
    has_stop = hasattr(libc, "on_exit") and not libc.on_exit(libc._exit, None)
    try:
        code = _status_of(body)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        note_open_files()
        if is_program:
            _destroy_modules(inherited - {"__main__", "__mp_main__"})
        if not _flush(sys.stdout) & _flush(sys.stderr):
            code = _FAILED_TO_FLUSH
        libc.fflush(None)
        if gang_env.recorder:
            gang_env.recorder.finish()
        at_last()
        if code < 0:
            signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
        if has_stop:
            ctypes.pythonapi.exit(code)  # with the interpreter's lock held, so that no thread runs meanwhile
    finally:
        os._exit(code)


def _is_file(thing: object) -> bool:
    return type(thing) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def _flush(stream: object) -> bool:
    try:
        if stream is not None and not getattr(stream, "closed", False):
            stream.flush()  # type: ignore[attr-defined]
    except Exception:
        return False
    return True


def _destroy_modules(spared: set[str]) -> None:
    names = [name for name in sys.modules if name not in spared and name not in hidden.traces]
    files = {name: kinds.path_of(sys.modules[name]) for name in names if type(sys.modules[name]) is type(sys)}
    users = [name for name, file in files.items() if not kinds.is_base(name) and not kinds.is_standard(file)]
    own = [name for name in users if "main__" in name or kinds.is_project(files[name])]
    libraries = [vars(sys.modules[name]) for name in users if name not in own]
    left = [weakref.ref(sys.modules.pop(name)) for name in own]
    gc.collect()
    # A real exit has stopped the daemon threads by now. Here they run on, and may miss what is destroyed.
    threading.excepthook = lambda _: None
    namespaces = [vars(module) for module in filter(None, (reference() for reference in reversed(left)))]
    # Objects with a destructor go first, while what that needs is still there.
    for names_in_module in (*namespaces, *reversed(libraries)):
        for name in [name for name, value in names_in_module.items() if hasattr(type(value), "__del__")]:
            names_in_module[name] = None
    for names_in_module in namespaces if threading.active_count() == 1 else ():
        names_in_module.update(dict.fromkeys(names_in_module.keys() - {"__builtins__"}))


def _status_of(body: Callable[[], object]) -> int:
    try:
        body()
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return (leaving.code or 0) & 0xFF
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and "/ci_lib/warm/" in frames.tb_frame.f_code.co_filename:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0
