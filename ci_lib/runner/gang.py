"""A gang: processes that start together, with a lease, and whose every descendant ends with them."""

from __future__ import annotations

import asyncio
import contextlib
import linecache
import os
import shutil
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ci_lib.linux import processes
from ci_lib.model import gang as names
from ci_lib.model import stacks
from ci_lib.model.devices import Device
from ci_lib.model.ports import PortBlock
from ci_lib.model.protocol import Session, Task
from ci_lib.model.results import RankResult
from ci_lib.runner import environment
from ci_lib.runner.context import Job
from ci_lib.runner.logs import Log
from ci_lib.runner.workers import Inbox, Worker
from ci_lib.runner.workspace import Workspace

_OUTPUT_PER_RANK, _OUTPUT_PER_GANG, _STACK_LIMIT = 12_000, 64_000, 12_000
# TMPDIR covers Inductor's cache and pytest's `tmp_path`, unless the caller has moved them.
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "ASCEND_CACHE_PATH", "ACL_OP_COMPILER_CACHE_DIR")


@dataclass(frozen=True)
class Lease:
    devices: tuple[Device, ...]
    ports: PortBlock


class Gang:
    def __init__(self, job: Job, lease: Lease, workspace: Workspace) -> None:
        self.job, self.lease, self.workspace = job, lease, workspace
        self.workers: list[Worker] = []
        self.logs: dict[Worker, Log] = {}
        self.inbox = Inbox()
        number = next(job.numbers)
        self.scratch = f"{job.scratch}/{number}"  # short: sockets are made in it
        self._stem = f"{job.spec.results}/logs/{number}-{workspace.name.partition('-')[2]}"
        os.makedirs(f"{self.scratch}/tmp")

    def task(self, rank: int | None = None, size: int = 1, keeper: bool = False) -> Task:
        """A rank's surroundings. The caller adds what it is to do."""
        job, ports, folder = self.job, self.lease.ports, str(self.workspace.folder)
        ids = [device.id for device in self.lease.devices]
        env = {
            **job.family.gang_env(ids, ports.base, Path(self.scratch, "device-logs")),
            **{name: f"{self.scratch}/cache/{name.lower()}" for name in _CACHES if name not in job.suite.env},
            "TMPDIR": f"{self.scratch}/tmp",
            names.GANG_VARIABLE: self.scratch,
            names.PORTS_VARIABLE: str(ports.base),
        }
        if job.collection.coverage:
            env["COVERAGE_FILE"] = f"{job.coverage_parts}/{os.path.basename(self.scratch)}-{rank}"
        templated = {}
        if not keeper:
            env.update({**environment.for_rank(rank, size, ports), names.WORKDIR_VARIABLE: folder})
            templated = environment.from_templates(job.suite.env, rank or 0, size, ports, folder)
        log = f"{self._stem}.log" if rank is None else f"{self._stem}.rank{rank}.log"
        return Task(
            log,
            job.spec.root,
            self.workspace.cwd,
            env,
            templated,
            job.preload,
            cold=job.cold,
            keeper=keeper,
            rank=rank,
            backend=job.family.backend,
            device_type=job.family.device_type,
        )

    def session(self, args: Iterable[str]) -> Session:
        job = self.job
        args = (*args, *job.suite.pytest_args, *job.collection.pinned_args)
        return Session(args, job.spec.seed, environment.late_variables(job.suite.env))

    def start(self, keeper: Worker, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self.adopt(keeper.fork(task, self.inbox))

    def adopt(self, worker: Worker) -> None:
        self.workers.append(worker)
        self.logs[worker] = Log(worker.task.log)

    def with_output(self, worker: Worker, result: RankResult) -> RankResult:
        log = self.logs[worker]
        output = log.excerpt(min(_OUTPUT_PER_RANK, _OUTPUT_PER_GANG // len(self.workers)))
        return replace(
            result, output=output, log=os.path.relpath(log.path, self.job.spec.results) if output else ""
        )

    def stack_of(self, pid: int) -> str:
        """What the process last wrote: on a crash, or when asked."""
        return stacks.tidy(Log(names.stack_file(self.scratch, pid)).excerpt(_STACK_LIMIT), linecache.getline)

    async def ask_for_stacks(self, pids: Sequence[int], patience: float) -> None:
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
                return

    async def in_flight(self, worker: Worker) -> str:
        """The exception that a stuck rank is handling, if any: a headline, and then the traceback."""
        question, answer = names.in_flight_files(self.scratch, worker.pid)
        with contextlib.suppress(OSError):
            os.close(os.open(question, os.O_WRONLY | os.O_NONBLOCK))
            deadline = time.monotonic() + 0.5
            while not os.path.exists(answer) and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
        return Log(answer).excerpt(_STACK_LIMIT)

    async def dismiss(self, patience: float) -> list[Worker]:
        """Lets the workers exit by themselves, and returns those that have not in time."""
        for worker in self.workers:
            worker.hang_up()
        deadline = time.monotonic() + patience
        while (staying := [w for w in self.workers if not w.exit]) and await self.inbox.get(deadline):
            pass
        return staying

    def clean_up(self, keep_device_logs: bool = False) -> None:
        for worker in self.workers:
            worker.hang_up()
            self.logs[worker].remove_if_empty()
        if keep_device_logs:
            with contextlib.suppress(OSError):
                shutil.move(f"{self.scratch}/device-logs", f"{self._stem}.device")
        shutil.rmtree(self.scratch, ignore_errors=True)
