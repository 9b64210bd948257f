"""Which hard-coded ports a gang has moved onto its lease.

The table is a file, so that the gang's whole process tree agrees on it, and a clash that a test makes
on purpose still happens.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
from collections.abc import Iterable

from ci_lib.linux import clock, gang_env, locks, processes
from ci_lib.model.ipc.gang_files import (
    KEEPER_VARIABLE,
    PORTS_VARIABLE,
    literal_ports_file,
    shared_ports_file,
    waits_for_ports_file,
)
from ci_lib.ports import usage
from ci_lib.ports.blocks import PortBlock

_UNUSED_SECONDS, _PAUSE_SECONDS = 3.0, 0.05
_usable: set[tuple[str, int]] = set()  # by gang: ports that no other gang has claimed


def note_chosen(port: int) -> None:
    """A port that the kernel chose is not hard-coded, and other programs may be told of it."""
    with contextlib.suppress(OSError):
        gang_env.append(gang_env.InheritedLog(_chosen_mark(port)), b"")


def for_store(port: int) -> int:
    """Only torch talks to a store, so its port is always moved."""
    return port if _is_own(port) or _is_held_in_gang(port) else _move(port)


def for_socket(port: int, is_server: bool) -> int:
    """Any program may talk to this server, so its port is moved only if the user has asked for gangs side by side, and
    another one uses it too.

    While a moved store listens, a socket finds it, or clashes with it, at the port that it asked for.
    """
    gang = gang_env.gang()
    if os.path.exists(_chosen_mark(port)):
        return port
    if str(port) in _lines(shared_ports_file(gang)):
        return _move(port)
    for slot, moved in _moves(_lines(_table())).items():
        if moved == port and not usage.is_free(slot):
            return slot
    if (gang, port) in _usable or os.path.exists(literal_ports_file(gang)):
        return port
    # Even a port of the lease is claimed, since it may be the very one that another test has hard-coded.
    if port in _block().everything and locks.claim(_claim_name(port), gang):
        _usable.add((gang, port))
        return port
    if os.path.exists(waits_for_ports_file(gang)):
        if is_server:
            _wait_for_turn(port, gang)
        # A client that comes before its server must not reach another gang's. Nothing listens on a moved port.
        return port if locks.owner(_claim_name(port)) in ("", gang) or _is_held_in_gang(port) else _move(port)
    if locks.owner(_claim_name(port)) in ("", gang):
        is_a_service = not is_server and not usage.is_free(port) and not _is_held_in_gang(port)
        # Another gang may have claimed the port, and begun to listen there, since the first look.
        is_a_service = is_a_service and locks.owner(_claim_name(port)) in ("", gang)
        if is_a_service or locks.claim(_claim_name(port), gang):
            _usable.add((gang, port))
            return port
    gang_env.append(shared_ports_file(gang), f"{port}\n".encode())
    return _move(port)


def _wait_for_turn(port: int, gang: str) -> None:
    """Wait until the port's gang has ended, or has left it unused for a while."""
    last_owner, used_at = "", 0.0
    while not locks.claim(_claim_name(port), gang):
        owner = locks.owner(_claim_name(port))
        if not last_owner:
            print(f"ci-lib: waiting for port {port}, which another test is using", file=sys.stderr)
        if owner != last_owner or not usage.is_free(port):
            last_owner, used_at = owner, clock.monotonic()
        elif clock.monotonic() - used_at > _UNUSED_SECONDS:
            locks.claim(_claim_name(port), gang, instead_of=owner)
        clock.sleep(_PAUSE_SECONDS)


def _claim_name(port: int) -> str:
    return f"port-{port}-of-{os.stat('/proc/self/ns/net').st_ino}"


def _is_own(port: int) -> bool:
    return port in _block().everything or os.path.exists(_chosen_mark(port))


def _block() -> PortBlock:
    return PortBlock(int(gang_env.variables[PORTS_VARIABLE]))


def _table() -> str:
    return f"{gang_env.gang()}/ports"


def _chosen_mark(port: int) -> str:
    return f"{gang_env.gang()}/port.{port}"


def _lines(path: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return file.read().splitlines()
    return []


def _moves(lines: Iterable[str]) -> dict[int, int]:
    """Lines are "slot port". The last one about a slot counts, and the result is in order of age."""
    slots: dict[int, int] = {}
    for slot, port in (map(int, line.split()) for line in lines):
        slots.pop(slot, None)
        slots[slot] = port
    return slots


def _move(port: int) -> int:
    with open(_table(), "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        slots = _moves([*(f"{slot} 0" for slot in _block().mapped), *file])
        moved = next((slot for slot, taken_for in slots.items() if taken_for == port), None)
        moved = moved or next(filter(usage.is_free, slots), port)
        if moved != port and list(slots.items())[-1] != (moved, port):  # the newest is reused last
            file.write(f"{moved} {port}\n")
        return moved


def _is_held_in_gang(port: int) -> bool:
    """A port that the test has bound by other means is one that it means literally."""
    if usage.is_free(port):
        return False
    tree = processes.descendants(int(gang_env.variables[KEEPER_VARIABLE]))
    return usage.is_held_by(port, (process.pid for process in tree))
