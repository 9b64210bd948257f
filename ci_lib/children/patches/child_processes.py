"""Writes the life and death of `multiprocessing` children to the gang's ledger.

It changes nothing that a test can see; `children.rules.deaths` decides what the entries mean.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import os
import signal
import sys
from collections.abc import Iterable
from types import FrameType, MethodType, ModuleType
from typing import Any

from ci_lib.children import ledger
from ci_lib.children.entries import (
    Born,
    Ended,
    Signalled,
    TaskFailed,
    Waiting,
)
from ci_lib.children.patches import caught_skips, queued_tensors
from ci_lib.debugging import terminal
from ci_lib.linux import gang_env, processes
from ci_lib.linux.clock import monotonic, sleep
from ci_lib.model.ipc.gang_files import WAIT_SIGNAL, finished_tests_file

_MANAGERS = ("multiprocessing.pool", "multiprocessing.managers", "concurrent.futures.", "torch.utils.data.")
_NOT_THE_TEST = ("multiprocessing", "concurrent", "torch", "ci_lib")
_WAITERS = ("multiprocessing", "concurrent", "threading", "queue", "selectors", "socket", "ci_lib")
# These raise an error at their timeout, which a test may be waiting to catch.
_RAISING_WAITS = {
    "subprocess": ("wait", "communicate"),
    "concurrent.futures._base": ("result", "exception", "as_completed"),
    "multiprocessing.pool": ("get", "next"),
    "multiprocessing.queues": ("get",),
    "queue": ("get",),
    "asyncio.base_events": ("_run_once",),
}

_is_watching_signals = False
_MOST_TASK_FAILURES = 100
_SKIP_SECONDS = 10.0
_calls = itertools.count(1)
_last_wait: tuple[FrameType | None, int] = (None, 0)


def answer_about_waits() -> None:
    with contextlib.suppress(ValueError):  # only the main thread may set a handler
        signal.signal(WAIT_SIGNAL, _tell_wait)


def poll_children() -> None:
    """Make the exits of this process's children known, without counting as a look at them."""
    if module := sys.modules.get("multiprocessing.process"):
        module.active_children()


def end_children() -> None:
    """Stop daemons and wait for the other children, as `multiprocessing` does at exit."""
    if module := sys.modules.get("multiprocessing.util"):
        module._exit_function()


def watch_processes(module: ModuleType) -> None:
    base = module.BaseProcess
    start, bootstrap, exitcode = base.start, base._bootstrap, base.exitcode

    @functools.wraps(start)
    def watched_start(self: Any) -> None:
        self._ci_lib_rank = rank = _rank_of(self)
        target = getattr(self, "_target", None)
        name = f"child {getattr(target, '__name__', self.name)}" if rank is None else f"rank {rank}"
        self._ci_lib_managed = managed = _module_of(sys._getframe(1)).startswith(_MANAGERS)
        answer_about_waits()
        if preloading := sys.modules.get("ci_lib.warm.preloading"):
            method = getattr(self, "_start_method", None) or sys.modules["multiprocessing"].get_start_method(
                allow_none=True
            )
            if method in ("fork", None):
                preloading.preload_for_fork()
        start(self)
        ledger.write(Born(self._popen.pid, os.getpid(), name, managed, ledger.is_in_shared_fixture()))

    @functools.wraps(bootstrap)
    def watched_bootstrap(self: Any, *args: Any, **kwargs: Any) -> Any:
        gang_env.record_stacks()
        terminal.begin_child(getattr(self, "_ci_lib_rank", None))
        self.run = functools.partial(_watched_run, self.run, getattr(self, "_ci_lib_managed", True))
        return bootstrap(self, *args, **kwargs)

    def watched_exitcode(self: Any) -> Any:
        code = exitcode.fget(self)
        if code and _module_of(sys._getframe(1)).partition(".")[0] not in _NOT_THE_TEST:
            _notice([self])
        return code

    base.start, base._bootstrap, base.exitcode = watched_start, watched_bootstrap, property(watched_exitcode)
    watch_signals()


def watch_signals() -> None:
    global _is_watching_signals
    if not _is_watching_signals:
        _is_watching_signals = True
        os.kill, os.killpg = _watched_kill(os.kill, 1), _watched_kill(os.killpg, -1)
        os.waitpid = _watched_waitpid(os.waitpid)


def watch_pools(module: ModuleType) -> None:
    """A worker wraps its task's exception in this class, to send it to the parent."""
    wrapper = getattr(module, "ExceptionWithTraceback", None) or module._ExceptionWithTraceback
    init, count = wrapper.__init__, itertools.count()

    @functools.wraps(init)
    def watched_init(self: Any, error: BaseException, *args: Any) -> None:
        if "torch.distributed" in sys.modules and next(count) < _MOST_TASK_FAILURES:
            with contextlib.suppress(Exception):
                end = ledger.ended_by(error)
                ledger.write(TaskFailed(end.pid, end.at, end.message, end.detail, end.place))
        init(self, error, *args)

    wrapper.__init__ = watched_init


