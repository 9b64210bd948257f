"""Moves the ports of torch's `TCPStore` onto the gang's lease.

`env://`, `tcp://`, RPC and a nested torchrun all make their stores through that one class. The
table of moves is a file, so that the gang's whole process tree agrees on it, and a clash that a
test makes on purpose still happens.
"""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
from collections.abc import Iterable
from time import monotonic, sleep  # by name: tests patch the module
from types import ModuleType
from typing import Any

from ci_lib.linux import ports, processes
from ci_lib.linux.resolver import without_name_servers
from ci_lib.model.gang import KEEPER_VARIABLE, PORTS_VARIABLE
from ci_lib.model.ports import PortBlock
from ci_lib.worker import gang_env

_SERVER_WAIT_SECONDS = 1.0
_LOOPBACK = ("127.0.0.1", "localhost")


def map_store_ports(module: ModuleType) -> None:
    store = getattr(module, "TCPStore", None)
    if store is None:  # a torch without distributed support
        return
    init, port_of = store.__init__, store.port
    asked_for: dict[int, int] = {}

    def mapped_init(self: Any, *args: Any, **kwargs: Any) -> None:
        given = {**dict(zip(("host_name", "port", "world_size", "is_master"), args)), **kwargs}
        port = given.get("port")
        if isinstance(port, int) and port and PORTS_VARIABLE in gang_env.variables:
            is_server = bool(given.get("is_master"))
            if is_server or _is_this_host(str(given.get("host_name"))):
                moved = _move(port)
                asked_for[moved] = port
                if "port" in kwargs:
                    kwargs["port"] = moved
                else:
                    args = (args[0], moved, *args[2:])
                if not is_server:
                    _await_server(moved)
        is_loopback = given.get("host_name") in _LOOPBACK
        with without_name_servers() if is_loopback else contextlib.nullcontext():
            init(self, *args, **kwargs)

    def original_port(self: Any) -> Any:
        port = port_of.fget(self)
        return asked_for.get(port, port)

    mapped_init.__wrapped__ = init  # type: ignore[attr-defined]
    store.__init__, store.port = mapped_init, property(original_port)
    for name, method in (("bind", _bind), ("connect", _connect), ("connect_ex", _connect_ex)):
        setattr(socket.socket, name, method)


def _bind(self: socket.socket, address: Any, bind: Any = socket.socket.bind) -> None:
    """A port that the kernel chose is not hard-coded, and other programs may be told of it."""
    bind(self, _followed(self, address))
    if _is_tcp(self) and address[1] == 0 and PORTS_VARIABLE in gang_env.variables:
        with contextlib.suppress(OSError), open(_chosen_mark(self.getsockname()[1]), "w"):
            pass


def _connect(self: socket.socket, address: Any, connect: Any = socket.socket.connect) -> None:
    connect(self, _followed(self, address))


def _connect_ex(self: socket.socket, address: Any, connect: Any = socket.socket.connect_ex) -> Any:
    return connect(self, _followed(self, address))


def _is_tcp(sock: socket.socket) -> bool:
    return sock.family in (socket.AF_INET, socket.AF_INET6) and sock.type == socket.SOCK_STREAM


def _followed(sock: socket.socket, address: Any) -> Any:
    """While a moved store listens, a plain socket finds it, or clashes with it, at the port that it asked for."""
    with contextlib.suppress(OSError, TypeError, IndexError, ValueError):
        if _is_tcp(sock) and address[1] and address[0] in ("", "0.0.0.0", "::", "::1", *_LOOPBACK):
            with open(_table()) as file:
                for slot, port in _moves(file).items():
                    if port == address[1] and not ports.is_free(slot):
                        return (address[0], slot, *address[2:])
    return address


def _table() -> str:
    return f"{gang_env.gang()}/ports"


def _moves(lines: Iterable[str]) -> dict[int, int]:
    """Lines are "slot port". The last one about a slot counts, and the result is in order of age."""
    slots: dict[int, int] = {}
    for slot, port in (map(int, line.split()) for line in lines):
        slots.pop(slot, None)
        slots[slot] = port
    return slots


def _chosen_mark(port: int) -> str:
    return f"{gang_env.gang()}/port.{port}"


def _is_this_host(host: str) -> bool:
    try:
        for family, _, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            if not ipaddress.ip_address(address[0]).is_loopback:
                with socket.socket(family) as probe:
                    probe.bind(address)
            return True
    except (OSError, ValueError):
        return False
    return False


def _move(port: int) -> int:
    block = PortBlock(int(gang_env.variables[PORTS_VARIABLE]))
    if port in block.everything or os.path.exists(_chosen_mark(port)) or _is_held_in_gang(port):
        return port
    with open(_table(), "a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        slots = _moves([*(f"{slot} 0" for slot in block.mapped), *file])
        moved = next((slot for slot, taken_for in slots.items() if taken_for == port), None)
        moved = moved or next(filter(ports.is_free, slots), port)
        if moved != port:
            file.write(f"{moved} {port}\n")
        return moved


def _is_held_in_gang(port: int) -> bool:
    """A port that the test has bound by other means is one that it means literally."""
    if ports.is_free(port):
        return False
    tree = processes.descendants(int(gang_env.variables[KEEPER_VARIABLE]))
    return ports.is_held_by(port, (process.pid for process in tree))


def _await_server(port: int) -> None:
    """A client that comes too early would sleep for half a second before it tried again."""
    deadline = monotonic() + _SERVER_WAIT_SECONDS
    while ports.is_free(port) and monotonic() < deadline:
        sleep(0.002)
