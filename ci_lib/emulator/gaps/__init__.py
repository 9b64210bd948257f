"""What the emulator lacks is never the test's fault.

A process that meets a *gap* appends a line to a file in its gang's folder, from Python or from C, and only then
raises. So the supervisor learns of it whatever the test does with the error. `watch.py` reads the file,
`rules.py` turns the verdict into a skip, and `plugin.py` passes the gap of an import or of a fixture on to the
tests that use it.
"""

from __future__ import annotations

from typing import NoReturn

from ci_lib.linux import clock, gang_env
from ci_lib.model.ipc.gang_files import GANG_VARIABLE


class NotEmulated(RuntimeError):
    """The program may be right, and only a chip can tell."""


def not_emulated(name: str) -> NoReturn:
    """`name` is that of an operator or a function, with no values, since the summary counts by it."""
    record(name)
    raise NotEmulated(f"not emulated: {name}")


def record(name: str) -> None:
    """A line has the seconds of CLOCK_MONOTONIC, a space and the name."""
    if GANG_VARIABLE in gang_env.variables:
        line = f"{clock.monotonic():.9f} {' '.join(name.split())}\n"
        gang_env.append_evidence(file_of(gang_env.gang()), line.encode(errors="replace"))


def file_of(gang: str) -> str:
    return f"{gang}/gaps"