def watch_exits(module: ModuleType) -> None:
    poll, wait = module.Popen.poll, module.Popen.wait

    @functools.wraps(poll)
    def watched_poll(self: Any, *args: Any, **kwargs: Any) -> Any:
        known = self.returncode is not None
        code = poll(self, *args, **kwargs)
        if code is not None and not known:
            ledger.write(Ended(self.pid, code, monotonic()))
        return code

    @functools.wraps(wait)
    def watched_wait(self: Any, timeout: float | None = None) -> Any:
        with queued_tensors.awaiting([self.pid], timeout):
            return wait(self, timeout)

    module.Popen.poll, module.Popen.wait = watched_poll, watched_wait


def watch_torch_spawn(module: ModuleType) -> None:
    join = module.ProcessContext.join

    @functools.wraps(join)
    def watched_join(self: Any, timeout: float | None = None, *args: Any, **kwargs: Any) -> Any:
        try:
            with queued_tensors.awaiting([process.pid for process in self.processes], timeout):
                return join(self, timeout, *args, **kwargs)
        except module.ProcessException:
            _notice(self.processes)
            raise

    module.ProcessContext.join = watched_join


def watch_torch_harness(module: ModuleType) -> None:
    join = module.MultiProcessTestCase._join_processes

    @functools.wraps(join)
    def watched_join(self: Any, fn: Any) -> Any:
        for declared in ("skip_return_code_checks", "special_return_code_checks"):
            if fn in getattr(self, declared, ()):
                _notice(self.processes)
        return join(self, fn)

    module.MultiProcessTestCase._join_processes = watched_join
    # torch 2.8 spells it the second way. Before that, a class of that name left its ranks to the caller.
    continuous = getattr(module, "MultiProcContinuousTest", None) or getattr(
        module, "MultiProcContinousTest", None
    )
    if continuous and not hasattr(continuous, "run_rank"):
        _watch_continuous_ranks(continuous)


def _watch_continuous_ranks(harness: Any) -> None:
    """The harness reports only the first rank that did not pass, so a skip there hides a failure further on."""
    run = harness._run_test_given_id.__func__
    join: Any = getattr(harness, "_worker_run_main_wait", None)

    def watched_run(cls: Any, test: str, /, **kwargs: Any) -> None:
        try:
            run(cls, test, **kwargs)
        except Exception as error:
            _write_end(1, error)  # the rank lives on, but the harness will run no further test on it
            raise
        finally:
            gang_env.append_evidence(finished_tests_file(gang_env.gang(), os.getpid()), f"{test}\n".encode())

    def watched_join(self: Any, function: Any) -> Any:
        wait = join(self, function)

        @functools.wraps(wait.__func__)
        def wait_for_all(self: Any) -> None:
            try:
                wait()
            except Exception as error:
                if ledger.is_skip(error) and self.rank == self.MAIN_PROCESS_RANK:
                    _await_ranks([process.pid for process in self.processes], self.id())
                raise

        return MethodType(wait_for_all, self)

    harness._run_test_given_id, harness._worker_run_main_wait = classmethod(watched_run), watched_join


def _await_ranks(pids: list[int], test: str) -> None:
    """Wait until all ranks have finished, or else a slower rank's failure would go to the next test."""

    def is_at_work(pid: int) -> bool:
        with (
            contextlib.suppress(OSError),
            open(finished_tests_file(gang_env.gang(), pid), encoding="utf-8") as file,
        ):
            if f"{test}\n" in file:
                return False
        return processes.is_alive(pid)

    deadline = monotonic() + _SKIP_SECONDS
    while any(map(is_at_work, pids)) and monotonic() < deadline:
        sleep(0.01)


def _notice(children: Iterable[Any]) -> None:
    for child in children:
        if child._popen is not None and not hasattr(child._popen, "_ci_lib_noticed"):
            child._popen._ci_lib_noticed = True
            ledger.notice(child._popen.pid)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _rank_of(process: Any) -> int | None:
    """Return the child's rank, where the target's arguments name one."""
    target, args = getattr(process, "_target", None), getattr(process, "_args", ())
    code = getattr(target, "__code__", None)
    if code is not None:
        names = code.co_varnames[hasattr(target, "__self__") : code.co_argcount]
        arguments = {**dict(zip(names, args)), **getattr(process, "_kwargs", {})}
        rank_name = "i" if code.co_name == "_wrap" else "rank"  # the former is torch's `spawn`
        if isinstance(arguments.get(rank_name), int):
            return int(arguments[rank_name])
    return None


