"""A launch, in the test process: it starts the ranks, waits for them, and gives the test their results."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import sys
import unittest
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from ci_lib.children import ledger
from ci_lib.children.entries import PassedOn
from ci_lib.debugging import places
from ci_lib.debugging.stops import Stops
from ci_lib.judging.joint_verdict import STOPPED, joint_verdict
from ci_lib.kit.launches import RankFailed
from ci_lib.launching import files, modules, processes, rank, resources, transfer
from ci_lib.launching.processes import RankProcess
from ci_lib.launching.resources import Resources
from ci_lib.linux import atomic, clock, gang_env
from ci_lib.model.errors import CiLibError, UsageError
from ci_lib.model.ipc.gang_files import GANG_VARIABLE, SEED_VARIABLE
from ci_lib.model.ipc.protocol import Leave
from ci_lib.model.nodes import Layout
from ci_lib.model.results.records import Fate, Outcome, RankResult, Verdict
from ci_lib.model.timers import TICK_SECONDS
from ci_lib.model.training import Recording
from ci_lib.supervisor import environment
from ci_lib.supervisor.rules import supervision as rules
from ci_lib.warm import hash_seeds

_LOOK_SECONDS = 0.05  # a death closes no channel that the rank's own children still hold
_EXIT_SECONDS, _EXIT_AFTER_FAILURE_SECONDS = 60.0, 2.0

__tracebackhide__ = True


def run(function: Callable[..., object], args: tuple[object, ...], size: int) -> list[Any]:
    task = gang_env.task
    if rank.is_this_process or (task and task.rank is not None):
        raise UsageError(
            "kit.launch was called on a rank, so every rank would start ranks of its own. Call it from a test "
            "that has no `ranks` marker and takes no `world`, in a suite without `launch: torchrun`."
        )
    recording = sys.modules.get("ci_lib.training.recording")  # or else nobody compares the test's training
    order: Recording | None = recording.for_launch() if recording else None
    size = (order and order.ranks) or size
    try:
        with resources.take(size, on_cpu=bool(order and order.on_cpu)) as place:
            env = _prepare(rank.Call(function, args, transfer.pack_each(warnings.filters), order), place)
            verdict = _run_ranks(place, env)
            _repeat_warnings(place.folder, size)
            if verdict.outcome is not Outcome.PASSED:
                _raise(verdict)
            return [_result_of(number, place.folder) for number in range(size)]
    except resources.TooFewDevices as error:
        reason = str(error)
    except CiLibError as error:  # its message says all, and our own frames would only hide it
        raise error.with_traceback(None) from None
    return _skip(reason)


def _prepare(call: rank.Call, place: Resources) -> dict[str, str]:
    """Write the files that the ranks read, and return the environment that they have in common."""
    try:
        names = transfer.write(call, files.call_file(place.folder))
    except transfer.CannotSend as error:
        raise TypeError(
            f"kit.launch cannot send the function or its arguments to the ranks: {error}. "
            "The ranks are new processes, and get only what can be pickled."
        ) from None
    # Named by its content, so that the snapshot of one launch also serves the next.
    described = modules.MODULES.encode(modules.describe(names))
    path = Path(place.shared_folder, f"modules.{hashlib.sha256(described).hexdigest()[:32]}")
    if not path.exists():
        with atomic.replacing(path) as draft:
            draft.write(described)
    ours = {files.FOLDER_VARIABLE: place.folder, files.MODULES_VARIABLE: str(path)}
    if call.recording and call.recording.seed is not None:
        ours[SEED_VARIABLE] = str(call.recording.seed)
    # Like marked ranks, they share one hash seed. So one warm parent serves them all.
    chosen = {hash_seeds.CHOSEN: "1"} if GANG_VARIABLE in gang_env.variables else {}
    return {**os.environ, **place.task.env, **ours, **chosen}


def _run_ranks(place: Resources, env: dict[str, str]) -> Verdict:
    size, layout, ranks = place.task.world_size, Layout((place.ports,)), []
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    try:
        for number in range(size):
            task = replace(place.task, rank=number, local_rank=number)
            own_env = {**env, **environment.for_rank(number, size, layout)}
            ranks.append(RankProcess(task, own_env, rank.stack_folder(place.folder)))
        return _Supervision(ranks).run()
    except BaseException:  # such as Ctrl-C, or pytest-timeout's exception
        _pass_on(ranks)
        processes.ask_for_stacks(ranks)
        for process in (process for process in ranks if process.stack()):
            print(f"--- stack of rank {process.rank} ---\n{process.stack()}", file=sys.stderr)
        raise
    finally:
        processes.end_all(ranks)


def _pass_on(ranks: Sequence[RankProcess]) -> None:
    """Tell the supervisor that the test gets to know how these ranks end, and may well expect it."""
    for process in ranks if GANG_VARIABLE in gang_env.variables else ():
        ledger.write(PassedOn(process.pid))


class _Supervision:
    """This observes and acts. The rules are those for marked ranks, and the test's time limit is the only one."""

    def __init__(self, ranks: Sequence[RankProcess]) -> None:
        self._ranks, self._living = ranks, list(ranks)
        self._state = rules.begin(
            rules.Limits(len(ranks), math.inf, math.inf, is_last=True), clock.monotonic()
        )
        self._has_passed_on = False

    def run(self) -> Verdict:
        stop = self._wait()
        results, stuck = dict(self._state.results), [self._ranks[n] for n in self._state.unfinished]
        processes.ask_for_stacks(stuck)
        for process in stuck:
            results[process.rank] = rules.stopped_result(
                process.rank, None, stop, process.stack(), clock.monotonic()
            )
        verdict = joint_verdict("", [results[number] for number in sorted(results)], self._state.left)
        if verdict.outcome is Outcome.PASSED:
            return self._after_exits(verdict)
        self._pass_on()
        processes.kill(stuck)
        for process in self._ranks:  # those that can should give their devices back in order
            process.channel.close()
        processes.wait_for_exits(self._ranks, _EXIT_AFTER_FAILURE_SECONDS)
        return verdict

    def _wait(self) -> rules.Stop:
        tick = clock.monotonic() + TICK_SECONDS
        stops = Stops(gang_env.gang()) if GANG_VARIABLE in gang_env.variables else None
        while self._state.unfinished:
            processes.wait_for_news(self._living, _LOOK_SECONDS)
            self._look()
            if stops and stops.has_stood_still():
                self._observe(rules.Debugged())
                continue
            stop = self._observe(rules.Silence())
            if not stop and clock.monotonic() >= tick and rules.wants_sample(self._state):
                tick = clock.monotonic() + TICK_SECONDS
                ticks = sum(self._ranks[number].cpu_ticks() for number in self._state.unfinished)
                stop = self._observe(rules.Sample(ticks))
            if stop:
                return stop
        return rules.Stop(Fate.STOPPED, STOPPED)

    def _look(self) -> None:
        for process in list(self._living):
            code = process.exit_code()  # first, since what it has said is in its channel by then
            if result := process.report():
                self._observe(rules.Reported(result))
            if code is not None:
                self._living.remove(process)
                # A death is seen late, and must still come before the failures that it causes.
                death = rules.exit_result(process.rank, code, process.alive_at, process.stack(), False)
                self._observe(rules.ProcessEnded(death))
        if self._state.failed_at < math.inf:
            self._pass_on()

    def _observe(self, seen: rules.Observation) -> rules.Stop | None:
        self._state, actions = rules.decide(self._state, seen, clock.monotonic())
        for action in actions:
            if isinstance(action, rules.Stop):
                return action
            self._ranks[action.rank].channel.send(Leave())
        return None

    def _pass_on(self) -> None:
        if not self._has_passed_on:
            self._has_passed_on = True
            _pass_on(self._ranks)

    def _after_exits(self, verdict: Verdict) -> Verdict:
        for process in self._ranks:
            process.channel.send(Leave())
        processes.wait_for_exits(self._ranks, _EXIT_SECONDS)
        stuck = [process for process in self._ranks if process.exit_code() is None]
        processes.ask_for_stacks(stuck)
        stop = rules.Stop(Fate.TIMED_OUT, f"did not exit within {_EXIT_SECONDS:g} s after it had finished")
        results = [rules.stopped_result(process.rank, None, stop, process.stack(), 0.0) for process in stuck]
        results += (
            rules.death(process.rank, code, process.alive_at, process.stack(), " after it had finished")
            for process in self._ranks
            if (code := process.exit_code())
        )
        if not results:
            return verdict
        self._pass_on()
        return joint_verdict("", results)


