"""Writes the life and death of `multiprocessing` children to the gang's ledger.

It changes nothing that a test can see; `decisions.children` decides what the entries mean.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import linecache
import os
import signal
import sys
import traceback
from collections.abc import Iterable, Iterator
from time import monotonic  # by name: tests patch the module
from types import FrameType, ModuleType
from typing import Any

from ci_lib.linux import processes
from ci_lib.model.ipc.child_entries import ENTRIES, Born, Conflict, Ended, Entry, Noticed, Signalled, Waiting
from ci_lib.model.ipc.gang_files import WAIT_SIGNAL, ledger_file
from ci_lib.model.text import clip, headline
from ci_lib.worker import gang_env
from ci_lib.worker.patches import import_hook, queued_tensors

_MANAGERS = ("multiprocessing.pool", "multiprocessing.managers", "concurrent.futures.", "torch.utils.data.")
_NOT_THE_TEST = ("multiprocessing", "concurrent", "torch", "ci_lib")
_WAITERS = ("multiprocessing", "concurrent", "threading", "queue", "selectors", "socket", "ci_lib")
_SKIPS = ("SkipTest", "Skipped")

_shared_fixtures = 0  # how many are being set up
_calls = itertools.count(1)
_last_wait: tuple[FrameType | None, int] = (None, 0)


@contextlib.contextmanager
def shared_fixture() -> Iterator[None]:
    """What starts meanwhile will serve later tests too."""
    global _shared_fixtures
    _shared_fixtures += 1
    try:
        yield
    finally:
        _shared_fixtures -= 1


def notice(pid: int) -> None:
    _write(Noticed(pid))


def report_conflict(why: str, needs_real_folder: bool = False) -> None:
    _write(Conflict(os.getpid(), why, needs_real_folder))


def answer_about_waits() -> None:
    with contextlib.suppress(ValueError):  # only the main thread may set a handler
        signal.signal(WAIT_SIGNAL, _tell_wait)


def poll_children() -> None:
    """Makes the exits of this process's children known, without counting as a look at them."""
    if module := sys.modules.get("multiprocessing.process"):
        module.active_children()


def end_children() -> None:
    """What `multiprocessing` does at exit: stops daemons and waits for the others."""
    if module := sys.modules.get("multiprocessing.util"):
        module._exit_function()


def watch_processes(module: ModuleType) -> None:
    base = module.BaseProcess
    start, bootstrap, exitcode = base.start, base._bootstrap, base.exitcode

    @functools.wraps(start)
    def watched_start(self: Any) -> None:
        name = _describe(self)
        self._ci_lib_managed = managed = _module_of(sys._getframe(1)).startswith(_MANAGERS)
        answer_about_waits()
        if warm_start := sys.modules.get("ci_lib.worker.forking.warm_start"):
            method = getattr(self, "_start_method", None) or sys.modules["multiprocessing"].get_start_method(
                allow_none=True
            )
            if method in ("fork", None):
                warm_start.preload_for_fork()
        start(self)
        _write(Born(self._popen.pid, os.getpid(), name, managed, _shared_fixtures > 0))

    @functools.wraps(bootstrap)
    def watched_bootstrap(self: Any, *args: Any, **kwargs: Any) -> Any:
        import_hook.record_stacks()
        self.run = functools.partial(_watched_run, self.run, getattr(self, "_ci_lib_managed", True))
        return bootstrap(self, *args, **kwargs)

    def watched_exitcode(self: Any) -> Any:
        code = exitcode.fget(self)
        if code and _module_of(sys._getframe(1)).partition(".")[0] not in _NOT_THE_TEST:
            _notice([self])
        return code

    base.start, base._bootstrap, base.exitcode = watched_start, watched_bootstrap, property(watched_exitcode)
    os.kill, os.killpg = _watched_kill(os.kill, 1), _watched_kill(os.killpg, -1)
    os.waitpid = _watched_waitpid(os.waitpid)


def watch_exits(module: ModuleType) -> None:
    poll = module.Popen.poll

    @functools.wraps(poll)
    def watched_poll(self: Any, *args: Any, **kwargs: Any) -> Any:
        known = self.returncode is not None
        code = poll(self, *args, **kwargs)
        if code is not None and not known:
            _write(Ended(self.pid, code, monotonic()))
        return code

    module.Popen.poll = watched_poll


