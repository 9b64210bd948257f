"""A rank's device and its default process group."""

from __future__ import annotations

import contextlib
import importlib
import itertools
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ci_lib.linux import gang_env
from ci_lib.linux.clock import sleep
from ci_lib.linux.resolver import without_name_servers
from ci_lib.model.ipc.protocol import Task
from ci_lib.warm import warm_start
from ci_lib.worker.world import World


def set_device(task: Task, index: int) -> torch.device:
    for plugin in task.backend_modules:
        importlib.import_module(plugin)
    if task.device_type == "cpu":
        return torch.device("cpu")
    # Trying again here spares the peers, whose devices would in turn stay taken if they were stopped.
    pauses = list(task.open_retry_delays)
    while True:
        try:
            getattr(torch, task.device_type).set_device(index)
        except RuntimeError as error:
            if not pauses or not _is_still_taken(task, error):
                raise
            print(f"ci-lib: device {index} is still taken; trying again in {pauses[0]:g} s", file=sys.stderr)
            sleep(pauses.pop(0))
        else:
            return torch.device(task.device_type, index)


def _is_still_taken(task: Task, error: Exception) -> bool:
    from ci_lib.devices.families import FAMILIES

    explanations = (
        family.explain(str(error)) for family in FAMILIES if family.device_type == task.device_type
    )
    return any(found and found.is_still_taken for found in explanations)


def _bind_to(device: torch.device) -> None:
    """For an early barrier NCCL takes GPU `rank % count`, which is wrong where nodes have unequal shares.

    The `device_id` of `init_process_group` would also change how the test's own groups are made.
    """
    with contextlib.suppress(AttributeError):  # an older torch cannot be told
        dist.group.WORLD._get_backend(device).bound_device_id = device


def try_device(task: Task) -> None:
    """Raise, crash or hang if this process cannot use its device."""
    if (count := warm_start.visible_devices(task)) not in (None, 1):
        raise RuntimeError(
            f"its mask names one device, and it sees {count}: an import has called the runtime"
        )
    sent = torch.arange(4.0)
    if not torch.equal(sent.to(set_device(task, 0)).cpu(), sent):
        raise RuntimeError("a tensor came back from the device changed")


class Membership:
    """It holds this process's place in its gang."""

    def __init__(self, task: Task, store: Any = None) -> None:
        """An outside launcher's ranks bring their own store."""
        self._task, self._store = task, store
        self._groups = itertools.count()

    def join(self) -> World:
        """Make the group, unless the last test left it standing."""
        task, rank = self._task, self._task.rank or 0
        # pytest sets this next. Adding a variable then could move libc's list of them, and crash one of the
        # backend's new threads in `getenv`. A new value for an existing variable moves nothing.
        os.environ["PYTEST_CURRENT_TEST"] = ""
        device = set_device(task, task.local_rank)
        if not dist.is_initialized():
            self._store = self._store or self._open_store()
            store = dist.PrefixStore(f"world{next(self._groups)}", self._store)
            dist.init_process_group(task.backend, store=store, rank=rank, world_size=task.world_size)
            if device.type == "cuda" and gang_env.first_node():
                _bind_to(device)
            # Gloo lets one rank go on while another is still connecting to it.
            store.set(f"ready{rank}", "")
            store.wait([f"ready{other}" for other in range(task.world_size)])
        return World(rank, task.world_size, device, task.backend, Path(task.workdir))

    def synchronize(self) -> None:
        """A device reports an error only when it is waited for, and the test may not have waited."""
        if self._task.device_type != "cpu":
            getattr(torch, self._task.device_type).synchronize()

    def close(self) -> None:
        if self._store is not None and dist.is_initialized():
            dist.destroy_process_group()

    def _open_store(self) -> Any:
        task = self._task
        store = dist.TCPStore.__new__(dist.TCPStore)
        # Past the port mapping, and without libuv, which in some releases refuses a bound socket.
        init = dist.TCPStore.__init__.__wrapped__
        with without_name_servers():
            init(
                store,
                task.store_address,
                task.store_port,
                is_master=task.rank == 0,
                wait_for_workers=False,
                master_listen_fd=task.store_fd if task.rank == 0 else None,
                **({"use_libuv": False} if "use_libuv" in init.__doc__ else {}),
            )
        return store
