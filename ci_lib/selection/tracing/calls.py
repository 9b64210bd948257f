"""Finds which of the project's functions have run, without slowing them.

Up to 3.11, the interpreter counts each function's first calls for its own optimiser, and we read those
counters. From 3.12, `sys.monitoring` reports the first call and no other.
"""

from __future__ import annotations

import ctypes
import sys
from types import CodeType

from ci_lib.selection import bytecode, log
from ci_lib.selection.tracing import writer

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

_TOOL = 4  # one of the two ids of `sys.monitoring` that are not reserved

# The functions that have not run, by id. Holding a code object keeps its memory readable.
_waiting: dict[int, tuple[CodeType, str, Any]] = {}
_offset = _unused = 0  # where a code object has its counter, and the counter's first value
_monitoring: Any = getattr(sys, "monitoring", None)
is_working = False


def begin() -> None:
    global is_working
    if _monitoring is None:
        is_working = _find_counter()
    elif _monitoring.get_tool(_TOOL) is None:
        _monitoring.use_tool_id(_TOOL, "ci-lib")
        _monitoring.register_callback(_TOOL, _monitoring.events.PY_START, _on_start)
        is_working = True


def watch(module: CodeType, file: str) -> None:
    for code in bytecode.functions(module) if is_working else ():
        counter = None if _monitoring else ctypes.c_short.from_address(id(code) + _offset)
        _waiting[id(code)] = code, file, counter
        if _monitoring:
            _monitoring.set_local_events(_TOOL, code, _monitoring.events.PY_START)


def count_as_run(code: CodeType) -> None:
    if found := _waiting.pop(id(code), None):
        writer.note(log.RAN, found[1], str(code.co_firstlineno))


def flush() -> None:
    if not _monitoring:
        ran = [(code, file) for code, file, counter in list(_waiting.values()) if counter.value != _unused]
        writer.write((log.RAN, file, str(code.co_firstlineno)) for code, file in ran)
        for code, _ in ran:
            _waiting.pop(id(code), None)


def _on_start(code: CodeType, _offset: int) -> object:
    count_as_run(code)
    return _monitoring.DISABLE


def _find_counter() -> bool:
    """It is found by trial, so that no layout is assumed."""
    global _offset, _unused
    function = eval("lambda: None")
    fields = (ctypes.c_short * (CodeType.__basicsize__ // 2)).from_address(id(function.__code__))
    states = []
    for _ in range(4):
        states.append(list(fields))
        function()
    for index, (first, *later) in enumerate(zip(*states)):
        if later == [first + 1, first + 2, first + 3]:
            _offset, _unused = 2 * index, first
            return True
    return False
