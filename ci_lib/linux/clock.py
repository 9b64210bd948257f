"""The clock for our own code in a test process, where tests freeze and fake Python's.

They replace the functions of `time`, there and in every module that holds one. These come from a second instance
of that module, which no test knows of. So they may be imported by name, and at any moment.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib.machinery import BuiltinImporter, ModuleSpec

_CLOCK_MONOTONIC = 1
_time = vars(BuiltinImporter.create_module(ModuleSpec("time", None)))

# Some libraries replace the native code of `time.monotonic`, which both instances share.
monotonic: Callable[[], float] = partial(_time["clock_gettime"], _CLOCK_MONOTONIC)
monotonic_ns: Callable[[], int] = partial(_time["clock_gettime_ns"], _CLOCK_MONOTONIC)
thread_time: Callable[[], float] = _time["thread_time"]
process_time: Callable[[], float] = _time["process_time"]
sleep: Callable[[float], None] = _time["sleep"]
