"""The processes that hold a job's imports. Each was forked from another, and has imported more than that one."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ci_lib.linux.channel import Channel
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.import_log import Import
from ci_lib.model.ipc.protocol import Compact, Task
from ci_lib.supervisor import environment
from ci_lib.supervisor.forking.root import Root
from ci_lib.supervisor.gangs import device_logs
from ci_lib.supervisor.gangs.gang import Gang, Lease
from ci_lib.supervisor.gangs.logs import Log
from ci_lib.supervisor.gangs.supervision import START_SECONDS, Supervision
from ci_lib.supervisor.gangs.surroundings import base_task
from ci_lib.supervisor.gangs.workers import Inbox, Worker
from ci_lib.supervisor.job import Job

_MAX_PARENTS = 24
_MANY_GANGS = 30


@dataclass(eq=False)
class WarmParent:
    worker: Worker
    modules: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()  # that its forks cannot change any more
    origin: WarmParent | None = None  # the first of its line: the root, or a session that has collected
    is_compact: bool = False


class WarmParents:
    def __init__(self, job: Job, root: Root) -> None:
        self._job = job
        self._inbox = Inbox()
        self._log = Log(f"{job.spec.results}/logs/0-warm-parent.log")
        self._grown: list[WarmParent] = []
        # Each entry is a module, with the variables that the forks change.
        self._unsuitable: set[tuple[str, frozenset[str]]] = set()
        self._growing = asyncio.Lock()
        self.expected_gangs = 0
        why_cold = "it runs commands" if job.suite.commands else job.why_cold
        env = environment.for_machine(job.spec, root.env, job.machine)
        if job.family.log_variable:  # it is read on import
            env[job.family.log_variable] = str(device_logs.folder_of(job.scratch, "root"))
        task = Task(self._log.path, job.spec.root, job.cwd, env, required=job.required, why_cold=why_cold)
        worker = self._first = Worker(
            replace(task, keeper=True, is_root=True), Channel(root.channel), self._inbox
        )
        worker.send(worker.task)
        self.root = WarmParent(worker, frozenset((*job.required, *root.modules)))

    async def wait_for_root(self) -> str:
        """Return why the job must start cold, if it must."""
        loop, root = asyncio.get_running_loop(), self.root.worker
        deadline = loop.time() + START_SECONDS
        while root.is_connected and not root.ready and loop.time() < deadline:
            await self._inbox.get(loop.time() + 0.5)
        if root.ready is None:
            what = f"`import {', '.join(root.task.required) or 'pytest'}` in {sys.executable}"
            output = self._log.excerpt(4000)
            last_line = output.strip().rpartition("\n")[2]
            if last_line.startswith("ModuleNotFoundError"):
                raise UsageError(f"{what} failed: {last_line}. Install it there.")
            raise InfrastructureError(f"{what} {'hung' if root.is_connected else 'failed'}:\n{output}")
        if not root.ready.hazard:
            return ""
        why_cold = f"importing the suite's `preload` {root.ready.hazard}"
        self._job.warn(f"starting cold: {why_cold}")
        return why_cold

    async def replace_root(self, collection_lease: Lease, why: str) -> None:
        """Replace the root with a new interpreter, since what the root has imported does not suit the tests."""
        gang = Gang(self._job, collection_lease, "warm-parent")
        gang.start(self.root.worker, [replace(base_task(gang, keeper=True), required=(), why_cold=why)])
        await Supervision.collection(gang).run()
        self._job.import_history.merge_log(gang.scratch)
        if gang.workers[0].ready:
            self.root = WarmParent(gang.workers[0])

    async def parent_with_modules(
        self,
        origin: WarmParent,
        wanted: Sequence[Import],
        per_process: Collection[str],
        collection_lease: Lease,
    ) -> WarmParent:
        """Return the parent in `origin`'s line that holds the most of `wanted`, after adding one if that helps.

        `per_process` are variables that its forks will change.
        """
        changed = frozenset(per_process)
        async with self._growing:
            while True:
                parent = self._best(origin, {item.module for item in wanted}, changed)
                lacking = [item for item in wanted if self._may_add(item.module, parent, changed)]
                if not lacking or len(self._grown) >= _MAX_PARENTS:
                    break
                await self._grow(parent, origin, lacking, changed, collection_lease)
        if self.expected_gangs >= _MANY_GANGS and not parent.is_compact:
            parent.is_compact = True
            parent.worker.send(Compact())
        return parent

    def _best(self, origin: WarmParent, modules: set[str], changed: frozenset[str]) -> WarmParent:
        line = (parent for parent in self._grown if parent.origin is origin and parent.worker.is_connected)
        fitting = (parent for parent in line if parent.variables.isdisjoint(changed))
        return max((origin, *fitting), key=lambda parent: len(parent.modules & modules))

    def _may_add(self, module: str, parent: WarmParent, changed: frozenset[str]) -> bool:
        return module not in parent.modules and (module, changed) not in self._unsuitable

    async def _grow(
        self,
        parent: WarmParent,
        origin: WarmParent,
        imports: Sequence[Import],
        changed: frozenset[str],
        collection_lease: Lease,
    ) -> None:
        modules = {item.module for item in imports}
        gang = Gang(self._job, collection_lease, "warm-parent")
        task = replace(base_task(gang, keeper=True), preload=tuple(imports))
        gang.start(parent.worker, [task])
        await Supervision.collection(gang).run()
        ready = gang.workers[0].ready
        if ready and not ready.hazard and changed.isdisjoint(ready.variables):
            self._grown.append(
                WarmParent(
                    gang.workers[0], parent.modules | modules, parent.variables | set(ready.variables), origin
                )
            )
            return
        self._unsuitable.update((module, changed) for module in modules)
        await gang.end_keeper(parent.worker, patience=1)

    def lost(self) -> InfrastructureError:
        return InfrastructureError(
            f"the process that forks the tests has died, perhaps for lack of memory.\n{self._log.excerpt(4000)}"
        )

    def close(self) -> None:
        for worker in (self._first, self.root.worker, *(parent.worker for parent in self._grown)):
            worker.hang_up()
            Log(worker.task.log).remove_if_empty()