def _repeat_warnings(folder: str, size: int) -> None:
    """The ranks have applied the test's filters already."""
    paths = filter(os.path.exists, (files.warnings_file(folder, number) for number in range(size)))
    packed: list[bytes] = []
    for path in paths:
        with contextlib.suppress(Exception):  # its rank was killed while it wrote
            packed += transfer.read(path)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        for text, category, file, line in dict.fromkeys(transfer.unpack_each(packed)):
            with contextlib.suppress(TypeError):  # its class takes other arguments
                warnings.warn_explicit(text, category, file, line)


def _result_of(number: int, folder: str) -> Any:
    try:
        return transfer.read(files.result_file(folder, number))
    except Exception as error:
        message = f"rank {number}: its result cannot be read in the test: {type(error).__name__}: {error}"
        raise RankFailed(message, number) from error


def _raise(verdict: Verdict) -> NoReturn:
    if verdict.outcome is Outcome.SKIPPED:
        _skip(verdict.message)
    if verdict.outcome is Outcome.XFAILED:
        import pytest

        pytest.xfail(str(verdict.ranks[0].xfail))
    error, cause = RankFailed(_account(verdict), verdict.rank or 0), verdict.ranks[0]
    if cause.place or cause.detail:  # the message of a crash names its own place
        places.give(error, cause.place)
    raise error


def _account(verdict: Verdict) -> str:
    """Give the cause and its traceback, and then each rank's fate. The errors of mere victims would only mislead."""

    def fate(result: RankResult) -> str:
        return result.fate.value if result.fate is Fate.LOST_PEER or not result.message else result.message

    in_order = sorted(verdict.ranks, key=lambda result: result.rank or 0)
    fates = "\n".join(f"{result.who}: {fate(result)}" for result in in_order) if len(in_order) > 1 else ""
    return "\n\n".join(filter(None, (verdict.message, verdict.ranks[0].detail.rstrip(), fates)))


def _skip(reason: str) -> NoReturn:
    if "PYTEST_CURRENT_TEST" in os.environ:
        import pytest

        pytest.skip(reason)
    raise unittest.SkipTest(reason)
