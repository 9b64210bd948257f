"""A gang: processes that start together, with a lease, and whose every descendant ends with them."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import linecache
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ci_lib.collectives.reader import CallLogs
from ci_lib.debugging.stops import Stops
from ci_lib.emulator.gaps.reader import GapLog
from ci_lib.judging import stacks
from ci_lib.linux import processes, scratch
from ci_lib.linux.processes import Process
from ci_lib.model.hardware.devices import Device
from ci_lib.model.ipc import gang_files as names
from ci_lib.model.ipc.protocol import Task
from ci_lib.model.nodes import Layout, ranks_of
from ci_lib.model.results.records import RankResult, Verdict
from ci_lib.model.slugs import slug
from ci_lib.model.text import headline
from ci_lib.model.timers import TICK_SECONDS
from ci_lib.ports.blocks import PortBlock
from ci_lib.supervisor import environment
from ci_lib.supervisor.gangs.device_logs import DeviceLogs
from ci_lib.supervisor.gangs.logs import Log
from ci_lib.supervisor.gangs.workers import Inbox, Worker
from ci_lib.supervisor.job import Job

_OUTPUT_PER_RANK, _OUTPUT_PER_GANG, _STACK_LIMIT = 12_000, 64_000, 12_000

_numbers = itertools.count(1)  # of the job's gangs and kept folders


@dataclass(frozen=True)
class Lease:
    devices: tuple[Device, ...]
    ports: PortBlock
    pauses: tuple[float, ...] = ()  # between tries to open a device that is still taken
    layout: Layout | None = None  # if its gang has ranks on other nodes too

    @property
    def chips(self) -> tuple[int, ...]:
        return tuple(device.number for device in self.devices)


class Gang:
    def __init__(self, job: Job, lease: Lease, label: str, has_own_tmpdir: bool = False) -> None:
        self.job, self.lease = job, lease
        self.layout, self._node = lease.layout or Layout((lease.ports.base,)), job.node
        self.workers: list[Worker] = []
        self.keeper: Worker  # once it has started
        self.logs: dict[Worker, Log] = {}
        self.inbox = Inbox()
        self.has_warm_children = False
        self.env: dict[str, str] = {}  # from overrides
        number = next(_numbers)
        self.scratch = f"{job.scratch}/{number}"
        self._stem = f"{job.spec.results}/logs/{number}-{_name_of(label, job)}"
        os.mkdir(self.scratch)
        self.tmpdir = scratch.make_tmpdir(self.scratch) if has_own_tmpdir else ""
        self.workdir = scratch.workdir_of(self.scratch)
        self.call_logs = CallLogs(self.scratch)
        self.gaps = GapLog(self.scratch)
        self.stops = Stops(self.scratch)
        self.device_logs = DeviceLogs(
            self.scratch, job.family.log_line, job.spec.results, f"{self._stem}.device"
        )
        Path(names.intact_file(self.scratch)).touch()
        if lease.layout:
            Path(names.literal_ports_file(self.scratch)).touch()
        if job.suite.jobs in (None, 1):
            Path(names.waits_for_ports_file(self.scratch)).touch()
        if job.suite.ignore_collectives:
            self.ignore_collectives()
        if (job.suite.check_races or job.suite.emulate) and not job.suite.ignore_races:
            Path(names.check_races_file(self.scratch)).touch()

    def with_place(self, verdict: Verdict) -> Verdict:
        return replace(verdict, chips=self.lease.chips)

    def own_ranks(self, size: int) -> range:
        """Return the ranks on this node."""
        return ranks_of(self._node, size, self.layout.count)

    def log_of(self, rank: int | None) -> str:
        return f"{self._stem}.log" if rank is None else f"{self._stem}.rank{rank}.log"

    def ignore_collectives(self) -> None:
        Path(names.ignore_collectives_file(self.scratch)).touch()

    def ignore_races(self) -> None:
        Path(names.check_races_file(self.scratch)).unlink(missing_ok=True)

    def new_workdir(self, label: str) -> None:
        """Make `world.workdir` anew. What is left in it will be kept under this label."""
        self._keep_workdir()
        kept = f"{self.job.spec.results}/files/{next(_numbers)}-{_name_of(label, self.job)}"
        scratch.make_workdir(self.scratch, kept)

    def _keep_workdir(self) -> None:
        try:
            scratch.keep_workdir(self.scratch)
        except OSError as error:
            self.job.warn(
                f"not all that a test left in `world.workdir` could be kept: {headline(str(error))}"
            )

    def allow_warm_children(self, files: Iterable[str]) -> None:
        self.has_warm_children = True
        self.job.import_history.write_hints(self.scratch, files)

    def shared_ports(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(Log(names.shared_ports_file(self.scratch)).excerpt(4000).split()))

    def start(self, keeper: Worker, tasks: Iterable[Task]) -> None:
        self.keeper = keeper
        for task in tasks:
            self.adopt(keeper.fork(task, self.inbox))

    async def launch(self, keeper: Worker, tasks: Sequence[Task]) -> None:
        """Start the tasks, on all the gang's nodes."""
        self.start(keeper, tasks)

    def adopt(self, worker: Worker) -> None:
        self.workers.append(worker)
        self.logs[worker] = Log(worker.task.log)

    def mark_logs(self) -> None:
        """What follows is the next test's."""
        for log in self.logs.values():
            log.mark()
        if self.lease.devices:
            self.device_logs.mark()

    def with_output(self, worker: Worker, result: RankResult) -> RankResult:
        log = self.logs[worker]
        output = log.excerpt(min(_OUTPUT_PER_RANK, _OUTPUT_PER_GANG // len(self.workers)))
        return replace(
            result, output=output, log=os.path.relpath(log.path, self.job.spec.results) if output else ""
        )

    def look_up(self, pid: int) -> Process | None:
        return processes.look_up(pid)

    def is_alive(self, pid: int) -> bool:
        process = self.look_up(pid)
        return process is not None and process.exit_code is None

    async def descendants(self, pids: Sequence[int]) -> list[Process]:
        """Return the processes below these, without the helpers of Python and torch."""
        below = (process for pid in filter(None, pids) for process in processes.descendants(pid))
        return [process for process in below if not processes.is_helper(process)]

    def ask_about_waits(self, pid: int) -> bool:
        return processes.ask(pid, names.WAIT_SIGNAL)

    async def refresh(self) -> None:
        """Bring what is known of other nodes up to date."""

    async def ping(self) -> None:
        """Raise if a keeper is frozen."""
        await self.keeper.ping()

    async def sweep_elsewhere(self, is_orderly: bool) -> tuple[str, ...]:
        """End all that it started on other nodes, and name the leaks."""
        return ()

    def stack_of(self, pid: int) -> str:
        """Return what the process last wrote, on a crash or when it was asked."""
        root, dump = self.job.spec.root, Log(names.stack_file(self.scratch, pid)).excerpt(_STACK_LIMIT)
        return stacks.tidy(
            stacks.from_root(dump, root), lambda file, line: linecache.getline(os.path.join(root, file), line)
        )

    async def ask_for_stacks(self, pids: Sequence[int], patience: float) -> bool:
        """Say whether all that could be asked have answered."""
        logs = []
        for pid in filter(None, pids):
            with contextlib.suppress(OSError):
                os.truncate(names.stack_file(self.scratch, pid), 0)
                if processes.ask(pid, names.STACK_SIGNAL):
                    logs.append(Log(names.stack_file(self.scratch, pid)))
        deadline, sizes = time.monotonic() + patience, [0] * len(logs)
        while logs and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            earlier, sizes = sizes, [log.size() for log in logs]
            if all(sizes) and sizes == earlier:
                return True
        return not logs

    async def in_flight(self, worker: Worker) -> str:
        """Return the exception that a stuck rank is handling, if any: a headline, a place and the traceback."""
        question, answer = names.in_flight_files(self.scratch, worker.pid)
        with contextlib.suppress(OSError):
            os.close(os.open(question, os.O_WRONLY | os.O_NONBLOCK))
            deadline = time.monotonic() + 0.5
            while not os.path.exists(answer) and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
        return Log(answer).excerpt(_STACK_LIMIT)

    async def wait_for(self, condition: Callable[[Worker], bool], patience: float) -> list[Worker]:
        """Wait for a condition on each worker. Return those of which it has not come true in time."""
        deadline = time.monotonic() + patience
        while late := [worker for worker in self.workers if not condition(worker)]:
            if not await self.inbox.get(deadline):
                if not self.stops.has_stood_still():
                    break
                deadline = time.monotonic() + max(patience, TICK_SECONDS)
        return late

    async def dismiss(self, patience: float) -> list[Worker]:
        """Let the workers exit by themselves, and return those that have not in time."""
        for worker in self.workers:
            worker.hang_up()
        return await self.wait_for(lambda worker: worker.exit is not None, patience)

    async def end_keeper(self, parent: Worker, patience: float) -> None:
        """End a gang that is one keeper."""
        worker = self.workers[0]
        if await self.dismiss(patience) and worker.pid:
            processes.send(worker.pid, signal.SIGKILL)
            await self.dismiss(self.job.suite.grace)
        if not worker.exit or worker.exit.code:
            await parent.sweep(only_orphans=True)
        self.clean_up()

    def clean_up(self, is_first_session: bool = False, is_orderly: bool = True) -> None:
        for worker in self.workers:
            worker.hang_up()
            self.logs[worker].remove_if_empty()
        self.device_logs.remove()
        self.job.import_history.merge_log(self.scratch, is_first_session)
        self._keep_workdir()
        if left := scratch.remove_gang(self.scratch, is_orderly):
            self.job.warn(
                f"{left} is not removed: a test failed or was stopped, and may have moved files of yours there"
            )


def _name_of(label: str, job: Job) -> str:
    return slug(environment.secrets(job.suite).hide(label).rpartition("/")[2], 100)