def _watched_run(run: Any, managed: bool) -> None:
    queued_tensors.until_tensors_are_fetched()
    if not managed:
        caught_skips.listen()
    os._exit = _watched_exit(os._exit)
    try:
        run()
        _write_end(0, None)
    except SystemExit as leaving:
        # Harnesses turn an exception into an exit code, and the exception is the news.
        _write_end(
            leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None),
            leaving.__context__,
        )
        raise
    except BaseException as error:
        _write_end(1, error)
        raise


def _watched_exit(exit: Any) -> Any:
    @functools.wraps(exit)
    def watched_exit(status: int) -> None:
        with contextlib.suppress(Exception):
            if error := sys.exc_info()[1]:
                _write_end(status, error)
        exit(status)

    watched_exit.__module__ = "os"
    return watched_exit


def _write_end(code: int, error: BaseException | None) -> None:
    harness = sys.modules.get("torch.testing._internal.common_distributed")
    reasons = {skip.exit_code: skip.message for skip in getattr(harness, "TEST_SKIPS", {}).values()}
    if not code:
        if skip := error if ledger.is_skip(error) else caught_skips.standing_skip():
            ledger.write(ledger.ended_by(skip, 0))
    elif error is not None:
        end = ledger.ended_by(error, code)
        if isinstance(error, Exception) and not end.skipped:
            terminal.post_mortem(error)
        ledger.write(end)
    else:  # the harness itself heeds only rank 0's skip code
        ledger.write(Ended(os.getpid(), code, monotonic(), reasons.get(code, ""), skipped=code in reasons))


def _watched_kill(kill: Any, sign: int) -> Any:
    @functools.wraps(kill)
    def watched_kill(target: int, number: int) -> None:
        # Written first: once the signal is out, the victim's own entry may come at any moment.
        for pid in _recipients(sign * target) if number else ():
            if pid != os.getpid() and processes.is_alive(pid):
                ledger.write(Signalled(pid, int(number)))
        kill(target, number)

    watched_kill.__module__ = "os"  # where pickle must find it
    return watched_kill


def _watched_waitpid(waitpid: Any) -> Any:
    @functools.wraps(waitpid)
    def watched_waitpid(target: int, options: int) -> Any:
        pid, status = waitpid(target, options)
        caller = sys._getframe(1)
        while caller.f_back and _module_of(caller).startswith("ci_lib.warm."):
            caller = caller.f_back
        if status and _module_of(caller).partition(".")[0] not in (*_NOT_THE_TEST, "subprocess"):
            ledger.notice(pid)
        return pid, status

    watched_waitpid.__module__ = "os"
    return watched_waitpid


def _recipients(target: int) -> list[int]:
    if target > 0:
        return [target]
    group = -target or os.getpgrp()
    return [process.pid for process in processes.everyone() if process.group == group]


def _tell_wait(_number: int, frame: FrameType | None) -> None:
    """Write down what the main thread waits for. As a signal's handler, this runs on top of that wait."""
    global _last_wait
    waits, polling, raises_after = [], False, _seconds_to_error(frame)
    while frame is not None and _module_of(frame).partition(".")[0] in _WAITERS:
        polling = polling or _module_of(frame).startswith("multiprocessing.popen_")
        waits.append(frame)
        frame = frame.f_back
    # A frame may have no line number.
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0) if frame else ""
    if frame and not waits and ".acquire()" in line:
        waits.append(frame)  # a semaphore's or a lock's, which has no frame of its own
    if not polling:  # or we would take an exit status from under the interrupted call
        poll_children()
    if any(wait.f_code.co_name == "fork_exec" for wait in waits):  # it is starting another child
        waits = []
    # The outermost of these frames is the call that the test made. A slow program is no dead child.
    if (
        not waits
        or _has_timeout(waits[-1])
        or (frame and _module_of(frame).startswith(("subprocess", "asyncio")))
    ):
        ledger.write(Waiting(os.getpid(), raises_after=raises_after))
        return
    if _last_wait[0] is not waits[-1]:
        _last_wait = (waits[-1], next(_calls))
    ledger.write(Waiting(os.getpid(), _last_wait[1], _module_of(waits[-1])))


def _seconds_to_error(frame: FrameType | None) -> float:
    """Return the timeout at which the wait on this stack raises an error, or 0 if it never does."""
    seconds = 0.0
    while frame is not None:
        if frame.f_code.co_name in _RAISING_WAITS.get(_module_of(frame), ()):
            timeout = frame.f_locals.get("timeout")
            seconds = float(timeout) if isinstance(timeout, (int, float)) else seconds
        frame = frame.f_back
    return seconds


def _has_timeout(call: FrameType) -> bool:
    arguments = call.f_locals
    if call.f_code.co_name == "_callmethod":  # a manager's proxy, which passes its arguments on
        return any(type(value) in (int, float) for value in (*arguments["args"], *arguments["kwds"].values()))
    return arguments.get("timeout") is not None
