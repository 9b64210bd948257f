"""Starts a recorder of collectives for each world that this process joins, and the check of races if it is wanted."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from os import getpid, getppid  # by name: tests patch the module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ci_lib.collectives import records
from ci_lib.collectives.hooks import Hooks
from ci_lib.collectives.recorder import CallRecorder, address_of
from ci_lib.collectives.writer import LogWriter
from ci_lib.linux import gang_env
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.gang_files import check_races_file, ignore_collectives_file, worlds_file

if TYPE_CHECKING:
    from ci_lib.races.emulated import ChipCheck
    from ci_lib.races.pending import PendingCalls

_LEAST_TORCH = (2, 4)
_hooks: Hooks | None = None


def record_collectives(torch: ModuleType) -> None:
    """The hooks are put in now, so that forks need not. A world that is not recorded takes them out again."""
    global _hooks
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d
    default = vars(c10d._World)["default_pg"]

    def set_default(self: Any, world: Any) -> None:
        default.fset(self, world)
        try:
            _change_world(torch, world)
        except OSError:
            gang_env.report_lost_evidence()
        except Exception as error:
            gang_env.complain(f"collectives are not checked, since recording them raised {error!r}", False)

    c10d._World.default_pg = default.setter(set_default)
    if _version(torch) >= _LEAST_TORCH:
        _hooks = Hooks(torch)
        _hooks.switch(not _is_ignored())
        os.register_at_fork(after_in_child=_forget_parents_world)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Take the hooks out for timing. Every rank must make the same calls meanwhile."""
    if _hooks:
        _hooks.switch(False)
        if _hooks.races:
            _hooks.races.stop()
    try:
        yield
    finally:
        if _hooks:
            _hooks.switch(bool(_hooks.recorder or _hooks.races))
            if _hooks.races:
                _hooks.races.start()


def _forget_parents_world() -> None:
    assert _hooks
    _hooks.recorder = None
    _stop_race_check()


def _stop_race_check() -> None:
    if _hooks and (races := _hooks.races):
        _hooks.races = None
        races.stop()


@functools.cache
def _pending_calls(torch: Any, hooks: Hooks) -> PendingCalls:
    from ci_lib.races.pending import PendingCalls

    hooks.add_pending_calls(pending := PendingCalls(torch, address_of))
    return pending


def _change_world(torch: Any, world: Any) -> None:
    c10d = torch.distributed.distributed_c10d
    if _hooks and (recorder := _hooks.recorder):
        _hooks.recorder = None
        recorder.leave()
    _stop_race_check()
    if not isinstance(world, c10d.ProcessGroup):
        return
    if getpid() != gang_env.worker_pid:
        from ci_lib.children.patches import programs

        programs.report_joining(world.rank())
    is_wanted = world.size() > 1 and world in c10d._world.pg_map and not _is_ignored()
    if _hooks and is_wanted:
        name, store = f"calls.{getpid()}.{monotonic()}", _address(c10d._world.pg_map[world][1])
        log = LogWriter(f"{gang_env.gang()}/{name}", gang_env.report_lost_evidence)
        _hooks.recorder = CallRecorder(torch, log)
        joined = (records.JOINED, name, getpid(), getppid(), store, world.rank(), world.size())
        gang_env.append(worlds_file(gang_env.gang()), records.encode(joined))
        _hooks.add_backends()
        _hooks.watch_new_groups()
    checks_races = os.access(check_races_file(gang_env.gang()), os.F_OK)
    if _hooks and checks_races:
        _hooks.races = _emulated_check(world) or _pending_calls(torch, _hooks)
        _hooks.races.start()
        _hooks.add_backends()
    least = ".".join(map(str, _LEAST_TORCH))
    if _hooks:
        _hooks.switch(is_wanted or checks_races)
    elif checks_races and not _emulated_check(world):
        gang_env.complain(f"races are not checked, since that needs torch {least} or later", True)
    elif is_wanted and _version(torch) < _LEAST_TORCH:
        gang_env.complain(f"collectives are not checked, since that needs torch {least} or later", False)


def _emulated_check(world: Any) -> ChipCheck | None:
    """Emulated chips have a check of their own, which sees more."""
    emulated = sys.modules.get("ci_lib.races.emulated")
    return (
        emulated.check if emulated and any(device.type == "npu" for device in world._device_types) else None
    )


def _address(store: Any) -> str:
    """Return where the ranks met, without the host, which they spell in different ways."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    address = os.path.realpath(store.path) if hasattr(store, "path") else str(getattr(store, "port", ""))
    # Each node of a gang may have a world of its own at the same path, or at the same port of its loopback.
    first_node = gang_env.first_node()
    if first_node and not _is_loopback(first_node) and _is_loopback(getattr(store, "host", "localhost")):
        return f"{address} of {gang_env.gang()}"
    return address


def _is_loopback(host: str) -> bool:
    return host.startswith(("localhost", "127.", "::1"))


def _is_ignored() -> bool:
    return os.access(ignore_collectives_file(gang_env.gang()), os.F_OK)


def _version(torch: Any) -> tuple[int, ...]:
    return tuple(map(int, torch.version.__version__.split(".")[:2]))
