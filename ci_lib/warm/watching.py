"""This sees what an import asks of its process, and knows whose import that is."""

from __future__ import annotations

import contextlib
import ctypes
import dis
import gc
import os
import random
import re
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from datetime import datetime
from types import FrameType
from typing import Any

from ci_lib.imports import kinds
from ci_lib.model.unbound import Unbound
from ci_lib.warm import known_reads

_WRAPPERS = ("ci_lib.warm", "ci_lib.model.unbound", "ci_lib.selection.tracing.tracer")
# What gives each process another answer.
PID = "the process's id"
_IDENTITY = {
    PID: ((os, "getpid"), (os, "getppid"), (os, "getpgrp"), (os, "getsid"), (threading, "get_native_id")),
    "random bytes": ((os, "urandom"), (os, "getrandom"), (random, "_urandom"), (uuid, "uuid1")),
}
_CLOCKS = [
    name + unit for name in ("time", "monotonic", "perf_counter", "clock_gettime") for unit in ("", "_ns")
]
# These look at the clock unless they are given a time.
_CONVERSIONS = ("localtime", "gmtime", "ctime", "asctime")
_PARTS_OF_DATE = ("year", "month", "day", "tm_year", "tm_mon", "tm_mday")
# This function of `tempfile` tries a folder with a file of a random name, and removes that file.
TEMPDIR_PROBE = "_get_default_tempdir"


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if getattr(owner, name) is value:
            setattr(owner, name, original)


@contextlib.contextmanager
def on_call(owner: Any, name: str, note: Callable[..., None]) -> Iterator[None]:
    """Tell `note` of each call, with its arguments. A module that keeps the function keeps a harmless one."""
    if not (function := getattr(owner, name, None)):
        yield
        return
    is_on = True

    def noted(*args: Any, **kwargs: Any) -> Any:
        if is_on:
            note(*args, **kwargs)
        return function(*args, **kwargs)

    with replaced(owner, name, Unbound(noted, function)):
        try:
            yield
        finally:
            is_on = False


@contextlib.contextmanager
def on_clock(note_time: Callable[[], None], note_date: Callable[[], None]) -> Iterator[None]:
    """Report each look at the clock. `note_date` is called if the caller can learn only the date from it."""

    def note(*_: object, **__: object) -> None:
        note_date() if _takes_part_of_date(calling_frame()) else note_time()

    def note_conversion(given: object = None, *_: object) -> None:
        if given is None:
            note()

    def note_strftime(pattern: object = "", given: object = None, *_: object) -> None:
        if given is None:
            note_date() if set(re.findall("%(.)", str(pattern))) <= set("YymdbB") else note_time()

    # `datetime` is a built-in class, whose methods can be replaced only in its namespace itself.
    methods = gc.get_referents(vars(datetime))[0]
    originals = {name: methods[name] for name in ("now", "utcnow")}
    is_on = True

    def noting(method: Any) -> Any:
        def noted(cls: type, *args: Any, **kwargs: Any) -> Any:
            if is_on:
                note()
            return method(cls, *args, **kwargs)

        return classmethod(noted)

    def put(values: dict[str, Any]) -> None:
        methods.update(values)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime))

    with contextlib.ExitStack() as stack:
        for name in _CLOCKS:
            stack.enter_context(on_call(time, name, note))
        for name in _CONVERSIONS:
            stack.enter_context(on_call(time, name, note_conversion))
        stack.enter_context(on_call(time, "strftime", note_strftime))
        put({name: noting(method) for name, method in originals.items()})
        stack.callback(put, originals)
        yield
        is_on = False


def _takes_part_of_date(frame: FrameType) -> bool:
    """Say whether the frame's next instruction replaces the result of its call by a part of the date."""
    following = next(
        (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti), None
    )
    return bool(following and following.opname == "LOAD_ATTR" and following.argval in _PARTS_OF_DATE)


@contextlib.contextmanager
def on_identity(note: Callable[[str], None]) -> Iterator[None]:
    """Tell `note` what an import has read that differs from process to process."""

    def noting(what: str) -> Callable[..., None]:
        return lambda *_, **__: note(what) if is_unknown_read() else None

    with contextlib.ExitStack() as stack:
        for what, functions in _IDENTITY.items():
            for owner, name in functions:
                stack.enter_context(on_call(owner, name, noting(what)))
        yield


def calling_frame() -> FrameType:
    """Return the frame that has called a watched function."""
    frame = sys._getframe(1)
    while frame.f_back and module_of(frame).startswith(_WRAPPERS):
        frame = frame.f_back
    return frame


def sought_prefix() -> str:
    """Return the prefix of the variables that a walk over the environment is for, if that is known."""
    module = module_of(_outside_python(calling_frame()))
    is_for_itself = importing().partition(".")[0] == module.partition(".")[0]
    return known_reads.VARIABLE_PREFIXES.get(module, "") if is_for_itself else ""


def _outside_python(frame: FrameType) -> FrameType:
    while (
        frame.f_back and kinds.is_standard(frame.f_code.co_filename) and frame.f_code.co_name != TEMPDIR_PROBE
    ):
        frame = frame.f_back
    return frame


def is_unknown_read() -> bool:
    """Say whether a watched function was called by code of which we do not know what it does with the answer."""
    frame = _outside_python(calling_frame())
    module, function = module_of(frame), frame.f_code.co_name
    if module.startswith(("ci_lib.", "_pytest.")) or function == TEMPDIR_PROBE:
        return False
    is_known = (module, function) in known_reads.FUNCTIONS or importing() == known_reads.DRAWING_MODULE
    return not is_known and is_outside_base()


def is_outside_base() -> bool:
    """Say whether the running import is neither the base's nor Python's. Outside imports, the project counts."""
    frame: FrameType | None = sys._getframe(1)
    is_importing = is_in_project = False
    while frame and frame.f_back:
        name, file = module_of(frame), frame.f_code.co_filename
        if frame.f_code.co_name == "<module>" and (name == "__main__" or file != "<string>"):
            if kinds.is_base(name) or (not is_importing and kinds.is_standard(file)):
                return False
            is_importing = True
        elif not is_importing and not name.startswith("ci_lib."):
            is_in_project = is_in_project or (kinds.is_project(file) and not kinds.is_base(name))
        frame = frame.f_back
    return is_importing or is_in_project


def may_act_for_a_test() -> bool:
    """Say whether the running code is neither torch's own nor part of an installed library's import."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    callers = [module_of(frame) for frame in frames if not kinds.is_standard(frame.f_code.co_filename)]
    caller = next((module for module in callers if not module.startswith("ci_lib.")), "")
    if caller.startswith("torch") and kinds.is_base(caller):
        return False
    importer = next((frame for frame in frames if frame.f_code.co_name == "<module>"), frames[-1])
    return module_of(importer) == "__main__" or not kinds.is_library(importer.f_code.co_filename)


def importing() -> str:
    """Return the name of the innermost module that is being imported, or else of the one that has called."""
    frame: FrameType | None = calling_frame()
    while frame and frame.f_back and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return module_of(frame if frame and frame.f_back else calling_frame())


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
