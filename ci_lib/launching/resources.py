"""The devices, ports and folders of a launch.

Under the supervisor they are those of the test's gang. Under plain pytest they are leased for the launch.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ci_lib.devices import families, holders
from ci_lib.devices.family import Family
from ci_lib.devices.leases import ChipLease, Chips
from ci_lib.linux import boot, clock, gang_env
from ci_lib.model.errors import UsageError
from ci_lib.model.hardware import masks
from ci_lib.model.ipc.gang_files import GANG_VARIABLE, LEASE_VARIABLE, PORTS_VARIABLE
from ci_lib.model.ipc.protocol import Task
from ci_lib.model.slugs import slug
from ci_lib.model.suite import Suite
from ci_lib.model.text import counted
from ci_lib.ports.leases import Ports
from ci_lib.supervisor.rules import scheduling

_POLL_SECONDS = 0.2
_DEFAULTS = Suite("pytest")
_numbers = itertools.count(1)  # of this process's launches


class TooFewDevices(Exception):
    """The machine has fewer devices than the launch has ranks."""

    def __init__(self, needed: int, found: int) -> None:
        super().__init__(f"needs {counted(needed, 'device')}, found {found}")


@dataclass(frozen=True)
class Resources:
    task: Task  # what its ranks have in common
    ports: int  # the base of its block
    folder: str  # for our own files
    shared_folder: str  # for those that later launches may use too


@contextlib.contextmanager
def take(size: int, on_cpu: bool) -> Iterator[Resources]:
    with contextlib.ExitStack() as stack:
        gang = gang_env.variables.get(GANG_VARIABLE)
        folder = tempfile.mkdtemp(prefix="ci-lib-launch-", dir=gang)
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        if gang:
            task = _task_on(families.CPU) if on_cpu else _of_gang(size)
            ports = int(gang_env.variables[PORTS_VARIABLE])
        else:
            task, ports = _leased(size, folder, stack)
        workdir = _new_workdir()
        stack.callback(_remove_if_empty, workdir)
        yield Resources(replace(task, world_size=size, workdir=workdir), ports, folder, gang or folder)


def _task_on(family: Family, backend: str = "") -> Task:
    return Task(
        "",
        "",
        "",
        backend=backend or family.backend,
        device_type=family.device_type,
        backend_modules=family.plugins,
        open_retry_delays=tuple(scheduling.pauses(_DEFAULTS.device_wait)),
    )


def _of_gang(size: int) -> Task:
    own = gang_env.task  # there is none in a child of the test process
    name, _, mask = gang_env.variables.get(LEASE_VARIABLE, "").partition("=")
    if not name:
        return _task_on(families.CPU, own.backend if own else "")
    if size > (held := len(masks.parse_lease(mask))):
        if own and size > own.installed_devices:
            raise TooFewDevices(size, own.installed_devices)
        raise UsageError(
            f"kit.launch needs {size} devices, and this test has only {held}. To give it more, mark it with "
            f"`@pytest.mark.requires(devices={size})`, set `devices: {size}` in an override, or raise --ranks."
        )
    family = next(family for family in families.FAMILIES if family.mask_variable == name)
    if own is None:
        return _task_on(family)
    return replace(_task_on(family, own.backend), open_retry_delays=own.open_retry_delays)


def _leased(size: int, folder: str, stack: contextlib.ExitStack) -> tuple[Task, int]:
    """The variables are those that the supervisor would have given."""
    family = families.choose()
    lease = _wait_for_devices(family, size) if family.uses_devices else ChipLease()
    # Ranks that have failed may have been killed, and may not have given their devices back.
    stack.push(lambda _kind, error, _frames: lease.release(is_abandoned=error is not None))
    ports = stack.enter_context(Ports(family.uses_devices).lease(size)).base
    defaults = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", **family.plugin_env}
    defaults.update({name: "lo" for other in families.FAMILIES for name in other.interface_variables})
    env = {name: os.environ.get(name, value) for name, value in defaults.items()}
    env.update(family.gang_env([device.id for device in lease.devices], ports, Path(folder)))
    env.pop(family.log_variable, None)  # nobody would keep the logs
    env.update(boot.environment({"PYTHONPATH": os.environ.get("PYTHONPATH", "")}))
    return replace(_task_on(family), env={**env, PORTS_VARIABLE: str(ports)}), ports


def _wait_for_devices(family: Family, size: int) -> ChipLease:
    holder = holders.this_run(_DEFAULTS.name, _test_id(), size)
    wait, patience = None, _DEFAULTS.device_wait
    # Plain pytest uses devices without a lease, so a busy one may be waiting for this very launch to end.
    plugin = getattr(sys.modules["torch"], family.device_type, None)
    is_user = plugin is not None and plugin.is_initialized()
    chips = Chips(family, ())
    try:
        while True:
            in_use = chips.in_use()
            devices = [replace(device, busy=False) if is_user else device for device in family.devices()]
            if len(devices) < size:
                raise TooFewDevices(size, len(devices))
            chips.update(devices, in_use)
            if lease := chips.try_take(holder):
                return lease
            wait, step = scheduling.keep_waiting(wait, patience, clock.monotonic())
            if step.gives_up:
                raise chips.gave_up(size, patience)
            if step.tells:
                print(f"ci-lib: {chips.wait_notice(size)}", file=sys.stderr)
            clock.sleep(_POLL_SECONDS)
    finally:
        chips.leave_queue()


def _test_id() -> str:
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]


def _new_workdir() -> str:
    """It outlives the launch, since a rank may return the path of a file in it."""
    name = f"{slug(_test_id().rpartition('::')[2] or 'launch', 80)}-{next(_numbers)}"
    if gang_env.task and gang_env.task.workdir:  # the supervisor moves that folder to the results
        os.makedirs(gang_env.task.workdir, exist_ok=True)
        return tempfile.mkdtemp(prefix=f"{name}-", dir=gang_env.task.workdir)
    workdir = tempfile.mkdtemp(prefix=f"{name}-")
    atexit.register(_remove_unless_forked, workdir, os.getpid())
    return workdir


def _remove_unless_forked(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