def watch_torch_spawn(module: ModuleType) -> None:
    join = module.ProcessContext.join

    @functools.wraps(join)
    def watched_join(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return join(self, *args, **kwargs)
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
    """It reports only the first rank that did not pass, so a skip there hides a failure further on."""
    run = harness._run_test_given_id.__func__

    def watched_run(cls: Any, *args: Any, **kwargs: Any) -> None:
        try:
            run(cls, *args, **kwargs)
        except Exception as error:
            _write_end(1, error)  # the rank lives on, but the harness will run no further test on it
            raise

    harness._run_test_given_id = classmethod(watched_run)


def _write(entry: Entry) -> None:
    with contextlib.suppress(OSError):
        gang_env.append(ledger_file(gang_env.gang()), ENTRIES.encode(entry))


def _notice(children: Iterable[Any]) -> None:
    for child in children:
        if child._popen is not None and not hasattr(child._popen, "_ci_lib_noticed"):
            child._popen._ci_lib_noticed = True
            notice(child._popen.pid)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _describe(process: Any) -> str:
    """As "rank 1" where the target's arguments say so."""
    target, args = getattr(process, "_target", None), getattr(process, "_args", ())
    code = getattr(target, "__code__", None)
    if code is not None:
        names = code.co_varnames[hasattr(target, "__self__") : code.co_argcount]
        arguments = {**dict(zip(names, args)), **getattr(process, "_kwargs", {})}
        rank_name = "i" if code.co_name == "_wrap" else "rank"  # the former is torch's `spawn`
        if isinstance(arguments.get(rank_name), int):
            return f"rank {arguments[rank_name]}"
    return f"child {getattr(target, '__name__', process.name)}"


def _watched_run(run: Any, managed: bool) -> None:
    if not managed:
        queued_tensors.until_tensors_are_fetched()
    try:
        run()
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            # Harnesses turn an exception into an exit code, and the exception is the news.
            _write_end(leaving.code if isinstance(leaving.code, int) else 1, leaving.__context__)
        raise
    except BaseException as error:
        _write_end(1, error)
        raise
    finally:
        if (preloaded := sys.modules.get("ci_lib.worker.forking.preloaded")) and preloaded.is_a_guess:
            preloaded.check_patches()


def _write_end(code: int, error: BaseException | None) -> None:
    message, detail, skipped = "", "", False
    harness = sys.modules.get("torch.testing._internal.common_distributed")
    reasons = {skip.exit_code: skip.message for skip in getattr(harness, "TEST_SKIPS", {}).values()}
    if error is None and code in reasons:  # the harness itself heeds only rank 0's
        message, skipped = reasons[code], True
    elif error is not None:
        skipped = any(cls.__name__ in _SKIPS for cls in type(error).__mro__)
        message = headline(str(error) if skipped else f"{type(error).__name__}: {error}")
        frames = error.__traceback__
        if frames and frames.tb_frame.f_code is _watched_run.__code__:
            frames = frames.tb_next
        detail = clip("".join(traceback.format_exception(type(error), error, frames)), 16_000)
    _write(Ended(os.getpid(), code, monotonic(), message, detail, skipped))


def _watched_kill(kill: Any, sign: int) -> Any:
    @functools.wraps(kill)
    def watched_kill(target: int, number: int) -> None:
        # Written first: once the signal is out, the victim's own entry may come at any moment.
        for pid in _recipients(sign * target) if number else ():
            if pid != os.getpid() and processes.is_alive(pid):
                _write(Signalled(pid, int(number)))
        kill(target, number)

    watched_kill.__module__ = "os"  # where pickle must find it
    return watched_kill


def _watched_waitpid(waitpid: Any) -> Any:
    @functools.wraps(waitpid)
    def watched_waitpid(target: int, options: int) -> Any:
        pid, status = waitpid(target, options)
        caller = sys._getframe(1)
        while caller.f_back and _module_of(caller).startswith("ci_lib.worker.forking.warm_start"):
            caller = caller.f_back
        if status and _module_of(caller).partition(".")[0] not in (*_NOT_THE_TEST, "subprocess"):
            notice(pid)
        return pid, status

    watched_waitpid.__module__ = "os"
    return watched_waitpid


def _recipients(target: int) -> list[int]:
    if target > 0:
        return [target]
    group = -target or os.getpgrp()
    return [process.pid for process in processes.everyone() if process.group == group]


def _tell_wait(_number: int, frame: FrameType | None) -> None:
    """Runs in the main thread, on top of whatever wait the signal interrupted."""
    global _last_wait
    waits, polling = [], False
    while frame is not None and _module_of(frame).partition(".")[0] in _WAITERS:
        polling = polling or _module_of(frame).startswith("multiprocessing.popen_")
        waits.append(frame)
        frame = frame.f_back
    line = (
        linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0) if frame else ""
    )  # it may have none
    if frame and not waits and ".acquire()" in line:
        waits.append(frame)  # a semaphore's or a lock's, which has no frame of its own
    if not polling:  # or we would take an exit status from under the interrupted call
        poll_children()
    # The outermost of these frames is the call that the test made. A slow program is no dead child.
    if (
        not waits
        or _has_timeout(waits[-1])
        or (frame and _module_of(frame).startswith(("subprocess", "asyncio")))
    ):
        _write(Waiting(os.getpid()))
        return
    if _last_wait[0] is not waits[-1]:
        _last_wait = (waits[-1], next(_calls))
    _write(Waiting(os.getpid(), _last_wait[1], _module_of(waits[-1])))


def _has_timeout(call: FrameType) -> bool:
    arguments = call.f_locals
    if call.f_code.co_name == "_callmethod":  # a manager's proxy, which passes its arguments on
        return any(type(value) in (int, float) for value in (*arguments["args"], *arguments["kwds"].values()))
    return arguments.get("timeout") is not None
