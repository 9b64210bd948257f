"""A launched rank's life: it imports the user's code, joins its group, runs the function, and reports."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ci_lib.children import ledger
from ci_lib.children.patches import peak_memory
from ci_lib.debugging import places, terminal
from ci_lib.launching import files, modules, transfer
from ci_lib.linux import gang_env, processes
from ci_lib.linux.channel import Channel
from ci_lib.model.ipc.gang_files import GANG_VARIABLE, SEED_VARIABLE, STACK_SIGNAL, stack_file
from ci_lib.model.ipc.protocol import Finished, Task
from ci_lib.model.results.records import Fate, RankResult
from ci_lib.model.training import Recording
from ci_lib.warm import warm_start
from ci_lib.worker.seeding import Seeder

if TYPE_CHECKING:
    from ci_lib.worker.process_group import Membership
    from ci_lib.worker.world import World

_MOST_WARNINGS = 20

is_this_process = False
_pid = 0
_seeder: Seeder
_import_error: BaseException | None = None


@dataclass(frozen=True)
class Call:
    function: Callable[..., object]
    args: tuple[object, ...]
    warning_filters: list[bytes]
    recording: Recording | None  # of its training


def stack_folder(folder: str) -> str:
    """The supervisor, if there is one, looks for stacks in its gang's folder."""
    return gang_env.variables.get(GANG_VARIABLE, folder)


def import_modules() -> None:
    """All ranks import under the run's seed. A failure is reported later, when there is a channel for it."""
    global is_this_process, _import_error
    is_this_process = True
    with open(os.environ[files.MODULES_VARIABLE], "rb") as file:
        described = modules.MODULES.decode(file.read())
    modules.prepare(described)
    try:
        importlib.import_module("torch")
        with contextlib.suppress(ImportError):
            importlib.import_module("numpy.random")
        warm_start.in_each_program(_begin)
        modules.import_wanted(described)
    except BaseException as error:
        _import_error = error


def main() -> None:
    channel = Channel(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    task = channel.receive()
    if not isinstance(task, Task):  # the test process has gone
        return
    rank = _Rank(task, os.environ[files.FOLDER_VARIABLE])
    result = rank.run()
    if _pid not in (0, os.getpid()):  # the function's own fork, which has strayed back here
        os._exit(1)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    channel.send(Finished(result))
    rank.end_world()
    # Its connections stay open until it is told to leave. Or else its peers' failures could hide its own.
    if channel.receive():
        rank.leave()


def _begin() -> None:
    """Do what no snapshot may do for its children."""
    global _seeder, _pid
    _pid = os.getpid()
    if GANG_VARIABLE not in gang_env.variables:
        places.start_from(os.getcwd())
    processes.die_with_parent()
    os.setpgid(0, 0)  # so that what it leaves behind can be found
    path = stack_file(stack_folder(os.environ[files.FOLDER_VARIABLE]), _pid)
    stacks = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    faulthandler.register(STACK_SIGNAL, stacks)
    faulthandler.enable(stacks)
    _seeder = Seeder(int(os.environ.get(SEED_VARIABLE) or 0))


class _Rank:
    def __init__(self, task: Task, folder: str) -> None:
        self._task, self._number, self._folder = task, task.rank or 0, folder
        self._membership: Membership | None = None
        self._world: World | None = None

    def run(self) -> RankResult:
        try:
            if _import_error:
                raise _import_error
            self._call(transfer.read(files.call_file(self._folder)))
        except BaseException as error:
            result = _result_of(error, self._number)
            if GANG_VARIABLE in gang_env.variables and result.fate is Fate.FAILED and not result.is_waiting:
                terminal.post_mortem(error)
            return result
        return RankResult(self._number, Fate.PASSED)

    def end_world(self) -> None:
        """Peers that wait for one of its calls on `world` now learn that it will not come."""
        if self._world:
            self._world._close()

    def leave(self) -> None:
        if self._membership:
            self._membership.close()

    def _call(self, call: Call) -> None:
        world = self._join()
        with (
            _passing_on_warnings(call, files.warnings_file(self._folder, self._number)),
            _recording(call.recording, world),
        ):
            value = call.function(world, *call.args)
            assert self._membership
            self._membership.synchronize()
        peak_memory.finish()  # before the result is copied
        try:
            transfer.write(value, files.result_file(self._folder, self._number))
        except transfer.CannotSend as error:
            raise TypeError(f"its result cannot be sent to the test: {error}") from None

    def _join(self) -> World:
        import torch.distributed as dist

        from ci_lib.worker.process_group import Membership

        test = os.environ.get("PYTEST_CURRENT_TEST", "")
        _seeder.spare_what_the_tests_seeded()
        self._membership = Membership(self._task, dist.FileStore(files.store_file(self._folder), -1))
        self._world = self._membership.join()
        self._world._open("launch")
        os.environ["PYTEST_CURRENT_TEST"] = test
        _seeder.seed_rank(self._number)
        _seeder.seed_device(self._task.device_type, self._number)
        return self._world


def _recording(order: Recording | None, world: World) -> contextlib.AbstractContextManager[None]:
    if order is None:
        return contextlib.nullcontext()
    from ci_lib.training import recording

    return recording.recorded(order, world.rank, world.size)


@contextlib.contextmanager
def _passing_on_warnings(call: Call, path: str) -> Iterator[None]:
    """The test's filters apply here, and the test gets the warnings that they let through."""
    shown: dict[tuple[Any, ...], None] = {}

    def show(message: object, category: type, file: str, line: int, *_: object, **__: object) -> None:
        if len(shown) < _MOST_WARNINGS:
            shown[str(message), category, file, line] = None

    with warnings.catch_warnings():
        warnings.resetwarnings()
        warnings.filters[:] = transfer.unpack_each(call.warning_filters)  # type: ignore[index]
        warnings.showwarning = show  # type: ignore[assignment]
        try:
            yield
        finally:
            if shown:
                transfer.write(transfer.pack_each(shown), path)


def _result_of(error: BaseException, rank: int | None) -> RankResult:
    end = ledger.ended_by(error)
    if end.skipped:
        return RankResult(rank, Fate.SKIPPED, end.message, at=end.at)
    xfail = str(error) if type(error).__name__ == "XFailed" else None  # pytest's
    return RankResult(
        rank,
        Fate.FAILED,
        end.message,
        end.detail,
        at=end.at,
        xfail=xfail,
        is_waiting=end.is_failed_wait,
        place=end.place,
    )
