"""The root of the job's process tree, and the keepers forked from it, each lent to one gang at a time."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace

from ci_lib.linux import boot, processes
from ci_lib.linux.channel import Channel
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.gang import GANG_VARIABLE
from ci_lib.model.protocol import MESSAGES, Compact, Swept, Task
from ci_lib.runner.context import Job
from ci_lib.runner.gang import Gang, Lease
from ci_lib.runner.logs import Log
from ci_lib.runner.supervision import START_SECONDS, Step
from ci_lib.runner.workers import Inbox, Worker
from ci_lib.runner.workspace import Workspace

_MAX_IDLE = 32


@dataclass(frozen=True)
class Keeper:
    """With a `file`, it has imported that file, and so serves only the devices that the import saw."""

    gang: Gang
    file: str = ""
    devices: tuple[int, ...] = ()

    @property
    def worker(self) -> Worker:
        return self.gang.workers[0]


class Keepers:
    def __init__(self, job: Job, env: dict[str, str]) -> None:
        self._job = job
        self._idle: list[Keeper] = []
        self._unforkable: set[str] = set()
        self._inbox = Inbox()
        self._log = Log(f"{job.spec.results}/logs/0-warm-parent.log")
        preload = () if job.cold else job.preload
        task = Task(self._log.path, job.spec.root, job.spec.root, {GANG_VARIABLE: str(job.scratch)})
        task = replace(task, preload=preload, keeper=True)
        channel, theirs = Channel.pair()
        with tempfile.TemporaryFile() as file:
            file.write(MESSAGES.encode(task))
            file.seek(0)
            self._process = subprocess.Popen(
                [*boot.command(sys.executable, "ci_lib.worker.main"), str(theirs), str(file.fileno())],
                env={**env, **task.env},
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
                pass_fds=(theirs, file.fileno()),
            )
        os.close(theirs)
        self._root = Worker(task, channel, self._inbox)

    async def wait_until_warm(self) -> None:
        deadline = asyncio.get_running_loop().time() + START_SECONDS
        root = self._root
        while root.is_connected and not root.collection and asyncio.get_running_loop().time() < deadline:
            await self._inbox.get(asyncio.get_running_loop().time() + 0.5)
        if root.collection is None:
            what = f"`import {', '.join(root.task.preload)}` in {sys.executable}"
            output = self._log.excerpt(4000)
            last_line = output.strip().rpartition("\n")[2]
            if last_line.startswith("ModuleNotFoundError"):
                raise UsageError(f"{what} failed: {last_line}. Install it there.")
            raise InfrastructureError(f"{what} {'hung' if root.is_connected else 'failed'}:\n{output}")
        if root.collection.fork_hazard:
            self._job.cold = True
            self._job.warn(f"starting cold: importing the suite's `preload` {root.collection.fork_hazard}")

    async def expect_many_forks(self) -> None:
        if not self._job.cold:
            self._root.send(Compact())
            await self.retire_idle()  # they were forked from the memory as it was

    async def borrow(self, lease: Lease, file: str = "") -> Keeper:
        """One that has imported `file` if that leaves it safe to fork, and otherwise a plain one."""
        job = self._job
        if job.cold or job.collection.coverage or job.spec.debug or file in self._unforkable:
            file = ""
        devices = tuple(device.id for device in lease.devices) if file else ()
        for keeper in reversed(self._idle):
            if (keeper.file, keeper.devices) == (file, devices) and keeper.worker.is_connected:
                self._idle.remove(keeper)
                return keeper
        keeper = await self._start(lease, file, devices)
        collection = keeper.worker.collection
        if collection and not (collection.fork_hazard or collection.uncollected or collection.misuse):
            return keeper
        await self._retire(keeper, patience=1)
        if not file:
            raise UsageError(collection.misuse) if collection else self._lost()
        if collection and collection.fork_hazard and file not in self._unforkable:
            name = os.path.relpath(file, job.spec.root)
            job.warn(f"each rank imports {name} itself, which is slower: the import {collection.fork_hazard}")
        self._unforkable.add(file)
        return await self.borrow(lease)

    async def sweep(self, keeper: Keeper) -> Swept:
        """Ends all that the keeper's gang started, and takes the keeper back."""
        swept = await keeper.worker.sweep()
        if swept.survivors:
            raise InfrastructureError(
                f"SIGKILL did not end {', '.join(swept.survivors)}, which may still hold a device. "
                "That is usually a fault in the driver."
            )
        if keeper.worker.is_connected:
            self._idle.append(keeper)
        else:
            await self._retire(keeper, patience=0)
        if len(self._idle) > _MAX_IDLE:
            await self._retire(self._idle.pop(0), self._job.suite.grace)
        return swept

    async def retire_idle(self, file: str | None = None) -> None:
        retiring = [keeper for keeper in self._idle if file in (None, keeper.file)]
        self._idle = [keeper for keeper in self._idle if keeper not in retiring]
        await asyncio.gather(*(self._retire(keeper, self._job.suite.grace) for keeper in retiring))

    def close(self) -> None:
        """Ends the whole tree, in whatever state it is."""
        self._root.hang_up()
        self._process.kill()
        self._process.wait()
        processes.end_descendants()
        self._log.remove_if_empty()

    async def _start(self, lease: Lease, file: str, devices: tuple[int, ...]) -> Keeper:
        job = self._job
        if not self._root.is_connected:
            raise self._lost()
        gang = Gang(job, lease, Workspace(job, f"import-{os.path.basename(file)}"))
        task = replace(gang.task(keeper=True), cold=False, private_network=job.suite.private_network)
        task = replace(task, session=gang.session([file])) if file else replace(task, preload=())
        gang.start(self._root, [task])
        await Step.collection(gang).run()
        return Keeper(gang, file, devices)

    async def _retire(self, keeper: Keeper, patience: float) -> None:
        worker = keeper.worker
        if await keeper.gang.dismiss(patience) and worker.pid:
            processes.send(worker.pid, signal.SIGKILL)
            await keeper.gang.dismiss(self._job.suite.grace)
        if not worker.exit or worker.exit.code:
            await self._root.sweep(only_orphans=True)
        keeper.gang.clean_up()
        keeper.gang.workspace.close()

    def _lost(self) -> InfrastructureError:
        return InfrastructureError(
            f"the process that forks the tests has died, perhaps for lack of memory.\n{self._log.excerpt(4000)}"
        )
