"""Writes to the ledger which subprocesses are ranks, how they end, and whether their caller gets to know."""

from __future__ import annotations

import contextlib
import dis
import functools
import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ci_lib.children import ledger
from ci_lib.children.entries import Born, Ended, OutputRead, Ranked, ShellEnded, TaskFailed
from ci_lib.children.patches import child_processes, peak_memory
from ci_lib.debugging import terminal
from ci_lib.linux import gang_env, processes
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.gang_files import KEEPER_VARIABLE, ledger_file, programs_file

_MOST_ANCESTORS = 16
# The functions of `subprocess` that raise for a bad status, and those that return what they have learned.
# `run` is neither: its result is watched in turn.
_RAISING = ("check_call", "check_output", "check_returncode")
_RETURNING = ("call", "wait", "poll", "communicate", "getoutput", "getstatusoutput", "__repr__")
_NOT_KEPT = (None, subprocess.PIPE, subprocess.STDOUT, subprocess.DEVNULL)
_joined: tuple[int, int] | None = None  # the pid, and its rank


# In the program


def report_joining(rank: int) -> None:
    global _joined
    if _joined is None:
        show = sys.excepthook

        def report_and_show(kind: Any, error: BaseException, frames: Any) -> None:
            with contextlib.suppress(Exception):
                report_exception(error, rank)
            show(kind, error, frames)

        sys.excepthook, sys.exit = report_and_show, _reporting_exception(sys.exit)
    if _joined != (os.getpid(), rank):
        _joined = os.getpid(), rank
        ledger.write(Ranked(os.getpid(), rank, tuple(_ancestors()), has_joined=True))
        peak_memory.begin(rank)


def _reporting_exception(exit: Any) -> Any:
    """A script often catches its exception, prints it and exits."""

    @functools.wraps(exit)
    def exit_after_report(*status: Any) -> None:
        if (error := sys.exc_info()[1]) and status not in ((), (0,), (None,)):
            end = ledger.ended_by(error)
            ledger.write(TaskFailed(end.pid, end.at, end.message, end.detail, end.place))
        exit(*status)

    return exit_after_report


def report_exception(error: BaseException, rank: int) -> None:
    """A program may also call `sys.excepthook` only to show an exception that it has caught."""
    if os.getpid() == gang_env.worker_pid or error.__traceback__ is None:
        return
    if error.__traceback__.tb_frame not in (frame for frame, _ in traceback.walk_stack(sys._getframe())):
        terminal.post_mortem(error)
        ledger.write(Ranked(os.getpid(), rank, tuple(_ancestors()), has_joined=False))
        ledger.write(ledger.ended_by(error))


def _ancestors() -> Iterator[int]:
    pid, keeper = os.getppid(), gang_env.variables.get(KEEPER_VARIABLE)
    for _ in range(_MOST_ANCESTORS):
        yield pid
        process = processes.look_up(pid)
        if process is None or str(pid) == keeper:
            return
        pid = process.parent


# In its caller


def report_start(popen: Any, stdout: object, stderr: object) -> None:
    child_processes.watch_signals()
    child_processes.answer_about_waits()
    born = Born(popen.pid, os.getpid(), "program", False, ledger.is_in_shared_fixture(), is_program=True)
    ledger.write(born, programs_file)
    if _is_kept(stdout) or _is_kept(stderr) or gang_env.has_redirected_output():
        ledger.write(OutputRead(popen.pid), programs_file)


def report_end(pid: int, code: int) -> None:
    ledger.write(Ended(pid, code, monotonic()), ledger_file if code else programs_file)


def report_shell(code: int, caller: FrameType) -> None:
    if os.access(ledger_file(gang_env.gang()), os.F_OK):  # or else it has started no rank
        is_noticed = _uses_result(caller) or gang_env.has_redirected_output()
        ledger.write(ShellEnded(os.getpid(), code, monotonic(), is_noticed))


def report_look(pid: int, attribute: str, reader: FrameType) -> bool:
    """Say whether the value has reached code outside `subprocess`, which has made use of it."""
    call = None  # the outermost one within `subprocess`
    while reader.f_back and reader.f_globals.get("__name__") in (
        "subprocess",
        "ci_lib.worker.patches.subprocess_env",
    ):
        if reader.f_code.co_name == "__del__":
            return False
        call, reader = reader, reader.f_back
    name = call.f_code.co_name if call else ""
    is_raised = name in _RAISING or bool(call and call.f_locals.get("check"))
    if not (is_raised or ((not call or name in _RETURNING) and _uses_result(reader))):
        return False
    ledger.notice(pid) if attribute == "returncode" else ledger.write(OutputRead(pid), programs_file)
    return True


def _is_kept(stream: Any) -> bool:
    return stream not in _NOT_KEPT and getattr(stream, "name", "") != os.devnull


def _uses_result(frame: FrameType) -> bool:
    """Say whether the frame uses the result of its current call.

    To drop it, close it or compare it with None is no use.
    """
    code = frame.f_code
    following = (
        instruction for instruction in dis.get_instructions(code) if instruction.offset > frame.f_lasti
    )
    first = next(following)
    is_collected = first.opname == "LIST_APPEND" and code.co_name == "<listcomp>"
    if frame.f_back and (first.opname == "RETURN_VALUE" or is_collected):
        return _uses_result(frame.f_back)
    is_none_test = first.opname.endswith("_NONE") or (
        first.argrepr == "None" and next(following).opname == "IS_OP"
    )
    is_closing = first.opname in ("LOAD_METHOD", "LOAD_ATTR") and first.argval == "close"
    return not (first.opname == "POP_TOP" or is_none_test or is_closing)
