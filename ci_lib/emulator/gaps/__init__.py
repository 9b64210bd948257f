"""What the emulator lacks is never the test's fault.

A process that meets a *gap* appends a line to a file in its gang's folder, from Python or from C, and only then
raises. So the supervisor learns of it whatever the test does with the error. `reader.py` reads the file,
`watch.py` ends the test, `rules.py` turns its verdict into a skip, and `plugin.py` passes the gap of an import or
of a fixture on to the tests that use it.
"""

from __future__ import annotations

from typing import NoReturn

from ci_lib.linux import clock, gang_env
from ci_lib.model.ipc.gang_files import GANG_VARIABLE


class NotEmulated(RuntimeError):
    """The program may be right, and only a chip can tell."""

    name = ""
    at = 0.0


def not_emulated(name: str) -> NoReturn:
    """`name` is that of an operator or a function, with no values, since the summary counts by it."""
    __tracebackhide__ = True
    error = NotEmulated(f"not emulated: {name}")
    error.name, error.at = name, clock.monotonic()
    record(name, error.at)
    raise error


def record(name: str, at: float = 0.0) -> None:
    """A line has the seconds of CLOCK_MONOTONIC, a space and the name."""
    if name and GANG_VARIABLE in gang_env.variables:
        line = f"{at or clock.monotonic():.9f} {' '.join(name.split())}\n"
        gang_env.append_evidence(file_of(gang_env.gang()), line.encode(errors="replace"))


def file_of(gang: str) -> str:
    return f"{gang}/gaps"
