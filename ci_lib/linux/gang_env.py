"""The gang that this process is in. Tests clear and patch the environment, so it is noted beforehand."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import posix  # its functions are those of `os`, which tests patch

from ci_lib.model.ipc.gang_files import (
    ACCESSES_VARIABLE,
    FIRST_NODE_VARIABLE,
    GANG_VARIABLE,
    INPUTS_VARIABLE,
    KEEPER_VARIABLE,
    LEASE_VARIABLE,
    PORTS_VARIABLE,
    STACK_SIGNAL,
    complaints_file,
    intact_file,
    stack_file,
)

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

    from ci_lib.model.ipc.protocol import Task


class InheritedLog(str):
    """The path of a log whose entries also hold for the forks of the process that wrote them.

    Any other write ends the recording of a program's first imports, since a fork would not repeat it.
    """


variables: dict[str, str] = {}
recorder: Any = None  # `selection.tracing.tracer`, if this process records its inputs
worker_pid = 0  # of the process that the supervisor has started
task: Task | None = None  # of that process, and of its forks
_outputs: list[object] = []
_stack_file = -1


def note() -> None:
    names = (
        GANG_VARIABLE,
        KEEPER_VARIABLE,
        PORTS_VARIABLE,
        LEASE_VARIABLE,
        INPUTS_VARIABLE,
        FIRST_NODE_VARIABLE,
        ACCESSES_VARIABLE,
    )
    variables.update({name: os.environ[name] for name in names if name in os.environ})
    note_outputs()


def note_outputs() -> None:
    _outputs[:] = _output_files()


def has_redirected_output() -> bool:
    """Say whether the standard streams lead elsewhere now, as under pytest's `capfd`."""
    return _output_files() != _outputs


def _output_files() -> list[object]:
    try:
        return [posix.fstat(fd).st_ino for fd in (1, 2)]
    except OSError:
        return []


def has_devices() -> bool:
    return LEASE_VARIABLE in variables


def first_node() -> str:
    """Return node 0's address, if the gang spans nodes."""
    return variables.get(FIRST_NODE_VARIABLE, "").rpartition(":")[0]


def gang() -> str:
    """Return the gang's scratch folder."""
    return variables[GANG_VARIABLE]


def append(path: str, line: bytes) -> None:
    """Add to a file that all the gang's processes write."""
    file = posix.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        while line:
            line = line[posix.write(file, line) :]
    finally:
        posix.close(file)


def append_evidence(path: str, line: bytes) -> None:
    """Append a line that a verdict may depend on, or else report its loss."""
    try:
        append(path, line)
    except OSError:
        report_lost_evidence()


def report_lost_evidence() -> None:
    with contextlib.suppress(OSError):
        posix.unlink(intact_file(gang()))


def record_stacks(on_crash: bool = True) -> None:
    """Let the supervisor ask for this process's stack, even while it is stuck in native code."""
    global _stack_file
    try:
        path = stack_file(gang(), os.getpid())
        _stack_file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    except OSError:
        return
    faulthandler.register(STACK_SIGNAL, _stack_file)
    if on_crash:
        faulthandler.enable(_stack_file)


def stop_recording_stacks() -> None:
    global _stack_file
    faulthandler.unregister(STACK_SIGNAL)
    if _stack_file >= 0:
        faulthandler.disable()
        os.close(_stack_file)
        _stack_file = -1


def complain(text: str, is_vital: bool) -> None:
    import json

    append_evidence(complaints_file(gang()), json.dumps([text, is_vital]).encode() + b"\n")
