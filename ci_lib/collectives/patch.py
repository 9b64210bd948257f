"""Starts a recorder of collectives for each world that this process joins."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from os import getpid, getppid  # by name: tests patch the module
from types import ModuleType
from typing import Any

from ci_lib.collectives import records
from ci_lib.collectives.hooks import Hooks
from ci_lib.collectives.recorder import CallRecorder
from ci_lib.collectives.writer import LogWriter
from ci_lib.linux import gang_env
from ci_lib.linux.clock import monotonic
from ci_lib.model.ipc.gang_files import ignore_collectives_file, worlds_file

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
        os.register_at_fork(after_in_child=lambda: setattr(_hooks, "recorder", None))


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Take the hooks out for timing. Every rank must make the same calls meanwhile."""
    if _hooks:
        _hooks.switch(False)
    try:
        yield
    finally:
        if _hooks:
            _hooks.switch(_hooks.recorder is not None)


def _change_world(torch: Any, world: Any) -> None:
    c10d = torch.distributed.distributed_c10d
    if _hooks and (recorder := _hooks.recorder):
        _hooks.recorder = None
        recorder.leave()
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
    if _hooks:
        _hooks.switch(is_wanted)
    elif is_wanted and _version(torch) < _LEAST_TORCH:
        least = ".".join(map(str, _LEAST_TORCH))
        gang_env.complain(f"collectives are not checked, since that needs torch {least} or later", False)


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
